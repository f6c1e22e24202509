"""Times `supple simulate` as a whole process, compiled and not. Run it while the machine is otherwise idle."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from systems import SUPPLE

PUBLIC_LOGS = {"KTH-SP2": 100, "SDSC-BLUE": 1152, "RICC": 8192}  # of the Parallel Workloads Archive
ENOUGH_SECONDS = 20
ROUNDS = 9


class Cost(NamedTuple):
    seconds: float  # of CPU time
    megabytes: float
    output: bytes


def cost(*command: object, compiled: bool = True) -> Cost:
    environment = os.environ | {"SUPPLE_COMPILED": str(int(compiled))}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output)


def alternate(trials: dict[str, tuple[list[object], bool]]) -> dict[str, Cost]:
    """Turn about. One that is slow drops out once it has had enough time."""
    costs: dict[str, list[Cost]] = {name: [] for name in trials}
    for _ in range(ROUNDS):
        for name, (command, compiled) in trials.items():
            if sum(each.seconds for each in costs[name]) < ENOUGH_SECONDS:
                costs[name].append(cost(*command, compiled=compiled))
    return {name: runs[0]._replace(seconds=median(each.seconds for each in runs)) for name, runs in costs.items()}


def simulate(log: Path, processors: int, *options: object) -> list[object]:
    return [SUPPLE, "simulate", log, "--processors", processors, "--json", *options]


def show(label: str, costs: dict[str, Cost]) -> None:
    print(f"\n{label}")
    first = next(iter(costs.values()))
    for name, each in costs.items():
        print(
            f"  {name:<34}{each.seconds:7.2f} s{each.seconds / first.seconds:7.2f}x{each.megabytes:6.0f} MB", flush=True
        )


def public_logs(directory: Path, baseline: Path | None) -> None:
    for name, processors in PUBLIC_LOGS.items():
        for log in directory.glob(f"{name}*.swf*"):
            easy = simulate(log, processors, "--policy", "easy")
            trials = {"baseline": ([sys.executable, baseline, log, processors], True)} if baseline else {}
            costs = alternate(trials | {"easy": (easy, True), "easy, not compiled": (easy, False)})
            show(f"{name}, {json.loads(costs['easy'].output)['workload']['used']} jobs", costs)
            if name == "SDSC-BLUE":
                others = ["fcfs", "conservative", "easy-plus-plus", "adaptive", "adaptive --malleable 0.5"]
                show(name, {each: cost(*simulate(log, processors, "--policy", *each.split())) for each in others})


def as_sacct(log: Path) -> Path:
    with open(log) as rows, open(log.with_suffix(".txt"), "w") as export:
        export.write("JobID|User|Submit|ElapsedRaw|TimelimitRaw|AllocCPUS|State\n")
        for fields in (row.split() for row in rows if not row.startswith(";")):
            minutes = int(fields[8]) // 60
            export.write(f"{fields[0]}|u{fields[11]}|{fields[1]}|{fields[3]}|{minutes}|{fields[7]}|COMPLETED\n")
    return log.with_suffix(".txt")


def growth(directory: Path) -> None:
    logs = {jobs: directory / f"{jobs}.swf" for jobs in (50_000, 500_000)}
    for jobs, log in logs.items():
        cost(SUPPLE, "workload", "mix", "--jobs", jobs, "--swf", log)
    easy, report = ("--policy", "easy"), directory / "report.html"
    trials = {f"{jobs} jobs": (simulate(log, 512, *easy), True) for jobs, log in logs.items()}
    trials["500000, from sacct"] = (simulate(as_sacct(logs[500_000]), 512, *easy), True)
    trials["500000, with a report"] = (simulate(logs[500_000], 512, *easy, "--report", report), True)
    show("The generated mix under easy", alternate(trials))
    print(f"  The report has {report.stat().st_size / 1000:.0f} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, metavar="DIR", help=f"where {', '.join(PUBLIC_LOGS)} lie")
    parser.add_argument("--baseline", type=Path, metavar="SCRIPT", help="to compare with; it takes LOG PROCESSORS")
    given = parser.parse_args()
    print(f"{cost(SUPPLE, '--version').output.decode().strip()}; CPU time, its ratio to the first row, and memory")
    if given.logs:
        public_logs(given.logs, given.baseline)
    with tempfile.TemporaryDirectory() as directory:
        growth(Path(directory))


if __name__ == "__main__":
    main()
