"""Supple's own history, as `supple queue --all --json` prints it."""

from functools import partial
from itertools import pairwise

import msgspec
from msgspec import Struct

from supple.core.errors import UsageError
from supple.formats import values
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import MALLEABLE, MOLDABLE, Scaling, amdahl
from supple.formats.logs.workload import NEVER_STARTED, UNREADABLE, Workload

NOT_ENDED = "still running"
LINEAR = "Jobs that asked for a range of sizes are taken to scale perfectly, and to accept any count of CPUs in it."


class Change(Struct):
    time: float
    size: int


class Record(Struct):
    id: str
    submitted: float
    ended: float | None
    sizes: list[Change]
    requested: str
    user: str = ""
    elastic: str | None = None
    time_limit_s: float | None = None
    unit_cpus: int = 1


def read_history(rows: list[object]) -> Workload:
    workload = Workload("Supple's history", rows=len(rows), epoch=0.0, pause=0.0)  # its run times include the resizes
    for row in rows:
        try:
            record = msgspec.convert(row, Record, strict=False)
            if not record.sizes or record.ended is None:
                workload.skip(NOT_ENDED if record.sizes else NEVER_STARTED)
            else:
                workload.add(_job(len(workload.jobs) + 1, record, record.ended))
        except (msgspec.ValidationError, ValueError, ZeroDivisionError) as error:
            if row is rows[0]:
                raise UsageError(f"its JSON is a list, but not from `supple queue --all --json`: {error}") from None
            workload.skip(UNREADABLE)
    if any(job.scaling for job in workload.jobs):
        workload.assumptions.append(LINEAR)
    return workload


def _job(number: int, record: Record, ended: float) -> LoggedJob:
    """At the largest size that it had, for as long as its work would have taken there."""
    changes, cpus = [*record.sizes, Change(ended, 0)], record.unit_cpus
    size, allowed = max(change.size for change in changes), values.sizes(record.requested)
    work = sum((later.time - change.time) * change.size for change, later in pairwise(changes))
    job = LoggedJob(number, record.submitted, work / size, size * cpus, user=record.user, name=record.id)
    job.wait = changes[0].time - record.submitted
    if record.time_limit_s:
        job.limit = record.time_limit_s * max(allowed[-1] / size, 1.0)
    if len(allowed) > 1:
        kind = MALLEABLE if record.elastic else MOLDABLE
        job.scaling = Scaling(
            kind, allowed[0] * cpus, allowed[-1] * cpus, allowed[-1] * cpus, partial(amdahl, job.size, 1.0)
        )
    return job
