"""Runs the site's prolog, epilog and health check, in a keeper."""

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
