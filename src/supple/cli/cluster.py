"""The commands that start, stop and inspect the cluster."""

import os

from supple.cli.output import parser, print_json, print_lines, print_table, say
from supple.client.cluster import connect
from supple.core.errors import UsageError
from supple.formats.hostlist import expand
from supple.formats.text import counted, listed, moment
from supple.protocol.home import Home


def up(arguments: list[str]) -> None:
    from supple.client import daemons
    from supple.client.config import read_config
    from supple.core.terms import Terms
    from supple.protocol.settings import Settings, stored_settings

    command = parser("up")
    command.add_argument("--nodes", type=int, metavar="N", help="start N agents here, named n1 to nN")
    command.add_argument("--cpus", type=int, metavar="C", help="CPUs on each node, whatever the machine has")
    command.add_argument("--gpus", type=int, metavar="G", help="GPUs on each node (default: those found)")
    command.add_argument("--listen", metavar="HOST[:PORT]", help="let other machines join at this address")
    command.add_argument("--multi-user", action="store_const", const=True, help="as root: run jobs as their submitters")
    command.add_argument("--config", metavar="FILE", help="settings in TOML; the options above win")
    command.add_argument("--takeover", action="store_true", help="move the cluster here from another host")
    command.add_argument("--restart", action="store_true", help="replace the daemons on this machine; jobs go on")
    given = command.parse_args(arguments)
    changes = read_config(given.config) if given.config else {}
    if isinstance(terms := changes.get("terms"), Terms) and terms != Terms():
        from supple.policy.presets import check

        check(terms)  # so that a stage that does not load is refused before anything changes
    named = ("nodes", "cpus", "gpus", "listen", "multi_user")
    changes |= {name: value for name in named if (value := getattr(given, name)) is not None}
    home = Home()
    old = stored_settings(home) if os.access(home.settings_file, os.R_OK) else Settings()
    daemons.up(home, changes, given.takeover, given.restart)
    info = connect().status()
    gpus = f" and {counted(info.gpus, 'GPU')}" if info.gpus else ""
    away = f"; {counted(info.nodes_down, 'other node')} yet to come back" if info.nodes_down else ""
    say(f"up, with {counted(info.cpus, 'CPU')}{gpus} on {counted(info.nodes, 'node')}{away}")
    new = stored_settings(home)
    if info.nodes_down and (old.listen, old.advertise) != (new.listen, new.advertise):
        say("the address has changed, so the other machines need the join file again")
    if unknown := [name for name in new.administrators if not _exists(name)]:
        say(f"this machine knows no {listed(unknown)}, named among the administrators")
    if info.listening:
        say(f"listening on {info.listening}; a machine joins with `supple agent --join` and {home.file('join.json')}")


def _exists(name: str) -> bool:
    import grp
    import pwd

    try:
        return bool(grp.getgrnam(name[1:]) if name.startswith("@") else pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


def down(arguments: list[str]) -> None:
    from supple.client import daemons

    command = parser("down")
    command.add_argument("--cancel", action="store_true", help="cancel all jobs, running and pending")
    pending = daemons.down(Home(), command.parse_args(arguments).cancel)
    if pending is None:
        say("no cluster is up")
    else:
        say(f"down; {counted(pending, 'job')} will wait for the next `supple up`" if pending else "down")


def status(arguments: list[str]) -> None:
    given, cluster = parser("status", json=True).parse_args(arguments), connect()
    info = cluster.status()
    if given.json:
        print_json(info)
        return
    rows = [
        ("home", cluster.home.path),
        ("controller", f"pid {info.controller_pid}"),
        ("listening", info.listening),
        ("users", "many" if info.multi_user else ""),
        ("nodes", f"{info.nodes} up" + (f", {info.nodes_down} down" if info.nodes_down else "")),
        ("cpus", f"{info.cpus}, {info.free_cpus} free"),
        ("gpus", info.gpus),
        ("jobs", f"{info.running} running, {info.pending} pending"),
        ("policy", info.policy),
        ("problem", info.problem),
    ]
    print_table([row for row in rows if row[1]])


def nodes(arguments: list[str]) -> None:
    command = parser("nodes", json=True)
    command.add_argument("--tree", action="store_true", help="with racks, switches, storage, sockets, cores and GPUs")
    given = command.parse_args(arguments)
    if given.tree:
        _tree(given.json)
        return
    found = connect().nodes()
    if given.json:
        print_json(found)
        return
    rows = [
        (
            node.name,
            node.state,
            f"{node.free_cpus}/{node.cpus}",
            f"{node.free_memory_mib}/{node.memory_mib}",
            f"{len(node.free_gpus)}/{len(node.gpus)}",
            node.reason,
        )
        for node in found
    ]
    print_table([("NAME", "STATE", "FREE CPUS", "FREE MIB", "FREE GPUS", "REASON"), *rows])


def _tree(json: bool) -> None:
    from supple.cli import tree

    found = connect().parts()
    parts = tree.build(found.entities, found.faults, found.nodes)
    if json:
        print_json(parts)
    else:
        print_lines(tree.lines(parts))


def usage(arguments: list[str]) -> None:
    given = parser("usage", json=True).parse_args(arguments)
    found = connect().usage()
    if given.json:
        print_json(found)
        return
    depths, rows = {"": -1}, []
    for row in found:
        depth = depths[row.parent] + 1
        depths |= {} if row.user else {row.account: depth}
        hours = [f"{seconds / 3600:,.3f}" for seconds in (row.firm_cpu_s, row.revocable_cpu_s, row.billed_cpu_s)]
        shares = [f"{row.share:.1%}", f"{row.recent_use:.1%}", f"{row.fair_share:.3f}"]
        rows.append(["  " * depth + (row.user or f"{row.account}/"), row.ended_jobs, *hours, *shares])
    header = ["ACCOUNT/ OR USER", "JOBS", "FIRM CPU-H", "REVOCABLE", "BILLED", "SHARE", "RECENT USE", "FAIR SHARE"]
    print_table([header, *rows], right_from=1)
    for row in found:
        if row.no_credit_until:
            say(f"{row.user} missed a deadline to shrink, and earns no credit until {moment(row.no_credit_until)}")


def drain(arguments: list[str]) -> None:
    command = parser("drain")
    command.add_argument("nodes", nargs="+", metavar="node", help="a name, or a list such as n[1-4]")
    command.add_argument("--reason", default="", help="shown by `nodes` and `why`")
    given = command.parse_args(arguments)
    connect().drain(*given.nodes, reason=given.reason)


def resume(arguments: list[str]) -> None:
    command = parser("resume")
    command.add_argument("nodes", nargs="+", metavar="node", help="a name, or a list such as n[1-4]")
    cluster, names = connect(), command.parse_args(arguments).nodes
    cluster.resume(*names)
    faults = cluster.parts().faults
    if out := [name for name in expand(",".join(names)) if name in faults]:
        say(f"{listed(out)} still out of service: {faults[out[0]]}")


def remove(arguments: list[str]) -> None:
    command = parser("remove")
    command.add_argument("nodes", nargs="+", metavar="node", help="a name, or a list such as n[1-4]")
    connect().remove(*command.parse_args(arguments).nodes)


def repair(arguments: list[str]) -> None:
    from supple.controller import damage

    parser("repair").parse_args(arguments)
    home = Home()
    home.address()  # refuses a cluster that runs on another host
    if not os.path.exists(home.file("state.db")):
        raise UsageError(f"{home.path} holds no cluster to repair")
    say(damage.repair(home.file("state.db")))
