"""An elastic job fills this machine, gives way to a rigid job, and takes the CPUs back.

Both count the same primes, by different methods. The cluster is a temporary one of its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import supple

HERE = Path(__file__).resolve().parent
CPUS = max(len(os.sched_getaffinity(0)), 2)
LIMIT = 5_000_000_000 * min(CPUS, 64)
COLUMNS = 60


def held(job, moment: float) -> int:
    sizes = [change.size for change in job.sizes if change.time <= moment < job.ended]
    return sizes[-1] if sizes else 0


def print_timeline(elastic, rigid) -> None:
    start, span = elastic.started, max(elastic.ended, rigid.ended) - elastic.started
    moments = [start + span * (column + 0.5) / COLUMNS for column in range(COLUMNS)]
    print("\nWho held what: # the elastic job, R the rigid job, . idle\n")
    for cpu in range(CPUS - 1, -1, -max(CPUS // 8, 1)):
        row = ("#" if cpu < held(elastic, now) else "R" if cpu >= CPUS - held(rigid, now) else "." for now in moments)
        print(f"  CPU {cpu + 1:<4}{''.join(row)}")
    print(f"{'':10}0 s{f'{span:.1f} s':>{COLUMNS - 3}}\n")
    events = [(rigid.submitted, rigid, "is submitted")]
    for job in (elastic, rigid):
        events += [(change.time, job, f"holds {change.size} of {CPUS} CPUs: {change.cause}") for change in job.sizes]
        events.append((job.ended, job, job.state))
    for moment, job, what in sorted(events, key=lambda event: event[0]):
        print(f"  {moment - start:7.3f} s  job {job.id} ({job.name}) {what}")


def compute(cluster, directory: Path) -> None:
    def submit(name: str, program: str, **options):
        return cluster.submit([sys.executable, HERE / program, LIMIT], name=name, output=directory / name, **options)

    print(f"Counting the primes below {LIMIT:,} with -n 1-{CPUS} --elastic=workers ...", flush=True)
    sieve = submit("elastic", "primes.py", ntasks=f"1-{CPUS}", elastic="workers")
    while (sieve.info().progress or 0) < 0.25 and sieve.state in ("pending", "running"):
        time.sleep(0.05)
    print(f"Submitting a rigid job with -c {CPUS // 2}, which counts them another way ...", flush=True)
    rigid, elastic = submit("rigid", "prime_count.py", cpus_per_task=CPUS // 2).wait(), sieve.wait()
    outputs = [(directory / job.name).read_text() for job in (elastic, rigid)]
    if {elastic.state, rigid.state} != {"completed"} or outputs[0] != outputs[1]:
        sys.exit(f"Something went wrong. The jobs were {elastic.state} and {rigid.state}, and printed {outputs}")
    print_timeline(elastic, rigid)
    print(f"\nThe rigid job waited {(rigid.started - rigid.submitted) * 1000:.0f} ms.")
    print(f"Both jobs agree on the number of {outputs[0].strip()}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="supple-demo-") as directory:
        os.environ["SUPPLE_HOME"] = f"{directory}/cluster"
        command = [sys.executable, "-m", "supple"]
        subprocess.run([*command, "up", "--cpus", str(CPUS)], check=True)
        try:
            with supple.connect() as cluster:
                compute(cluster, Path(directory))
        finally:
            subprocess.run([*command, "down", "--cancel"], capture_output=True, check=True)


if __name__ == "__main__":
    main()
