"""One command on each task, and its output."""

import os
import random
import signal
from itertools import pairwise
from types import SimpleNamespace as Bag

import pytest
from harness import PATIENCE, alive, kill, until

from supple.agent import streams

PLACE = "echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURMD_NODENAME $SUPPLE_RANK $SLURM_NTASKS"


def test_each_task_knows_its_place(site):
    lines = site.up(nodes=2).out("run", "--each", "-N", 2, "--ntasks-per-node", 2, "--", "sh", "-c", PLACE)
    assert sorted(lines.splitlines()) == ["0 0 0 n1 0 4", "1 1 0 n1 0 4", "2 0 1 n2 1 4", "3 1 1 n2 1 4"]


def test_each_task_has_its_own_gpu(site):
    lines = site.up(gpus=2).out("run", "--each", "-l", "-n", 2, "--gpus-per-task=1", "printenv", "CUDA_VISIBLE_DEVICES")
    assert sorted(lines.splitlines()) == ["0: 0", "1: 1"]


@pytest.mark.parametrize("to_file", [False, True])
def test_lines_are_labelled_and_never_mixed(site, to_file):
    line = "seq -f $SLURM_PROCID-%g 3000; printf last; echo warning >&2"
    options = ["-o", "out", "-e", "err"] * to_file
    out, err = site.up(nodes=3).run("run", "--each", "--label", "-n", 12, *options, "--", "sh", "-c", line)
    assert sorted(err.splitlines()) == [f"{task:2}: warning" for task in range(12)]
    for task in range(12):
        expected = [*(f"{task:2}: {task}-{number}" for number in range(1, 3001)), f"{task:2}: last"]
        assert [each for each in out.splitlines() if each.startswith(f"{task:2}: ")] == expected
    assert out.count("\n") == 12 * 3001


def test_long_lines_stay_whole(cluster):
    line = "for i in 1 2 3 4 5; do head -c 300000 /dev/zero | tr '\\0' $SLURM_PROCID; echo; done"
    lines = cluster.out("run", "--each", "-l", "-n", 4, "--", "sh", "-c", line).splitlines()
    assert sorted((each[:3], len(each), each.count(each[0])) for each in lines) == [
        (f"{task}: ", 300_003, 300_001) for task in range(4) for _ in range(5)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_labelling_does_not_depend_on_how_the_output_is_cut(seed, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 200)
    rng = random.Random(seed)
    text = b"".join(rng.choice([b"\n", b"\r", b"ab", b"x" * 300]) for _ in range(rng.randint(0, 30)))
    cuts = [0, *sorted(rng.sample(range(len(text)), min(len(text), 20))), len(text)]
    lines = streams.Lines(Bag(launch=Bag(lines=True, label=1), task=Bag(number=7)))
    pieces = [piece for at, end in pairwise(cuts) if (piece := text[at:end])]
    expected = b"".join(b"7: " + line + b"\n" for line in text.removesuffix(b"\n").split(b"\n")) if text else b""
    assert b"".join(map(lines.take, [*pieces, b""])) == expected


@pytest.mark.parametrize(("output", "error"), [("all", ""), ("%N", ""), ("%t", ""), ("%t", "all"), ("%n", "all")])
def test_each_file_is_emptied_once_and_before_any_task_writes(site, output, error):
    for name in ("all", "n1", "n2", *"01234567"):
        (site.work / name).write_text("stale\n")
    options = ["-o", output, *(["-e", error] if error else [])]
    id = site.up(nodes=2).out("submit", "--each", "-n", 8, *options, "--", "sh", "-c", "echo out; echo err >&2").strip()
    site.run("wait", id)
    assert sorted("".join(site.run("logs", id)).split()) == ["err"] * 8 + ["out"] * 8


def test_one_task_s_failure_ends_the_others_and_is_the_job_s(site):
    id = site.up(nodes=2, cpus=2).submit("--each -n 4")
    tasks = site.arrivals(4)
    tasks[0].exit()
    tasks[2].exit(3)
    job = site.wait(id)
    assert (job["exit_code"], job["reason"]) == (3, "task 2 exited with status 3 (on n2)")
    assert not any(alive(task.pid) for task in tasks)


def test_a_cancelled_job_is_not_taken_for_complete_when_a_task_exits_well(cluster):
    id = cluster.submit("--each -n 2 -t 10 --grace 600")
    tasks = cluster.arrivals(2)
    for task in tasks:
        task.ignore()
    cluster.run("cancel", id)
    tasks[0].exit()
    tasks[1].exit(7)
    assert (cluster.wait(id)["state"], cluster.show(id)["exit_code"]) == ("cancelled", 7)


def test_the_time_limit_holds_for_all_tasks(cluster):
    assert "timed out" in cluster.error("run", "--each", "-n", 4, "-t", "0:01", "--", "sleep", 600, status=124)


def test_in_restart_mode_all_tasks_run_again_at_the_new_size(cluster):
    id = cluster.submit("--each -n 1-4 --elastic=restart")
    old = cluster.arrivals(4)
    old[3].exit()
    cluster.run("resize", id, 2)
    new = cluster.arrivals(2)
    assert [(task.rank, task.size, task.env["SUPPLE_RESTARTS"]) for task in new] == [(0, 2, "1"), (1, 2, "1")]
    assert not any(alive(task.pid) for task in old)
    for task in new:
        task.exit()
    cluster.run("wait", id)


def test_the_other_modes_start_their_own_tasks(cluster):
    assert "workers mode has its own way" in cluster.error("submit", "--each", "--elastic=workers", "--", "true")


def test_no_output_is_lost_or_repeated_when_the_daemons_die(cluster):
    run, text = cluster.spawn("run", "--", "seq", 2_000_000), ""
    for victim in (cluster.controller, cluster.agent, cluster.controller):
        text += run.stdout.read(2_000_000)
        kill(victim())
        cluster.run("up")
    whole = text + run.stdout.read() == "".join(f"{number}\n" for number in range(1, 2_000_001))
    assert (whole, run.wait(PATIENCE)) == (True, 0)


def test_a_job_whose_reader_is_killed_is_cancelled_after_the_lease(site):
    run = site.up(lease_seconds=0.5).spawn("run", "--", "yes")
    run.stdout.readline()
    run.send_signal(signal.SIGKILL)
    run.communicate()
    assert "read its output was gone" in site.wait(1)["reason"]


def test_a_job_whose_reader_has_stalled_can_be_cancelled_and_loses_none_of_its_output(cluster):
    run = cluster.spawn("run", "--", "seq", 100_000_000)
    assert run.stdout.readline() == "1\n"
    cluster.run("cancel", 1)
    assert cluster.wait(1)["state"] == "cancelled"
    *whole, _ = run.stdout.read().split("\n")
    assert whole == [str(number) for number in range(2, len(whole) + 2)]
    run.communicate()


def test_output_that_cannot_be_written_fails_the_job(cluster):
    id = cluster.submit("--label -o /dev/full", "echo", "x")
    assert cluster.wait(id)["reason"] == f"cannot write its output: {os.strerror(28)} (on n1)"


@pytest.mark.parametrize("agent_dies", [False, True])
def test_output_that_outlasts_its_job_survives_the_controller_or_is_said_to_be_lost(cluster, agent_dies):
    (cluster.work / "sitecustomize.py").write_text("import supple.cli.forwarded as it; it.RESEND_SECONDS = 0")
    cluster.env |= {"PYTHONPATH": str(cluster.work)} if agent_dies else {}
    run = cluster.spawn("run", "--", "sh", "-c", "seq 200000; touch done; exec sleep 600")
    until((cluster.work / "done").exists)
    cluster.run("cancel", 1)
    cluster.wait(1)
    for pid in [cluster.agent()] * agent_dies + [cluster.controller()]:
        kill(pid)
    cluster.run("up")
    out, err = run.communicate(timeout=PATIENCE)
    assert (out.endswith("\n200000\n"), "output of job 1 was lost" in err) == (not agent_dies, agent_dies)


def test_a_slow_reader_keeps_its_job_across_a_restart_of_the_controller(site):
    run = site.up(lease_seconds=8).spawn("run", "--", "yes")
    run.stdout.readline()
    site.run("up", "--restart")
    orphan = site.spawn("run", "--", "yes")  # its end shows that a whole lease has passed
    orphan.stdout.readline()
    orphan.kill()
    orphan.communicate()
    assert (site.wait(2)["state"], site.show(1)["state"]) == ("cancelled", "running")
    run.kill()
    run.communicate()
