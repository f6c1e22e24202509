"""Runs the site's prolog, epilog and health check, in a keeper."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from supple.agent import processes
from supple.agent.spawn import IGNORED, Environment
from supple.formats.text import last_line

Pause = Callable[[float], object]  # waits that long at most, and keeps the keeper answering

GATE_SECONDS = 0.02
PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run_hook(name: str, line: str, environment: Environment, seconds: float, pause: Pause) -> str:
    """Returns what went wrong, or an empty string. Nothing of the submitter's environment reaches it."""
    os.chdir("/")
    os.umask(0o022)
    with open(os.memfd_create(name), "rb") as output:
        actions = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        command, environment = ["/bin/sh", "-c", line], {b"PATH": PATH} | environment
        try:
            pid = os.posix_spawn(command[0], command, environment, file_actions=actions, setsid=True, setsigdef=IGNORED)
        except (OSError, ValueError) as error:
            return f"the {name} could not be run: {error}"
        status = _wait(pid, time.monotonic() + seconds, pause)
        output.seek(max(output.tell() - 4096, 0))
        said = output.read()
    if status == 0:
        return ""
    outcome = f"took over {seconds:g} s" if status is None else f"exited with status {status}"
    problem = f"the {name} {outcome}" + (f": {last_line(said)}" if said.strip() else "")
    with suppress(OSError):
        print(problem, file=sys.stderr, flush=True)
    return problem


def _wait(pid: int, deadline: float, pause: Pause) -> int | None:
    """Its exit status, if it ends in time. What it leaves running is killed."""
    status = None
    while True:
        codes, any_left = processes.reap()
        late = time.monotonic() >= deadline
        if pid in codes and not (late and codes[pid] == 128 + signal.SIGKILL):
            status = codes[pid]
        if not any_left:
            return status
        if late or status is not None:
            processes.signal_all(processes.descendants(), signal.SIGKILL)
        pause(0.1 if late or status is not None else deadline - time.monotonic())


class Tenancy:
    """Tells the first of a job's launches on a node, and the last, by locks that go with a keeper if it dies.

    Each job has two bytes of one file: a gate that one keeper passes at a time, and one that all its keepers share.
    """

    def __init__(self, directory: str, job: int, pause: Pause) -> None:
        self._file = os.open(f"{directory}/hooks", os.O_RDWR | os.O_CREAT, 0o600)
        self._gate, self._shared, self._pause = 2 * job, 2 * job + 1, pause

    def is_alone(self) -> bool:
        """Shuts the gate, until `stay` or `close`."""
        while not self._take(self._gate):
            self._pause(GATE_SECONDS)
        return self._take(self._shared)

    def stay(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, self._shared)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._gate)

    def close(self) -> None:
        os.close(self._file)

    def _take(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
