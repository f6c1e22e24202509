"""`supple.connect()` and `supple.current_job()`."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from harness import kill

import supple


def test_connect_needs_no_cluster_beforehand(site, monkeypatch):
    monkeypatch.setenv("SUPPLE_HOME", str(site.home))
    with supple.connect() as cluster:
        job = cluster.submit(["echo", "hello"], ntasks="1-1", elastic="workers", output="sweep.log")
        job.wait()
        assert (job.id, job.state, job.exit_code) == ("1", "completed", 0)
    assert (site.work / "sweep.log").read_text() == "hello\n"


def test_options_take_python_values(cluster):
    options = {"ntasks": [2, 4], "time": timedelta(minutes=90), "signal": signal.SIGUSR1, "array": range(0, 10, 3)}
    info = cluster.api.submit(["true"], hold=True, mem=None, name="named", **options).info()
    assert (info.name, info.requested, info.time_limit_s, info.tasks) == ("named", "2,4", 5400, {"pending": 4})


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("echo hello", {}, "list of words"),
        (["true"], {"cores": 2}, "no job option 'cores'"),
        (["true"], {"ntasks": 0}, "--ntasks '0'"),
        (["true"], {"ntasks": 5}, "can never run"),
        (["a\0b"], {}, "NUL"),
        (["true"], {"env": {"A=B": "c"}}, "cannot be empty or hold ="),
        (["true", "x" * 3_000_000], {}, "the limit is"),
    ],
)
def test_a_wrong_call_raises_a_usage_error(cluster, command, options, message):
    with pytest.raises(supple.UsageError, match=message):
        cluster.api.submit(command, **options)


def test_a_wait_can_time_out_and_be_repeated(cluster):
    job = cluster.api.submit(["false"], hold=True)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    assert job.why().reason == "held"
    job.release()
    assert (job.wait().state, job.exit_code, job.cancel()) == ("failed", 1, False)


def test_threads_share_one_connection(cluster):
    def run(number):
        return cluster.api.submit(["sh", "-c", f"exit {number}"], output=os.devnull).wait().exit_code

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(100))) == list(range(100))


def test_a_wait_outlasts_the_controller(cluster):
    id, program = cluster.start()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(cluster.api.job(id).wait)
        kill(cluster.controller())
        program.exit()
        cluster.run("up")
        assert waiting.result().state == "completed"


def test_a_job_can_submit_and_wait_for_another(cluster):
    assert cluster.out("run", "--", "supple", "run", "--", "sh", "-c", "echo $SUPPLE_JOB_ID") == "2\n"


def test_outside_a_job_there_is_a_stand_in_of_fixed_size(site):
    program = """
import supple
me = supple.current_job()
with me.phase(size=999) as granted:
    me.report(progress=0.5)
    me.start_worker(0, ["sh", "-c", "exit 3"])
    print(me.id, granted == me.size, me.size, me.next_notice(0), me.wait_worker(0), me.checkpoint_dir.is_dir())
"""
    out = subprocess.check_output([sys.executable, "-c", program], env=site.env, text=True)
    assert out.split() == ["None", "True", str(len(os.sched_getaffinity(0))), "None", "3", "True"]
    assert not site.home.exists()
