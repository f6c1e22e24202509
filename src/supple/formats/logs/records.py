"""Which rows of a table are jobs, and what each asked for and got."""

import re
from functools import lru_cache
from math import ceil
from sys import intern

from supple.core.errors import UsageError
from supple.formats.logs.job import NO_RUN_TIME, NO_SUBMIT_TIME, LoggedJob
from supple.formats.logs.mending import Values
from supple.formats.logs.traits import Needs
from supple.formats.logs.workload import NEVER_STARTED, Workload

STEP = "a step of a job"
REPEATED = "repeats another row"
STILL_RUNNING = "it was still running: its time so far is used"
LATER_RUN = "a further run of a requeued or resized job: it counts as a job"
ELIGIBLE_LATER = "it was held or waited for another job: it arrives when it became eligible"

FIRST_DATE = 1e8  # a smaller time counts from the start of the log, or beside a date, stands for none
ENOUGH_JOBS = 5  # to tell a wrong unit from a few odd rows

_STEP_ID = re.compile(r"(\d[\d_+]*)\.(batch|extern|interactive|\d+)")
_needs = lru_cache(maxsize=4096)(Needs)


class Records:
    def __init__(self, workload: Workload, from_sacct: bool) -> None:
        self._workload = workload
        self._from_sacct = from_sacct
        self._runs: dict[str, list[LoggedJob]] = {}  # by id
        self._last_id = ""
        self._last_was_owned = False
        self._agreement = 0  # rows whose run time fits their start and end, less those whose does not

    def add(self, values: Values) -> None:
        workload, submit = self._workload, values["submit"]
        for field in ("eligible", "start", "end") if submit and submit > FIRST_DATE else ():
            if values.get(field) is not None and values[field] < FIRST_DATE:
                values[field] = None
        id, tres = self._job_id(values), values.get("tres") or {}
        cpus, nodes = values.get("cpus") or tres.get("cpu", 0), values.get("nodes") or tres.get("node", 0)
        if id is None:
            workload.skip(STEP)
        elif submit is None:
            workload.skip(NO_SUBMIT_TIME)
        elif "[" in id:  # the tasks of an array that have no record of their own
            workload.skip(NEVER_STARTED)
        elif run := self._run_time(values, cpus):
            job = LoggedJob(len(workload.jobs) + 1, submit, run, nodes if workload.in_nodes else cpus, name=id)
            job.needs = _job_needs(values, tres, job.size, nodes)
            _fill_in(job, values)
            self._take(job)
        else:
            waited = values.get("state", "").upper().startswith(("PEND", "CANC")) or values.get("start", 0) is None
            workload.skip(NEVER_STARTED if waited else NO_RUN_TIME)

    def check_units(self) -> None:
        limited = [job for job in self._workload.jobs if job.limit]
        if self._agreement <= -ENOUGH_JOBS:
            problem, field = "most run times are far from the time between start and end", "run"
        elif len(limited) >= 2 * ENOUGH_JOBS and sum(job.run > 2 * job.limit for job in limited) > len(limited) / 2:
            problem, field = "most jobs ran for over twice their time limit", "limit"
        else:
            return
        raise UsageError(
            f"{problem}, so a column is not in seconds; give its unit, as in --columns {field}=NAME:minutes"
        )

    def _job_id(self, values: Values) -> str | None:
        """None for a step. A spreadsheet turns step 12.0 into 12, and pandas turns job 12 into 12.0."""
        id: str = values.get("id", "")
        own = [values[field] for field in ("user", "limit", "partition") if field in values]
        ownerless = bool(own) and not any(own) and self._last_was_owned  # as steps are
        if "." in id and (match := _STEP_ID.fullmatch(id)):
            follows_its_job = match[1] == self._last_id and not any(own)
            if match[2].isalpha() or ownerless or follows_its_job or (self._from_sacct and match[2] != "0"):
                return None
            id = id.removesuffix(".0")
        elif self._from_sacct and ("." in id or (ownerless and (not id or id in self._runs))):
            return None
        self._last_id, self._last_was_owned = id, any(own)
        return id

    def _run_time(self, values: Values, cpus: int) -> float | None:
        run: float | None = values.get("run")
        start, end = values.get("start"), values.get("end")
        span: float | None = None if start is None or end is None else end - start
        if run and span and max(run, span) > 300:
            self._agreement += 1 if run / 10 < span < run * 10 else -1
        if run is None and span is None and values.get("cputime") and cpus:
            return float(values["cputime"] / cpus)
        return span if run is None else run

    def _take(self, job: LoggedJob) -> None:
        runs = self._runs.setdefault(job.name, []) if job.name else []
        whole_id = self._from_sacct and not job.name.endswith("+")  # sacct cuts one short to fit its column
        for earlier in runs[-100:] if whole_id else ():
            if (earlier.submit, earlier.wait) == (job.submit, job.wait):
                if job.run > earlier.run:  # it was still running at the first of two exports
                    earlier.run, earlier.repairs = job.run, job.repairs
                self._workload.skip(REPEATED)
                return
        runs.append(job)
        if len(runs) > 1 and whole_id:
            job.repairs += (LATER_RUN,)
        self._workload.add(job)


def _fill_in(job: LoggedJob, values: Values) -> None:
    job.user, job.limit = intern(values.get("user", "")), max(values.get("limit") or 0.0, 0.0)
    start, eligible = values.get("start"), values.get("eligible")
    if start is not None and eligible is not None and job.submit < eligible <= start:
        job.submit, job.repairs = eligible, (ELIGIBLE_LATER,)
    wait = values.get("wait") if start is None else start - job.submit
    job.wait = -1.0 if wait is None else wait
    if values.get("end", 0) is None:
        job.repairs += (STILL_RUNNING,)


def _job_needs(values: Values, tres: dict[str, int], cpus: int, nodes: int) -> Needs:
    amount, each = values.get("memory", (0.0, ""))
    memory = tres.get("mem") or ceil(amount * {"c": cpus, "n": nodes or 1, "": 1}[each])
    gpus = values.get("gpus") or tres.get("gres/gpu") or values.get("gres", {}).get("gres/gpu", 0) * (nodes or 1)
    return _needs(max(nodes, 0), memory, max(gpus, 0), values.get("partition", ""))
