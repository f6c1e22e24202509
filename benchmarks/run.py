"""Times Supple beside HyperQueue and Slurm. Run it with `make bench` while the machine is otherwise idle."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import psutil
from systems import NODES, SUPPLE, HyperQueue, Slurm, Supple

ROUNDS = 5
JOBS = 3000
SLURM_JOBS = 300  # it runs at a steady rate, and a much lower one
BACKLOG = 100_000
LISTED = 10_000


def show(label: str, unit: str, samples: dict[str, list[float]]) -> None:
    """Medians with their ranges, and the first as a multiple of each of the others."""
    first = median(next(iter(samples.values())))
    print(f"\n{label} ({unit})")
    for position, (name, values) in enumerate(samples.items()):
        ratio = f"first / this = {first / median(values):.3g}" if position else ""
        print(f"  {name:<26}{median(values):9.1f}   {f'[{min(values):.1f}, {max(values):.1f}]':<22}{ratio}", flush=True)


def alternate(rounds: int, trials: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Turn about, so that a slow minute of the machine falls on all alike. The first round is a warm-up."""
    results = [[trial() for trial in trials.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(trials, map(list, zip(*results, strict=True)), strict=True))


def throughput(systems: list, directory: Path) -> None:
    for kind, label in (("array", "An array of /bin/true"), ("separate", "Separate submissions of /bin/true")):

        def rate(system: object, kind: str = kind) -> float:
            jobs = SLURM_JOBS if isinstance(system, Slurm) else JOBS
            return jobs / getattr(system, kind)(jobs)

        show(label, "jobs/s", alternate(ROUNDS, {each.name: lambda each=each: rate(each) for each in systems}))


def latency(systems: list, directory: Path) -> None:
    def milliseconds(system: Supple) -> float:
        path = Path(tempfile.mkdtemp(dir=directory)) / "stamp"
        time.sleep(0.05)
        submitted = system.stamp(str(path))
        while not (path.exists() and path.read_text().endswith("\n")):
            time.sleep(0.02)
        return (float(path.read_text()) - submitted) * 1000

    trials = {each.name: lambda each=each: milliseconds(each) for each in systems}
    show("Submit to start, idle cluster", "ms", alternate(30, trials))


def process_time(ours: Supple, *command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=ours.environment, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1000


def commands(systems: list, directory: Path) -> None:
    ours = systems[0]
    script = directory / "job.sh"
    script.write_text("#!/bin/sh\n#SBATCH -o /dev/null -t 5\ntrue\n")
    job = ours.cluster.submit(["/bin/true"], output=os.devnull)
    trials = {
        "python -c pass": lambda: process_time(ours, sys.executable, "-c", "pass"),
        "supple submit -- CMD": lambda: process_time(ours, SUPPLE, "submit", "-o", os.devnull, "--", "/bin/true"),
        "supple submit SCRIPT": lambda: process_time(ours, SUPPLE, "submit", str(script)),
        "supple show": lambda: process_time(ours, SUPPLE, "show", job.id),
        "supple show --json": lambda: process_time(ours, SUPPLE, "show", "--json", job.id),
        "supple run": lambda: process_time(ours, SUPPLE, "run", "--", "/bin/true"),
    }
    show("Commands as processes", "ms", alternate(40, trials))


def resize(systems: list, directory: Path) -> None:
    ours = systems[0]
    cpus = ours.cluster.status().cpus

    def milliseconds(mode: str) -> float:
        elastic = ours.cluster.submit(["sleep", "600"], ntasks=f"1-{cpus}", elastic=mode, output=os.devnull)
        path = Path(tempfile.mkdtemp(dir=directory)) / "stamp"
        time.sleep(0.5)
        submitted = time.time()
        ours.cluster.submit(["/bin/date", "+%s.%N"], ntasks=3, output=path).wait()
        elastic.cancel()
        elastic.wait()
        return (float(path.read_text()) - submitted) * 1000

    trials = {mode: lambda mode=mode: milliseconds(mode) for mode in ("workers", "restart")}
    show("Submit to start of 3 CPUs that an elastic job must give up", "ms", alternate(10, trials))


def listing(systems: list, directory: Path) -> None:
    ours = systems[0]
    held = [ours.cluster.submit(["/bin/true"], hold=True) for _ in range(LISTED)]
    trials = {
        "supple queue --json": lambda: process_time(ours, SUPPLE, "queue", "--json"),
        "supple queue": lambda: process_time(ours, SUPPLE, "queue"),
    }
    slurm = next((each for each in systems if isinstance(each, Slurm)), None)
    if slurm:
        submit = shlex.join(["sbatch", "-Q", "-H", "--wrap", "/bin/true"])
        slurm.timed(f"seq {LISTED} | xargs -P 2 -I@ {submit}")
        trials["squeue --json"] = lambda: slurm.timed("squeue --json >/dev/null") * 1000
        trials["squeue"] = lambda: slurm.timed("squeue >/dev/null") * 1000
    show(f"Listing {LISTED} pending jobs", "ms", alternate(ROUNDS, trials))
    for job in held:
        job.cancel()


def backlog(systems: list, directory: Path) -> None:
    """The jobs are queued on drained nodes, with 100 different time limits, and then let go."""
    with closing(Supple(directory / "shallow")) as shallow, closing(Supple(directory / "deep")) as deep:

        def rate(system: Supple, left: int) -> float:
            cluster, nodes = system.cluster, f"n[1-{NODES}]"
            cluster.drain(nodes)
            for count in range(left + JOBS - cluster.status().pending):
                cluster.submit(["/bin/true"], time=10 + count % 100, output=os.devnull)
            start = time.perf_counter()
            cluster.resume(nodes)
            while cluster.status().pending > left:
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            cluster.drain(nodes)
            return JOBS / seconds

        trials = {f"{BACKLOG} more behind": lambda: rate(deep, BACKLOG), "none behind": lambda: rate(shallow, 0)}
        show(f"Running {JOBS} queued jobs", "jobs/s", alternate(ROUNDS, trials))
        memory = [psutil.Process(deep.cluster.status().controller_pid).memory_info().rss / 1e6]
        show(f"The controller with {BACKLOG} pending jobs", "MB resident", {"Supple": memory})
        show("From kill -9 until `supple up` returns", "ms", alternate(3, {"Supple": lambda: restart(deep)}))
        start = time.perf_counter()
        deep.cluster.submit(["/bin/true"], array="1-1000000")
        show("Submitting an array of a million", "ms", {"Supple": [(time.perf_counter() - start) * 1000]})


def restart(ours: Supple) -> float:
    os.kill(ours.cluster.status().controller_pid, signal.SIGKILL)
    start = time.perf_counter()
    ours.command("up")
    seconds = time.perf_counter() - start
    assert ours.cluster.status().nodes == NODES
    return seconds * 1000


def main() -> None:
    parts = {part.__name__: part for part in (throughput, latency, commands, resize, listing, backlog)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--hyperqueue", metavar="PYTHON", help="a Python that has the hyperqueue package")
    parser.add_argument("--no-slurm", action="store_true")
    given = parser.parse_args()
    # /var/tmp, since /tmp may be in memory, where waiting for the disk costs nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as name, ExitStack() as stack:
        directory = Path(name)
        systems = [stack.enter_context(closing(Supple(directory / "supple")))]
        if given.hyperqueue:
            systems.append(stack.enter_context(closing(HyperQueue(directory / "hq", given.hyperqueue))))
        if not given.no_slurm and os.geteuid() == 0:
            systems.append(stack.enter_context(closing(Slurm(directory / "slurm"))))
            print(f"Slurm {systems[-1].version}")
        else:
            print("Slurm is left out; its sandbox needs root.")
        print(f"{len(os.sched_getaffinity(0))} cores, Python {sys.version.split()[0]}; medians and ranges")
        for part in given.parts or parts:
            parts[part](systems, directory)


if __name__ == "__main__":
    main()
