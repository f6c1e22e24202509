"""Clusters of several hosts, with real partitions and loss."""

import os
import random
import signal
import sys

import pytest
from harness import alive, kill, until

pytestmark = pytest.mark.hosts

LEASE = 6
LONG_LEASE = 60  # a broken link shows after 9 s, and no test waits for the rest


def relays(site):
    return {name: node.relay for name, node in site.nodes().items()}


def down(site):
    return {name for name, node in site.nodes().items() if node.state == "down"}


def exclusive(site):
    """A puppet that fails if another copy of its rank runs anywhere."""
    return ["sh", "-c", 'exec flock --nonblock --no-fork "$SUPPLE_JOB_ID-$SUPPLE_RANK" "$@"', "sh", *site.puppet]


def test_the_controller_listens_only_where_it_is_told_to(network):
    def listening():
        return [line.split()[3] for line in network.head.sh("ss -Hltn").splitlines()]

    site = network.site.up()
    program = site.start()[1]
    assert listening() == []
    site.run("up", "--listen", "127.0.0.1")
    assert listening() == ["127.0.0.1:7477"]
    site.run("up", "--listen", f"{network.head.address}:7000")
    assert listening() == [f"{network.head.address}:7000"]
    assert "cannot listen on 10.9.9.9" in site.error("up", "--listen", "10.9.9.9", status=1)
    assert listening() == [f"{network.head.address}:7000"]
    network.host("far").join()
    assert program("1") == 1


def test_a_job_grows_onto_a_node_that_joined_after_it_began(network):
    site = network.up()
    network.join(1)
    id, first = site.start("-N 1-2 --elastic=workers")
    network.host("newcomer").join()
    second = site.arrival()
    assert [copy("socket.gethostname()") for copy in (first, second)] == ["n1", "newcomer"]
    assert (site.sizes(id), site.show(id)["hosts"]) == ([1, 2], ["n1", "newcomer"])
    assert second("shell('supple show self --json')[1]").count("newcomer") == 1


def test_agents_form_a_balanced_tree_and_a_small_cluster_is_flat(network):
    site = network.up(fanout=2)
    network.join(8)
    tree = relays(site)
    assert [tree[name] for name in ("n1", "n2")] == [None, None]
    assert sorted(tree[f"n{number}"] for number in range(3, 7)) == ["n1", "n1", "n2", "n2"]
    assert {tree[tree["n7"]], tree[tree["n8"]]} == {"n1", "n2"}
    lines = site.out("run", "--each", "--label", "-N", 8, "--", "hostname").splitlines()
    assert sorted(lines) == [f"{number}: n{number + 1}" for number in range(8)]
    network.up(fanout=32).run("up", "--restart")
    until(lambda: not down(site))
    assert set(relays(site).values()) == {None}


def test_a_script_and_an_environment_cross_each_link_once(network):
    site, size = network.up(fanout=2), 1 << 20
    hosts = network.join(6)
    site.env["BULK"] = random.Random(0).randbytes(50_000).hex()
    (site.work / "job.sh").write_text(f"#!/bin/sh\nexit\n{random.Random(1).randbytes(size // 2).hex()}\n")
    before = [host.bytes_sent() for host in (network.head, *hosts)]
    for options in ("--each -n 24", "-a 1-48"):
        site.run("wait", site.out("submit", *options.split(), "-o", os.devnull, "job.sh").strip())
    sent = [host.bytes_sent() - earlier for host, earlier in zip((network.head, *hosts), before, strict=True)]
    assert [round(each / (size + 100_000)) for each in sent] == [2, 2, 2, 0, 0, 0, 0]


def test_killing_a_relay_loses_no_job_and_no_output(network):
    site = network.up(fanout=1)
    first, *_ = network.join(3)
    assert relays(site) == {"n1": None, "n2": "n1", "n3": "n2"}
    jobs = [site.start(f"-w n{number}") for number in (1, 2, 3)]
    run = site.spawn("run", "-w", "n3", "--", "seq", 2_000_000)
    assert run.stdout.readline() == "1\n"  # the rest is held up all along the way, until it is read
    kill(first.agent.pid)
    assert run.stdout.read().split() == [str(number) for number in range(2, 2_000_001)]
    assert (run.wait(), down(site)) == (0, {"n1"})
    first.join()
    for code, (id, program) in enumerate(jobs):
        program.exit(code)
        assert (site.wait(id)["exit_code"], site.show(id)["restarts"]) == (code, 0)


def test_cutting_a_subtree_off_loses_no_job(network):
    site = network.up(fanout=1, lease_seconds=LONG_LEASE)
    hosts = network.join(3)
    (ending, leaver), (cancelled, doomed), (kept, stayer) = (site.start(f"--requeue -w n{n}") for n in (2, 3, 3))
    for host in hosts[1:]:
        host.drop(f"ip saddr != {{ {hosts[1].address}, {hosts[2].address} }}")
    missed = site.submit("-w n3", "sh", "-c", "echo ran >> runs")
    site.run("cancel", cancelled)
    leaver.exit(5)
    until(lambda: down(site) == {"n2", "n3"})
    assert alive(doomed.pid)
    for host in hosts[1:]:
        host.sh("nft flush ruleset")
    assert [site.wait(id)["state"] for id in (ending, cancelled, missed)] == ["failed", "cancelled", "completed"]
    assert (site.show(ending)["exit_code"], (site.work / "runs").read_text()) == (5, "ran\n")
    assert (stayer("os.getpid()"), site.show(kept)["restarts"]) == (stayer.pid, 0)


def test_the_children_of_a_relay_that_is_cut_off_find_another_parent(network):
    site = network.up(fanout=1, lease_seconds=LONG_LEASE)
    first, *_ = network.join(3)
    id, program = site.start("--requeue -w n3")
    first.cut()
    until(lambda: down(site) == {"n1"})
    program.exit(3)
    assert (site.wait(id)["exit_code"], site.show(id)["restarts"]) == (3, 0)


def test_an_agent_that_can_reach_no_relay_stays_with_the_controller(network):
    site = network.up(fanout=1)
    network.join(1)[0].drop(f"ip saddr != {network.head.address}")
    network.host("n2").join()
    assert relays(site) == {"n1": None, "n2": None}


def test_restarting_the_controller_loses_no_job(network):
    site = network.up(fanout=2)
    network.join(4)
    id = site.submit("--each -N 4 -t 10")
    *others, last = site.arrivals(4)
    managed, manager = site.start("-w n4 -n 1-2 --elastic=managed")
    kill(site.controller())
    for task in others:
        task.exit()
    manager.begin("me().resize(1)")
    site.run("up")
    assert manager.result() == 1
    last.exit()
    assert (site.wait(id)["state"], site.show(id)["restarts"], site.show(managed)["state"]) == (
        "completed",
        0,
        "running",
    )


@pytest.mark.parametrize("fault", ["cut", "agent stopped", "agent killed"])
@pytest.mark.parametrize("options", ["--requeue", "--elastic=restart", "-N 1-2 --elastic=workers"])
def test_two_copies_never_run_at_once_though_a_node_is_cut_off_and_returns(network, options, fault):
    site = network.up(lease_seconds=LEASE)
    first, second = network.join(2, cpus=1)
    id = site.submit(f"{options} --grace 0", *exclusive(site))
    old = site.arrivals(1 + ("workers" in options))[0]
    old.ignore()
    first.cut()
    if fault != "cut":
        first.agent.send_signal(signal.SIGSTOP if fault == "agent stopped" else signal.SIGKILL)
    new = site.arrival()
    assert (alive(old.pid), new.rank, new("socket.gethostname()"), new.env["SUPPLE_RESTARTS"]) == (False, 0, "n2", "1")
    assert new.env["SUPPLE_JOB_SECRET"] != old.env["SUPPLE_JOB_SECRET"]
    first.heal()
    first.join(cpus=1) if fault == "agent killed" else first.agent.send_signal(signal.SIGCONT)
    until(lambda: not down(site))
    site.run("run", "-w", first.name, "--", "true")
    job = site.show(id)
    assert (job["state"], job["restarts"], job["hosts"][0], new("1")) == ("running", 1, second.name, 1)


def test_a_job_that_may_not_run_again_is_left_running_on_a_node_that_is_cut_off(network):
    site = network.up(lease_seconds=LEASE)
    first, _ = network.join(2)
    id, program = site.start("-w n1")
    first.cut()
    job = site.wait(id)
    assert (job["state"], job["restarts"], job["reason"]) == ("failed", 0, f"its node was silent for {LEASE} s (on n1)")
    assert program("1") == 1
    first.heal()
    program.wait()


def test_a_job_that_was_killed_while_the_controller_was_away_runs_again(network):
    site = network.up(lease_seconds=LEASE)
    network.join(1)
    (id, fenced), (_, plain) = site.start("--requeue"), site.start()
    kill(site.controller())
    fenced.wait()
    site.run("up")
    assert (site.arrival().env["SUPPLE_JOB_ID"], plain("1")) == (id, 1)


def test_after_a_reboot_a_job_that_may_run_again_does_so_at_once(network):
    site = network.up()
    (host,) = network.join(1)
    (again, _), (failed, _) = site.start("--requeue"), site.start()
    site.note_runtimes(host.agent.home)
    host.reboot()
    host.join()
    assert site.arrival().env["SUPPLE_JOB_ID"] == again
    assert "its node was restarted" in site.wait(failed)["reason"]


def test_a_node_is_lost_under_two_jobs(network):
    site = network.up(lease_seconds=LEASE)
    _, second = network.join(2, cpus=2)
    rigid, _ = site.start("-N 2")
    elastic = site.submit("-N 1-2 --elastic=workers")
    staying, _ = site.arrivals(2)
    too_large = site.submit("-N 2 -c 2")
    second.cut()
    until(lambda: down(site))
    why = site.json("why", too_large)
    assert (why["reason"], why["waiting_helps"], why["nodes"]) == ("down", False, ["n2"])
    assert "(on n2)" in site.wait(rigid)["reason"]
    assert [(change["size"], change["cause"]) for change in site.show(elastic)["sizes"]][-1] == (1, "lost node n2")
    assert (staying("1"), [node.free_cpus for node in site.nodes().values()]) == (1, [1, 2])
    site.run("cancel", elastic)
    billed = sum(site.wait(id)["billed_cpu_s"] for id in (rigid, elastic))
    assert sum(row["billed_cpu_s"] for row in site.json("usage") if row["user"]) == pytest.approx(billed)
    site.run("remove", "n2")
    assert site.json("why", too_large)["reason"] == "impossible"


def test_a_program_that_is_missing_on_one_node_of_five_fails_the_job_and_frees_them_all(network):
    site = network.up(fanout=2)
    (site.work / "bin").mkdir()
    (site.work / "bin" / "solver").symlink_to("/bin/sleep")
    network.join(5)[3].sh("mount -t tmpfs tmpfs bin")
    message = site.error("run", "--each", "-N", 5, "--", "bin/solver", 600, status=127)
    assert message == "supple: cannot run bin/solver: No such file or directory (on n4)\n"
    assert site.show(1)["reason"] == message.removeprefix("supple: ").strip()
    assert {node.state for node in site.nodes().values()} == {"idle"}
    site.run("down")


def test_a_tenth_of_all_packets_may_be_lost(network):
    site = network.up(fanout=2)
    hosts = [network.head, *network.join(4)]
    for host in hosts:
        host.drop("numgen random mod 10 0")
    site.run("wait", site.submit("-a 1-100 -o /dev/null", "sh", "-c", "echo $SLURM_ARRAY_TASK_ID >> runs"))
    assert sorted(map(int, (site.work / "runs").read_text().split())) == list(range(1, 101))
    lines = site.out("run", "--each", "-l", "-N", 4, "--", "seq", 20_000).splitlines()
    for task in range(4):
        assert [line for line in lines if line.startswith(f"{task}:")] == [f"{task}: {n}" for n in range(1, 20_001)]
    assert sum(host.dropped() for host in hosts) > 10


def test_tasks_on_several_hosts_lock_the_file_that_they_share(network):
    site = network.up()
    network.join(2)
    (site.work / "out").write_text("stale\n")
    id = site.submit("--each -N 2 -o out")
    first, second = site.arrivals(2)
    assert second("(lock := open('out', 'a'), __import__('fcntl').lockf(lock, 2))[1]") is None
    first("print('first', flush=True)")
    first.exit()
    inode = f":{(site.work / 'out').stat().st_ino} "
    until(lambda: any("->" in line and inode in line for line in network.head.sh("cat /proc/locks").splitlines()))
    assert (site.work / "out").read_text() == ""
    second.exit()
    site.run("wait", id)
    assert (site.work / "out").read_text() == "first\n"


def test_a_host_that_shares_the_state_directory_calls_by_way_of_its_agent(network):
    site = network.up()
    network.join(1)
    login = network.host("login")
    site.prefix = login.prefix
    assert f"runs on {os.uname().nodename}" in site.error("queue", status=1)
    agent = site.start_agent("login", prefix=login.prefix, cpus=0, env={"SUPPLE_HOME": str(site.home)})
    until(lambda: "joined" in agent.log.read_text())
    assert site.out("run", "--", sys.executable, "-c", "import socket; print(socket.gethostname())") == "n1\n"
    assert list(site.nodes()) == ["n1"]
    for command in ("up", "down"):
        assert "runs on" in site.error(command, status=1)
