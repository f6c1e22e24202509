"""A program's handle on the job that it runs in."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from supple import UsageError
from supple.client.cluster import connect
from supple.client.inside import OwnJob
from supple.client.submission import Word


@dataclass(frozen=True)
class Notice:
    """The job's new size. Ranks from `size` up are leaving, or ranks below it have come."""

    size: int
    hosts: list[str]
    cause: str
    deadline: float | None  # Unix seconds; the departing workers are killed then. None when none depart
    acknowledge: Callable[[], None] = field(repr=False)


class CurrentJob:
    """Outside a job: a stand-in whose size is this machine's CPUs and never changes."""

    id: str | None = None
    rank = 0
    restarts = 0

    def __init__(self) -> None:
        self._workers: dict[int, subprocess.Popen[bytes]] = {}

    @property
    def size(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @property
    def hosts(self) -> list[str]:
        return ["localhost"]

    @cached_property
    def checkpoint_dir(self) -> Path:
        """A directory that outlasts the job's restarts."""
        self._temporary = tempfile.TemporaryDirectory(prefix="supple-checkpoints-")
        return Path(self._temporary.name)

    def resize(self, size: int | None) -> int:
        """Ask for a size, or hand units back. Returns the size granted. None leaves it to the scheduler."""
        return self.size

    @contextmanager
    def phase(self, size: int) -> Iterator[int]:
        """Ask for a size for the length of a block, and yield the size granted."""
        yield self.size

    def next_notice(self, timeout: float | None = None) -> Notice | None:
        """The latest change of size not yet returned, waiting for one up to `timeout` seconds."""
        threading.Event().wait(timeout)
        return None

    def start_worker(self, rank: int, command: Sequence[Word]) -> bool:
        """Run a command on the unit of this rank, unless one runs there. False if the job no longer holds it."""
        if not 0 <= rank < self.size:
            return False
        if rank not in self._workers or self._workers[rank].poll() is not None:
            variables = {"SUPPLE_RANK": str(rank), "SUPPLE_SIZE": str(self.size)}
            self._workers[rank] = subprocess.Popen(command, env=os.environ | variables)
        return True

    def wait_worker(self, rank: int) -> int:
        """Return that worker's exit status, once it and all that it started have ended."""
        if rank not in self._workers:
            raise UsageError(f"no worker of rank {rank} has been started")
        code = self._workers[rank].wait()
        return 128 - code if code < 0 else code

    def report(self, progress: float) -> None:
        """Say which share of the work is done, from 0 to 1."""
        if not 0 <= progress <= 1:
            raise UsageError(f"progress lies between 0 and 1, not {progress}")


class RunningJob(CurrentJob):
    def __init__(self, id: str) -> None:
        self.id = id
        self.rank = int(os.environ["SUPPLE_RANK"])
        self.restarts = int(os.environ["SUPPLE_RESTARTS"])
        self.checkpoint_dir = Path(os.environ["SUPPLE_CHECKPOINT_DIR"])
        self._job = OwnJob(connect(), id)
        self._seen = 0

    @property
    def size(self) -> int:
        return self._job.size_info().size

    @property
    def hosts(self) -> list[str]:
        return self._job.size_info().hosts

    def resize(self, size: int | None) -> int:
        return self._job.resize(size)

    @contextmanager
    def phase(self, size: int) -> Iterator[int]:
        before = self._job.size_info()
        granted = self.resize(size)
        try:
            yield granted
        finally:
            self.resize(before.asked or (None if before.malleable else before.size))

    def next_notice(self, timeout: float | None = None) -> Notice | None:
        info = self._job.watch(self._seen, timeout)
        if info is None:
            return None
        self._seen = info.serial
        return Notice(info.size, info.hosts, info.cause, info.deadline, lambda: self._job.acknowledge(info.serial))

    def start_worker(self, rank: int, command: Sequence[Word]) -> bool:
        return self._job.start_worker(rank, command)

    def wait_worker(self, rank: int) -> int:
        return self._job.wait_worker(rank)

    def report(self, progress: float) -> None:
        super().report(progress)
        self._job.report(float(progress))


@cache
def current_job() -> CurrentJob:
    """The job that this program runs in, or outside one, a stand-in of fixed size."""
    id = os.environ.get("SUPPLE_JOB_ID")
    return RunningJob(id) if id else CurrentJob()
