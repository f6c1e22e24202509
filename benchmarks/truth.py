"""Runs ESP-2 at a smaller scale of time with real processes, and sets that beside its replay."""

import argparse
import os
import subprocess
import tempfile
import time
from math import ceil
from pathlib import Path
from statistics import fmean

from systems import SUPPLE

import supple
from supple.core.terms import Terms
from supple.formats.site import pool
from supple.policy.presets import build
from supple.sim.generators import ESP_FULL_MACHINE, esp, esp_terms
from supple.sim.replay import Replay

NODES, CPUS = 4, 32
GAP = 0.02  # seconds; real submissions are never simultaneous


def scaled_jobs(factor: float) -> list:
    """A live cluster is one user's, so only the jobs for the whole machine are told apart, for their class."""
    jobs = sorted(esp(NODES * CPUS, 1, throughput=False).jobs, key=lambda job: job.submit)
    last = -GAP
    for job in jobs:
        job.submit = last = max(job.submit / factor, last + GAP)
        job.run, job.limit = job.run / factor, float(ceil(job.limit / factor))
        job.user = job.user if job.user == ESP_FULL_MACHINE else ""
    return jobs


def replayed(jobs: list, policy: str) -> list[tuple[float, float]]:
    ends = Replay(jobs, pool(NODES * CPUS, ""), build(esp_terms(Terms(policy=policy))), None).run().ends
    return [(job.submit, end) for job, end in zip(jobs, ends, strict=True)]


def live(jobs: list, policy: str, directory: Path) -> list[tuple[float, float]]:
    config, environment = directory / "cluster.toml", os.environ | {"SUPPLE_HOME": str(directory / "home")}
    config.write_text(
        f"nodes = {NODES}\ncpus = {CPUS}\npolicy = '{policy}'\nclasses.{ESP_FULL_MACHINE}.exclusive = true"
    )
    subprocess.run([SUPPLE, "up", "--config", config], env=environment, check=True)
    try:
        with supple.connect(directory / "home") as cluster:
            began, submitted = time.monotonic(), []
            for job in jobs:
                time.sleep(max(began + job.submit - time.monotonic(), 0))
                options = {"ntasks": job.size, "time": f"0:{job.limit:.0f}", "qos": job.user or None, "grace": 0}
                submitted.append(cluster.submit(["sleep", f"{job.run:.3f}"], output=os.devnull, **options))
            ended = [job.wait() for job in submitted]
    finally:
        subprocess.run([SUPPLE, "down", "--cancel"], env=environment, check=True)
    assert all(job.state == "completed" for job in ended)
    return [(job.submitted, job.ended) for job in ended]


def figures(times: list[tuple[float, float]]) -> tuple[float, float]:
    return max(end for _, end in times) - times[0][0], fmean(end - submit for submit, end in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factor", type=float, default=60.0, help="by which all times are divided")
    parser.add_argument("--policy", default="adaptive")
    given = parser.parse_args()
    jobs = scaled_jobs(given.factor)
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory:
        pairs = zip(
            figures(live(jobs, given.policy, Path(directory))), figures(replayed(jobs, given.policy)), strict=True
        )
    for name, (real, modelled) in zip(("makespan", "mean turnaround"), pairs, strict=True):
        print(f"{name:16} live {real:7.2f} s, replayed {modelled:7.2f} s: {real / modelled - 1:+.1%}")


if __name__ == "__main__":
    main()
