"""Starting, stopping and looking at the cluster."""

import os
import shutil

import pytest
from harness import alive, kill, needs_root, until

from supple.protocol.settings import stored_settings


def test_up_starts_separate_processes_and_down_leaves_none(site):
    assert "12 CPUs on 3 nodes" in site.run("up", "--nodes", 3, "--cpus", 4)[1]
    status, nodes = site.json("status"), site.json("nodes")
    assert [status[key] for key in ("nodes", "cpus", "pending", "running")] == [3, 12, 0, 0]
    assert [(node["name"], node["state"], node["cpus"]) for node in nodes] == [(f"n{n}", "idle", 4) for n in (1, 2, 3)]
    assert len({status["controller_pid"], *(node["agent_pid"] for node in nodes)}) == 4
    site.run("run", "--", "true")
    site.run("down")
    until(lambda: not site.daemons())
    assert "no cluster is up" in site.error("status", status=1)
    assert "no cluster is up" in site.run("down")[1]


def test_up_again_restarts_only_what_died(site):
    site.up(nodes=2)
    controller, first, second = site.controller(), site.agent("n1"), site.agent("n2")
    kill(second)
    site.run("up")
    assert (site.controller(), site.agent("n1")) == (controller, first)
    assert alive(site.agent("n2"))


def test_commands_that_race_start_one_cluster(site):
    racing = [site.spawn("submit", "--", "true") for _ in range(6)]
    ids = [process.communicate()[0].strip() for process in racing]
    assert sorted(ids) == list("123456")
    site.run("wait", *ids)
    assert [daemon.name() for daemon in site.daemons()].count("supple-control") == 1


def test_down_refuses_while_jobs_run_unless_told_to_cancel(cluster):
    id, program = cluster.start()
    assert f"1 job still running ({id})" in cluster.error("down", status=1)
    assert program("1 + 1") == 2
    cluster.run("down", "--cancel")
    assert not alive(program.pid)
    assert cluster.up().show(id)["state"] == "cancelled"


def test_pending_jobs_drained_nodes_and_the_layout_outlast_down(site):
    site.up(nodes=2).run("drain", "n2")
    id = site.submit("-N 2", "true")
    assert "1 job will wait" in site.run("down")[1]
    site.run("up")
    assert [node["state"] for node in site.json("nodes")] == ["idle", "drained"]
    site.run("resume", "n2")
    site.run("wait", id)


def test_a_draining_node_finishes_its_jobs_and_takes_no_more(site):
    site.up(nodes=2)
    _, program = site.start("-w n1")
    site.run("drain", "n1")
    assert site.json("nodes")[0]["state"] == "draining"
    assert site.start()[1].env["SLURMD_NODENAME"] == "n2"
    program.exit()
    until(lambda: site.json("nodes")[0]["state"] == "drained")


def test_the_layout_cannot_change_under_running_jobs(cluster):
    _, program = cluster.start()
    assert "running jobs" in cluster.error("up", "--cpus", 8, status=1)
    program.exit()
    cluster.run("wait", 1)
    cluster.run("up", "--cpus", 8)
    assert cluster.json("status")["cpus"] == 8


def test_jobs_wait_on_a_cluster_with_no_nodes(site):
    id = site.up(nodes=0).submit("", "true")
    assert site.json("why", id)["reason"] == "no nodes"
    site.run("up", "--nodes", 1)
    site.run("wait", id)


def test_an_idle_cluster_stops_and_any_command_wakes_it(site):
    id = site.up().submit("", "true")
    site.run("wait", id)
    site.up(idle_seconds=0.5)
    until(lambda: not site.daemons())
    assert site.show(id)["state"] == "completed"


def test_a_cluster_started_on_demand_is_one_that_stops_when_idle(site):
    site.run("run", "--", "true")
    assert stored_settings(site.api.home).idle_seconds == 600
    site.run("up")
    assert stored_settings(site.api.home).idle_seconds == 0


def test_the_daemons_stop_when_their_state_directory_is_removed(cluster):
    runtime = cluster.api.home.address().runtime
    shutil.rmtree(cluster.home)
    until(lambda: not cluster.daemons())
    shutil.rmtree(runtime, ignore_errors=True)


@pytest.mark.parametrize("probe", ["scontrol", "oarstat"])
@pytest.mark.parametrize(("answers", "allocation", "nodes"), [(True, False, 0), (True, True, 1), (False, False, 1)])
def test_a_login_node_runs_no_jobs_unless_told_to(site, probe, answers, allocation, nodes):
    for name in ("scontrol", "oarstat"):
        (site.work / name).symlink_to(shutil.which("true" if answers and name == probe else "false"))
    site.env["PATH"] = f"{site.work}:{site.env['PATH']}"
    if not allocation:
        del site.env["SLURM_JOB_ID"]
    message = site.run("submit", "--", "true")[1]
    assert site.json("status")["nodes"] == nodes
    assert ("supple up --nodes 1" in message) == (nodes == 0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("nodes = -1", "nodes"),
        ("cores = 4", "there is no setting `cores`"),
        ("nodes 4", "line 1"),
        ("cpus = 'x'", "cpus"),
    ],
)
def test_bad_settings_are_refused_and_start_nothing(site, config, message):
    (site.work / "bad.toml").write_text(config)
    assert message in site.error("up", "--config", "bad.toml")
    assert not site.daemons()


def on_host(name):
    return ["unshare", "--uts", "sh", "-c", f'echo {name} > /proc/sys/kernel/hostname; exec "$@"', "sh"]


@needs_root
def test_a_second_host_names_the_first_and_never_starts_a_controller(cluster):
    id, controller = cluster.submit("-H", "true"), cluster.controller()
    cluster.prefix = on_host("login2")
    for dead in (False, True):
        if dead:
            kill(controller)
        for command in ("up", "down", "queue", "repair", "submit -- true", "run -- true"):
            assert f"runs on {os.uname().nodename}" in cluster.error(*command.split(), status=1)
        assert [each.pid for each in cluster.daemons() if each.name() == "supple-control"] == [controller] * (not dead)
    cluster.run("up", "--takeover")
    cluster.run("release", id)
    cluster.run("wait", id)
    cluster.prefix = []
    assert "runs on login2" in cluster.error("up", status=1)


@needs_root
def test_a_controller_that_was_taken_over_stops(cluster):
    old = cluster.controller()
    cluster.prefix = on_host("login2")
    cluster.run("up", "--takeover")
    assert not alive(old)
    cluster.run("run", "--", "true")
