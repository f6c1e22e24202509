"""Finds and signals the processes of a job.

Keepers and agents are child subreapers: however a process detaches itself, it stays their descendant.
That needs no privilege.
"""

import ctypes
import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None, use_errno=True)
_MOST_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1]

Children = dict[int, list[int]]


def become_subreaper() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def hide_memory() -> None:
    """From the user whose identity this process has taken, whatever fs.suid_dumpable says."""
    _prctl(PR_SET_DUMPABLE, 0)


def close_all_but(*kept: int) -> None:
    """Standard input, output and error stay too."""
    for below, above in pairwise([2, *sorted(set(kept)), 2**31 - 1]):
        os.closerange(below + 1, min(above, _MOST_DESCRIPTORS))


def bind_all(pids: Iterable[int], cpus: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    os.sched_setaffinity(int(thread), cpus)


def all_children() -> Children:
    """The living children of every process. Not every kernel has /proc/PID/task/TID/children."""
    children: Children = {}
    for name in os.listdir("/proc"):
        if name.isdecimal() and (stat := _read(f"/proc/{name}/stat")):
            fields = stat.rpartition(b") ")[2].split(maxsplit=18)
            # A process whose first thread has exited shows as a zombie while its other threads run on.
            if fields[0] != b"Z" or int(fields[17]) > 1:
                children.setdefault(int(fields[1]), []).append(int(name))
    return children


def families(roots: Iterable[int], children: Children) -> list[int]:
    """The roots and their descendants, parents first."""
    found = list(roots)
    for pid in found:
        found += children.get(pid, ())
    return found


def descendants() -> list[int]:
    return families([os.getpid()], all_children())[1:]


def marked(entry: bytes, children: Children) -> list[int]:
    """The processes that were started with this NAME=value in their environment."""
    pids = (pid for siblings in children.values() for pid in siblings)
    return [pid for pid in pids if entry in _read(f"/proc/{pid}/environ").split(b"\0")]


def signal_all(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(pid, number)


def signal_groups(pids: Iterable[int], *signals: int) -> None:
    """Unlike a list of processes, a group includes one that was forked a moment ago."""
    groups = set()
    for pid in pids:
        with suppress(ProcessLookupError):
            groups.add(-os.getpgid(pid))
    signal_all(groups - {-os.getpgrp()}, *signals)


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of children that have ended, as a shell gives them, and whether any child is left."""
    codes: dict[int, int] = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            codes[ended[0]] = 128 - code if code < 0 else code
    except ChildProcessError:
        return codes, False
    return codes, True


def _prctl(option: int, value: int) -> None:
    if _LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has ended, or is another user's
        return b""
