"""Compares the policies' schedules, on public logs and on ESP-2. The figures do not depend on the machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from systems import SUPPLE

LOGS = {
    "KTH-SP2": ("KTH-SP2*.swf*", 100),
    "SDSC-BLUE": ("SDSC-BLUE*.swf*", 1152),
    "RICC": ("RICC*.swf*", 8192),
    "Theta": ("Theta*.swf*", 4360),
    "NASA-iPSC": ("NASA*.swf*", 128),
    "Cirrus": ("cirrus-2024q1*", 13248),
}
RIGID = "easy,easy-plus-plus,mc-backfill,adaptive"
ELASTIC = "min,pref,avg,dbes,equipartition,adaptive"
ESP_SECONDS = 10773  # the benchmark's own figure for its work
FAIRNESS = {
    "off": "job_delay_seconds = inf",
    "600 s a job": "job_delay_seconds = 600",
    "600 s a user": "job_delay_seconds = inf, user_delay_seconds = 600",
    "no delay": "job_delay_seconds = 0",
}


def simulate(*arguments: object) -> list[dict]:
    command = [SUPPLE, "simulate", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout)[
        "runs"
    ]


def compare(name: str, log: Path, processors: int, checker: Path | None, directory: Path) -> None:
    print(f"\n{name:10} {'':14} slowdown turnaround s  longest h  resizes  rigid wait s")
    for share in (0, 0.5, 1):
        options = ["--policy", ELASTIC if share else RIGID, "--malleable", share, "--schedule", directory / "s.csv"]
        for run in simulate(log, "--processors", processors, *options):
            rigid = ""
            if checker and ".swf" in log.name:
                command = [
                    checker,
                    log,
                    directory / f"s.{run['policy']}.csv",
                    "--processors",
                    processors,
                    "--malleable",
                    share,
                ]
                checked = json.loads(subprocess.check_output([sys.executable, *map(str, command)]))
                rigid = f"{checked['rigid_mean_wait_s'] or 0:.0f}"
            print(
                f"{share:10.0%} {run['policy']:14} {run['mean_bounded_slowdown']:8.2f} "
                f"{run['mean_turnaround_s']:12.0f} {run['max_wait_s'] / 3600:10.1f} {run['resizes_per_job']:8.1f} "
                f"{rigid:>13}",
                flush=True,
            )


def show_esp(label: str, runs: list[dict]) -> None:
    def mean(key: str) -> float:
        return sum(run[key] for run in runs) / len(runs)

    print(
        f"{label:42} {mean('makespan_s'):10.0f} {ESP_SECONDS / mean('makespan_s'):10.3f} {mean('mean_wait_s'):11.0f} "
        f"{mean('max_wait_s'):10.0f} {mean('resizes_per_job') * runs[0]['jobs']:7.0f} {mean('delay_granted_s'):9.0f}"
    )


def esp(directory: Path) -> None:
    seeds = ("--seed", ",".join(map(str, range(1, 11))))
    print(f"\n{'ESP-2, means of 10 seeds':42} makespan s efficiency mean wait s  longest s resizes  delays s")
    for workload in ("esp-throughput", "esp"):
        for policy in ("easy", "adaptive"):
            show_esp(f"{workload}, {policy}", simulate(workload, "--policy", policy, *seeds))
    evolving = ("esp-evolving", "--processors", 120, *seeds)
    show_esp("esp-evolving, easy, no grants", simulate(*evolving, "--policy", "easy"))
    for policy in ("equipartition", "adaptive"):
        for name, bounds in FAIRNESS.items():
            (directory / "terms.toml").write_text(f"fairness = {{ {bounds} }}")
            runs = simulate(*evolving, "--policy", policy, "--config", directory / "terms.toml")
            show_esp(f"esp-evolving, {policy}, {name}", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(LOGS)} (default: all)")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="under which they lie")
    parser.add_argument("--checker", type=Path, metavar="SCRIPT", help="that must accept each schedule of an SWF log")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        esp(Path(directory))
        for name in (given.names or LOGS) if given.logs else ():
            for log in given.logs.rglob(LOGS[name][0]):
                compare(name, log, LOGS[name][1], given.checker, Path(directory))


if __name__ == "__main__":
    main()
