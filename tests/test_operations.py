"""Hooks, mail, entities that fail, and settings that change while jobs run."""

import subprocess

import psutil
import pytest
from harness import BIN, ROOT, alive, kill, until

GRAPH = """
[rack.r1]
contains = "n[1-2],leaf1"
[switch.leaf1]
connects = "n[1-2]"
[switch.leaf2]
connects = "n3"
[storage.scratch]
connects = "n[1-3]"
check = "! cat {work}/broken"
[node.n3]
provides = "bigmem"
gpu_types = ["a100", "t4"]
[hooks]
check_seconds = 0.05
"""


def hooks(site, **lines):
    return "[hooks]\ncheck_seconds = 0.05\n" + "".join(
        f"{name} = '''cd {site.work}; {line}'''\n" for name, line in lines.items()
    )


def read(site, name):
    return (site.work / name).read_text().splitlines() if (site.work / name).exists() else []


def states(site):
    return [node.state for node in site.nodes().values()]


def test_the_prolog_and_the_epilog_run_once_on_each_node_around_all_of_a_job_s_tasks(site):
    note = "$SLURM_JOB_ID $SLURM_JOB_NAME ${OWN:-clean} >> $SLURMD_NODENAME"
    site.up(nodes=2, cpus=2, terms=hooks(site, prolog=f"echo prolog {note}", epilog=f"echo epilog {note}"))
    site.env["OWN"] = "the submitter's"
    id = site.submit("--each -n 4 -J $(id)")
    tasks = site.arrivals(4)
    for task in tasks[:3]:
        task.exit()
    assert read(site, "n1") == read(site, "n2") == [f"prolog {id} $(id) clean"]
    tasks[3].exit()
    site.run("wait", id)
    assert read(site, "n1") == read(site, "n2") == [f"{hook} {id} $(id) clean" for hook in ("prolog", "epilog")]


def test_a_job_s_stay_on_a_node_lasts_from_growth_to_shrink_whatever_runs_there(site):
    site.up(
        nodes=2, cpus=1, terms=hooks(site, prolog="echo in >> $SLURMD_NODENAME", epilog="echo out >> $SLURMD_NODENAME")
    )
    id, _ = site.start("-N 1-2 --elastic=restart")
    for size, seen in ((1, ["in", "out"]), (2, ["in", "out", "in"])):
        site.run("resize", id, size)
        site.arrival()
        assert (read(site, "n1"), read(site, "n2")) == (["in"], seen)


@pytest.mark.parametrize("mode", ["workers", "managed"])
def test_nothing_starts_on_a_new_node_before_its_prolog_has_passed(site, mode):
    site.up(
        nodes=1, cpus=1, terms=hooks(site, prolog="test $SLURMD_NODENAME = n1 || { mkfifo gate; cat gate; touch ok; }")
    )
    _, first = site.start(f"-N 1-2 --elastic={mode}")
    site.run("up", "--nodes", 2)
    until((site.work / "gate").exists)
    first.begin(f"me().start_worker(1, {site.puppet})" if mode == "managed" else "1")
    site.run("up", "--restart")
    assert not [
        each
        for each in psutil.process_iter(["environ"])
        if {"SUPPLE_RANK": "1", "SUPPLE_HOME": str(site.home)}.items() <= (each.info["environ"] or {}).items()
    ]
    (site.work / "gate").write_text("")
    assert (site.arrival()("os.path.exists('ok')"), first.result()) == (True, 1)


def test_one_failed_prolog_does_not_fail_a_parallel_job(site):
    site.up(nodes=3, cpus=1, terms=hooks(site, prolog="test $SLURMD_NODENAME != n2"))
    assert sorted(site.out("run", "--each", "-n", 2, "--", "printenv", "SLURMD_NODENAME").split()) == ["n1", "n3"]


def test_a_failed_prolog_drains_its_node_and_the_job_runs_on_another(site):
    site.up(nodes=2, terms=hooks(site, prolog="test $SLURMD_NODENAME = n2 || { echo no scratch >&2; exit 4; }"))
    assert site.out("run", "--", "printenv", "SLURMD_NODENAME") == "n2\n"
    assert (states(site), site.nodes()["n1"].reason) == (
        ["drained", "idle"],
        "the prolog exited with status 4: no scratch",
    )


def test_a_job_whose_prolog_fails_everywhere_does_not_drain_the_whole_cluster(site):
    site.up(nodes=5, terms=hooks(site, prolog="false"))
    assert "the prolog exited with status 1" in site.error("run", "--", "true", status=1)
    assert states(site).count("drained") == 4


def test_an_epilog_that_hangs_is_killed_and_drains_its_node_but_the_job_has_completed(site):
    site.up(terms=hooks(site, epilog="sleep 600 & echo $! > pid; wait") + "timeout_seconds = 1")
    site.run("run", "--", "true")
    assert (site.nodes()["n1"].reason, alive(int(read(site, "pid")[0]))) == ("the epilog took over 1 s", False)


def test_a_new_agent_adopts_a_job_that_is_in_its_prolog(site):
    site.up(terms=hooks(site, prolog="mkfifo gate; cat gate", epilog="touch tidied"))
    id = site.submit("", "sleep", 600)
    until((site.work / "gate").exists)
    kill(site.agent())
    site.run("cancel", id)
    site.run("up")
    (site.work / "gate").write_text("")
    assert (site.wait(id)["state"], (site.work / "tidied").exists()) == ("cancelled", True)


def pass_gate(site):
    """Let the hook go on, and return when it has gone."""
    until((site.work / "gate").exists)
    (site.work / "gate").write_text("")
    until(lambda: not alive(int(read(site, "pids")[-1])))


GATED = "echo $$ >> pids; mkfifo gate && cat gate"


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_a_hook_that_ends_while_the_controller_is_away_is_not_run_again(site, hook):
    id = site.up(terms=hooks(site, **{hook: GATED})).submit("", "true")
    until((site.work / "gate").exists)
    kill(site.controller())
    pass_gate(site)
    site.run("up")
    site.run("wait", id)
    site.run("down")
    until(lambda: not site.daemons())
    assert len(read(site, "pids")) == 1


def test_a_hook_that_fails_while_its_agent_is_dead_drains_its_node(site):
    id = site.up(terms=hooks(site, epilog=f"{GATED}; false")).submit("", "true")
    until((site.work / "gate").exists)
    kill(site.agent())
    pass_gate(site)
    site.run("wait", id)
    site.run("up")
    assert states(site) == ["drained"]


def test_a_job_that_began_before_the_hooks_gets_all_but_the_prologs_that_it_has_missed(site):
    id, _ = site.up(cpus=1).start("-N 1-2 --elastic=workers")
    site.up(
        nodes=2, cpus=1, terms=hooks(site, prolog="echo in >> $SLURMD_NODENAME", epilog="echo out >> $SLURMD_NODENAME")
    )
    site.arrival()
    site.run("cancel", id)
    site.wait(id)
    assert (read(site, "n1"), read(site, "n2")) == (["out"], ["in", "out"])


def test_a_node_that_is_lost_before_an_epilog_is_drained(site):
    id, _ = site.up(lease_seconds=0.5, terms=hooks(site, epilog="true")).start()
    kill(site.agent())
    site.wait(id)
    site.run("up")
    assert site.nodes()["n1"].reason == f"it was lost before the epilog of job {id}"


@pytest.mark.hosts
def test_a_cluster_can_leave_an_address_that_no_longer_works(network):
    site = network.up(nodes=1)
    kill(site.controller())
    network.head.sh("ip address flush dev eth0")
    assert "no address of this machine" in site.error("up", status=1)
    site.run("up", "--listen", "")
    site.run("run", "--", "true")


def test_a_node_is_out_while_its_health_check_fails(site):
    (site.work / "n1").write_text("fan stopped\n")
    site.up(nodes=2, terms=hooks(site, health="! cat $SLURMD_NODENAME 2>/dev/null"))
    waiting = site.submit("-w n1", "true")
    until(lambda: "fan stopped" in site.nodes()["n1"].reason)
    _, program = site.start()
    assert (program.env["SLURMD_NODENAME"], states(site)[0]) == ("n2", "failed")
    assert "fan stopped" in site.json("why", waiting)["message"]
    (site.work / "n1").rename(site.work / "n2")
    site.run("wait", waiting)
    until(lambda: states(site) == ["idle", "failed"])
    assert program("1") == 1


@pytest.fixture
def mailing(site):
    (site.work / "mail").write_text('#!/bin/sh\nprintf "%s\\n" "$1|$2|$3|$4|$(grep -c .)" >> sent\n')
    (site.work / "mail").chmod(0o755)
    return site.up(terms=hooks(site, mail="./mail"))


@pytest.mark.parametrize(
    ("options", "command", "events"),
    [
        ("--mail-type=ALL", "true", ["began", "completed"]),
        ("--mail-type=fail", "true", []),
        ("--mail-type=FAIL --mail-type=END", "false", ["failed"]),
        ("--mail-type=TIME_LIMIT -t 0:01", "sleep 600", ["timed out"]),
        ("--mail-type=ALL -a 1-9", "true", ["began", "completed"]),
        ("--mail-type=BEGIN,ARRAY_TASKS -a 1-3", "true", ["began"] * 3),
        ("--mail-type=ALL,NONE", "false", []),
        ("", "false", []),
    ],
)
def test_mail_is_sent_for_the_events_that_a_job_names(mailing, options, command, events):
    mailing.wait(mailing.submit(f"{options} -J x", *command.split()))
    mailing.run("down")  # it waits for the mail
    assert [line.split("|")[1].partition("(x) ")[2] for line in read(mailing, "sent")] == events


def test_a_user_s_text_stays_text_in_mail(mailing):
    options = ["--mail-type=END", "--mail-user", "ann@example.org, bob"]
    mailing.run("run", *options, "-J", "$(touch injected)\nBcc: x", "--", "true")
    for address in ("-oQ/tmp", "|touch injected", "/etc/passwd"):
        assert "--mail-user" in mailing.error("submit", "--mail-type=END", f"--mail-user={address}", "--", "true")
    mailing.run("down")
    assert read(mailing, "sent") == ["-s|Supple job 1 ($(touch injected)\\nBcc: x) completed|ann@example.org|bob|8"]
    assert not (mailing.work / "injected").exists()


def test_without_a_mail_command_the_options_are_accepted_with_a_notice(cluster):
    notice = cluster.run("submit", "--mail-type=END", "--mail-user=<you>", "--", "true")[1]
    assert "no effect here: --mail-type, --mail-user" in notice


@pytest.fixture
def described(site):
    return site.up(nodes=3, gpus=2, terms=GRAPH.format(work=site.work))


def test_jobs_are_matched_by_feature_and_type_of_gpu(described):
    for options, node in (("-C bigmem", "n3"), ("-C r1&scratch -x n1", "n2"), ("--gres gpu:t4", "n3")):
        assert described.out("run", *options.split(), "--", "printenv", "SLURMD_NODENAME") == f"{node}\n"
    assert described.out("run", "-G", "T4:1", "--", "printenv", "CUDA_VISIBLE_DEVICES") == "5\n"
    assert "have a100, t4" in described.error("submit", "--gpus", "h100:1", "--", "true")
    assert "has the feature fast" in described.error("submit", "-C", "fast", "--", "true")


def test_a_failed_switch_takes_out_its_nodes_across_a_restart(described):
    site = described
    _, program = site.start("-w n1")
    site.run("drain", "leaf1", "--reason", "no link")
    site.run("up", "--restart")
    assert states(site) == ["failed", "failed", "idle"]
    id = site.submit("-N 2", "true")
    assert "switch leaf1 has failed: no link" in site.json("why", id)["message"]
    assert "switch leaf1: failed" in site.out("nodes", "--tree")
    assert "n1 still out of service: switch leaf1" in site.run("resume", "n1")[1]
    site.run("resume", "leaf1")
    site.run("wait", id)
    assert program("1") == 1


def test_a_failed_file_system_keeps_off_only_the_jobs_that_ask_for_it(described):
    site = described
    (site.work / "broken").write_text("stale handle\n")
    until(lambda: "scratch" not in site.nodes()["n1"].features)
    id = site.submit("-C scratch", "true")
    site.run("run", "--", "true")
    assert "storage scratch has failed: stale handle" in site.json("why", id)["message"]
    (site.work / "broken").unlink()
    site.run("wait", id)


def test_the_tree_shows_what_contains_what(described):
    rack, *others = described.json("nodes", "--tree")
    assert (rack["name"], [part["name"] for part in rack["children"]]) == ("r1", ["leaf1", "n1", "n2"])
    assert [(part["kind"], part["name"]) for part in others] == [
        ("switch", "leaf2"),
        ("storage", "scratch"),
        ("node", "n3"),
    ]
    assert "  node n[1-2]: idle" in described.out("nodes", "--tree")


def test_settings_are_reloaded_while_jobs_run(listening):
    site = listening.up(nodes=1)
    site.join("far")
    jobs, pids = [site.start(f"-w {name}") for name in ("n1", "far")], (site.controller(), site.agent())
    site.up(nodes=1, lease_seconds=600, terms='[node.far]\nprovides = "new"\n' + hooks(site, prolog="touch noted"))
    site.run("run", "-C", "new", "--", "rm", "noted")
    assert "lease_seconds cannot be lowered" in site.error("up", "--config", write(site, "lease_seconds = 9"), status=1)
    site.up(nodes=1).run("run", "-w", "far", "--", "test", "!", "-e", "noted")
    assert ((site.controller(), site.agent()), [program("1") for _, program in jobs]) == (pids, [1, 1])


def write(site, text):
    (site.work / "other.toml").write_text(text)
    return "other.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("listen = '7477'", "is not an address"),
        ("listen = 'a:99999'", "is not an address"),
        ("[node.n[1-2]]", 'needs quotes, as in [node."n[1-4]"]'),
        ("[nodes.n1]", "`nodes` is a count"),
        ("checkpoints = 'here'", "begins with /"),
        ("[hooks]\nprologue = 'x'", "the settings are prolog"),
        ("nodes = 1\n[rack.n1]", "n1 is the name of a node, and of a rack too"),
    ],
)
def test_wrong_settings_are_refused(site, text, message):
    assert message in site.error("up", "--config", write(site, text))


@pytest.mark.parametrize("unit", ["supple-controller.service", "supple-agent.service"])
def test_the_commands_in_the_systemd_units_are_understood(site, unit):
    lines = (ROOT / "deploy" / unit).read_text().splitlines()
    commands = [line.partition("=")[2].split() for line in lines if line.startswith("Exec")]
    assert commands
    for _, *words in commands:
        words = [word.replace("/etc/supple", str(site.work)) for word in words if word != "$OPTIONS"]
        done = subprocess.run([BIN / "supple", *words], env=site.env, capture_output=True, text=True)
        assert "No such file or directory" in done.stderr
