"""The three systems behind one small interface, each on 4 nodes of 16 slots on this machine."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import supple

NODES, SLOTS = 4, 16
SANDBOX = Path(__file__).resolve().parent.parent / "tools" / "slurm-sandbox"
SUPPLE = str(Path(sys.executable).with_name("supple"))
TUNED_SLURM = """MaxArraySize=100000
MaxJobCount=100000
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth=200"""


class Supple:
    name = "Supple"

    def __init__(self, directory: Path) -> None:
        self.environment = os.environ | {"SUPPLE_HOME": str(directory)}
        self.command("up", "--nodes", str(NODES), "--cpus", str(SLOTS))
        self.cluster = supple.connect(directory)

    def command(self, *arguments: str) -> None:
        subprocess.run([SUPPLE, *arguments], env=self.environment, check=True, capture_output=True)

    def array(self, jobs: int) -> float:
        start = time.perf_counter()
        info = self.cluster.submit(["/bin/true"], array=f"1-{jobs}", output=os.devnull).wait()
        seconds = time.perf_counter() - start
        assert info.tasks == {"completed": jobs}, info
        return seconds

    def separate(self, jobs: int) -> float:
        start = time.perf_counter()
        submitted = [self.cluster.submit(["/bin/true"], output=os.devnull) for _ in range(jobs)]
        submitted[-1].wait()
        while self.cluster.status().running:
            time.sleep(0.002)
        seconds = time.perf_counter() - start
        assert all(job.state == "completed" for job in submitted)
        return seconds

    def stamp(self, path: str) -> float:
        """Run `date` into a file, and return the time just before it was submitted."""
        start = time.time()
        self.cluster.submit(["/bin/date", "+%s.%N"], output=path)
        return start

    def close(self) -> None:
        self.cluster.close()
        self.command("down", "--cancel")


class HyperQueue:
    """It lives in an environment of its own, so a helper process runs and times it."""

    name = "HyperQueue"

    def __init__(self, directory: Path, python: str, nodes: int = NODES, slots: int = SLOTS) -> None:
        directory.mkdir()
        script = Path(__file__).with_name("hyperqueue_peer.py")
        arguments = [python, script, directory, str(nodes), str(slots)]
        self._peer = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._ask("ready", None)

    def _ask(self, *request: object) -> float:
        print(json.dumps(request), file=self._peer.stdin, flush=True)
        return float(next(line for line in self._peer.stdout if line.startswith("answer ")).split()[1])

    def array(self, jobs: int) -> float:
        return self._ask("array", jobs)

    def separate(self, jobs: int) -> float:
        return self._ask("separate", jobs)

    def spread(self, nodes: int) -> float:
        return self._ask("spread", nodes)

    def stamp(self, path: str) -> float:
        return self._ask("stamp", path)

    def close(self) -> None:
        self._peer.communicate()


class Slurm:
    """Tuned for short jobs. Its commands run inside the sandbox, so that entering it is not timed."""

    name = "Slurm"

    def __init__(self, directory: Path) -> None:
        self._environment = os.environ | {
            "SLURM_SANDBOX_DIR": str(directory),
            "SLURM_SANDBOX_CPUS": str(SLOTS),
            "SLURM_SANDBOX_ACCT": "0",
            "SLURM_SANDBOX_CONF": TUNED_SLURM,
        }
        self._sandbox("up", str(NODES))
        self.version = self._sandbox("exec", "sinfo", "--version").split()[-1]

    def _sandbox(self, *arguments: str) -> str:
        return subprocess.run([SANDBOX, *arguments], env=self._environment, check=True, stdout=-1, text=True).stdout

    def timed(self, script: str) -> float:
        start, end = self._sandbox("exec", "bash", "-ec", f"echo $EPOCHREALTIME; {script}; echo $EPOCHREALTIME").split()
        return float(end) - float(start)

    def _until_empty(self, script: str) -> float:
        return self.timed(f"{script}; while [[ $(squeue -h -o %i) ]]; do sleep 0.1; done")

    def array(self, jobs: int) -> float:
        return self._until_empty(f"sbatch -Q -a 1-{jobs} -o /dev/null --wrap /bin/true")

    def separate(self, jobs: int) -> float:
        return self._until_empty(f"for i in $(seq {jobs}); do sbatch -Q -o /dev/null --wrap /bin/true; done")

    def stamp(self, path: str) -> float:
        script = f"echo $EPOCHREALTIME; sbatch -Q -o {shlex.quote(path)} --wrap '/bin/date +%s.%N'"
        return float(self._sandbox("exec", "bash", "-ec", script))

    def close(self) -> None:
        self._sandbox("down")
