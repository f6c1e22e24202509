"""The examples give the published answers, however they are resized."""

import re
import subprocess
import sys

import pytest
from harness import ROOT, until


@pytest.mark.parametrize(
    ("program", "mode", "limit", "answer"),
    [
        ("primes.py", "workers", 10**9, 50_847_534),
        ("manager.py", "managed", 10**9, 50_847_534),
        ("collatz.py", "restart", 500_000, 410_011),
    ],
)
def test_an_example_that_is_shrunk_and_grown_gives_the_right_answer(cluster, program, mode, limit, answer):
    id = cluster.submit(f"-n 1-4 --elastic={mode}", sys.executable, ROOT / "examples" / program, limit)
    until(lambda: any(cluster.home.glob("checkpoints/*/*")))
    cluster.api.submit(["true"], ntasks=3).wait()
    cluster.run("wait", id)
    assert cluster.sizes(id)[:2] == [4, 1]
    assert cluster.output(id).split()[-1] == str(answer)


@pytest.mark.parametrize("program", ["primes.py", "prime_count.py", "manager.py"])
@pytest.mark.parametrize(("limit", "answer"), [(2, 0), (3, 1), (100, 25), (10**7 + 20, 664_580)])
def test_an_example_runs_outside_a_job_too(site, program, limit, answer):
    out = subprocess.check_output([sys.executable, ROOT / "examples" / program, str(limit)], env=site.env, text=True)
    assert out.split()[-1] == str(answer)


def test_the_demo_shows_the_cpus_given_up_and_taken_back(site):
    out = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], env=site.env, text=True)
    assert out.index("making room for job 2") < out.index("idle resources")
    assert "#R" in out
    assert "R#" in out


def test_the_quick_start_shows_a_job_on_2_then_4_then_2_nodes(unprivileged):
    site = unprivileged
    script = (ROOT / "README.md").read_text().split("## Quick start")[1].split("```")[1].removeprefix("sh")
    out = subprocess.check_output([*site.prefix, "sh", "-ec", script], cwd=site.work, env=site.env, text=True)
    assert re.findall(r":\d\d  (\d)  ", out)[:3] == ["2", "4", "2"]
