"""The files to which a job's tasks write, and which task empties each."""

import os

from supple.controller.records import Entry
from supple.core.errors import UsageError
from supple.formats import filenames
from supple.protocol.bounds import MAX_PATH_BYTES

NOT_A_TASK = 2**32 - 2  # Slurm's value for %a outside an array
JOB, NODE, TASK = range(3)  # who shares a file


def patterns(entry: Entry) -> tuple[bytes, bytes]:
    """Of the output and the error. One that is empty is forwarded."""
    program = entry.work.program
    default = b"supple-%j.out" if entry.job.index is None else b"supple-%A_%a.out"
    output = b"" if program.forward else program.output or default
    return output, program.error or output


def scope(pattern: bytes) -> int:
    used = filenames.fields(pattern)
    return TASK if b"t" in used else NODE if used & {b"N", b"n"} else JOB


def shared_scopes(entry: Entry) -> set[int]:
    """Of the files that one task must empty before the others begin."""
    if entry.work.program.append:
        return set()
    return {scope(pattern) for pattern in patterns(entry) if pattern not in (b"", b"/dev/null")} - {TASK}


def path(entry: Entry, pattern: bytes, node: str, position: int, task: int) -> bytes:
    job, program = entry.job, entry.work.program
    if b"%" in pattern or b"\\" in pattern:
        fields: dict[bytes, int | bytes] = {
            b"j": job.number,
            b"J": job.number,
            b"A": job.array_number or job.number,
            b"a": NOT_A_TASK if job.index is None else job.index,
            b"x": program.name,
            b"u": os.fsencode(job.user),
            b"N": node.encode(),
            b"n": position,
            b"t": task,
            b"s": b"batch",
        }
        pattern = filenames.expand(pattern, fields)
        if len(pattern) > MAX_PATH_BYTES:
            raise UsageError(
                f"the name of its output file takes {len(pattern)} bytes, and the limit is {MAX_PATH_BYTES}"
            )
    return pattern if pattern.startswith(b"/") or not pattern else os.path.join(program.workdir, pattern)
