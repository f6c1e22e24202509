"""No process outlives its job, whoever dies."""

import os
import signal

import psutil
import pytest
from harness import alive, kill, until


def keeper_of(puppet):
    return psutil.Process(puppet.pid).ppid()


def test_cancel_leaves_nothing_and_only_then_frees_the_cpus(either_user):
    site = either_user.up()
    id, program = site.start("-n 4 --grace 0.3")
    escaped = program("escape()")
    program.ignore()
    site.submit()
    site.run("cancel", id)
    site.arrival()
    assert not alive(escaped)
    assert not alive(program.pid)
    assert site.show(id)["state"] == "cancelled"


def test_a_time_out_leaves_nothing(either_user):
    site = either_user.up()
    line = "(setsid sleep 600 & echo $! > escaped); sleep 600"
    id = site.submit("-t 0:02 --grace 0.1", "env", "--ignore-signal=TERM", "sh", "-c", line)
    assert site.wait(id)["state"] == "timeout"
    assert not alive(int((site.work / "escaped").read_text()))


@pytest.mark.parametrize("mode", ["workers", "restart"])
def test_a_shrink_leaves_nothing_on_the_departing_units(either_user, mode):
    site = either_user.up()
    site.submit(f"-n 1-2 --elastic={mode} --grace 0.3")
    copies = site.arrivals(2 if mode == "workers" else 1)
    escaped = [copy("escape()") for copy in copies]
    site.run("run", "-n", 3, "--", "true")
    assert [alive(pid) for pid in escaped] == ([True, False] if mode == "workers" else [False])


def test_what_a_program_leaves_behind_ends_with_it(cluster):
    id, program = cluster.start("--grace 0.1")
    escaped = program("escape()")
    program.exit()
    assert cluster.wait(id)["state"] == "completed"
    assert not alive(escaped)


def test_a_stopped_process_still_gets_its_signal(cluster):
    id, program = cluster.start("--grace 600")
    os.kill(program.pid, signal.SIGSTOP)
    cluster.run("cancel", id)
    assert cluster.wait(id)["exit_code"] == 128 + signal.SIGTERM


def test_a_job_that_keeps_forking_is_ended(cluster):
    line = "echo started; while :; do (setsid sleep 600 &); done"
    id = cluster.submit("--grace 0", "env", "--ignore-signal=TERM", "sh", "-c", line)
    until(lambda: cluster.run("logs", id)[0])
    cluster.run("cancel", id)
    cluster.wait(id)
    family = psutil.Process(cluster.agent()).children(recursive=True)
    assert {process.name() for process in family} == {"supple-keeper"}


def test_a_restarted_agent_adopts_running_jobs(either_user):
    site = either_user.up()
    (kept, first), (cancelled, second) = site.start(), site.start("--grace 0.1")
    escaped = second("escape()")
    kill(site.agent())
    until(lambda: site.json("nodes")[0]["state"] == "down")
    assert "supple up" in site.json("why", kept)["advice"]
    site.run("cancel", cancelled)
    site.run("up")
    assert site.wait(cancelled)["state"] == "cancelled"
    assert not alive(escaped)
    first.exit(6)
    assert site.wait(kept)["exit_code"] == 6


def test_a_job_whose_agent_stays_away_is_killed(either_user):
    site = either_user.up(adopt_seconds=0.2)
    id, program = site.start()
    escaped = program("escape()")
    program.ignore()
    kill(site.agent())
    job = site.wait(id)
    assert job["state"] == "failed"
    assert "agent was gone" in job["reason"]
    assert not alive(escaped)
    assert not alive(program.pid)


def test_an_exit_is_recorded_though_the_agent_and_the_controller_were_both_dead(cluster):
    id, program = cluster.start()
    keeper, agent = keeper_of(program), cluster.agent()
    kill(cluster.controller())
    kill(agent)
    program.exit(4)
    until(lambda: not alive(keeper))
    cluster.run("up")
    assert cluster.wait(id)["exit_code"] == 4


def test_the_agent_clears_up_after_a_killed_keeper(either_user):
    site = either_user.up()
    (id, program), (_, bystander) = site.start(), site.start()
    escaped = program("escape()")
    kill(keeper_of(program))
    assert "keeper process was killed" in site.wait(id)["reason"]
    assert [alive(pid) for pid in (escaped, program.pid, bystander.pid)] == [False, False, True]


def test_a_new_agent_clears_up_when_the_old_one_and_the_keeper_were_both_killed(cluster):
    id, program = cluster.start()
    keeper = keeper_of(program)
    kill(cluster.agent())
    kill(keeper)
    cluster.run("up")
    assert cluster.wait(id)["state"] == "failed"
    assert not alive(program.pid)


def test_the_jobs_of_a_node_that_stays_silent_fail_when_its_lease_ends(site):
    site.up(lease_seconds=0.2)
    id, program = site.start()
    kill(site.agent())
    assert "silent for 0.2 s" in site.wait(id)["reason"]
    site.run("up")
    program.wait()


def test_a_job_inherits_no_descriptor_terminal_or_ignored_signal(site):
    site.prefix = ["nohup"]
    site.up()
    assert site.out("run", "--", "sh", "-c", "ls /proc/$$/fd; readlink /proc/$$/fd/0").split() == [*"012", os.devnull]
    masks = site.out("run", "--", "grep", "-E", "SigIgn|SigBlk", "/proc/self/status").split()[1::2]
    assert [int(mask, 16) % 2**31 for mask in masks] == [0, 0]  # the C library keeps 32 and 33 for itself


def test_a_process_that_was_born_too_late_for_the_signal_does_not_hold_its_job_up(cluster):
    id, program = cluster.start("--grace 600")
    program("signal.signal(signal.SIGTERM, lambda *_: (subprocess.Popen(['sleep', '600']), os._exit(0)))")
    cluster.run("cancel", id)
    assert cluster.wait(id)["state"] == "cancelled"


def test_with_b_only_the_command_gets_the_signal(cluster):
    id, program = cluster.start("-n 1-2 --elastic=restart --signal=B:USR1 --grace 600")
    program("(child := subprocess.Popen(['sleep', '600'])).pid")
    program("signal.signal(signal.SIGUSR1, lambda *_: (child.terminate(), print(child.wait()), sys.exit()))")
    cluster.run("resize", id, 1)
    assert cluster.output(id) == f"{-signal.SIGTERM}\n"
