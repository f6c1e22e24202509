"""Jobs from a table: an export of sacct, or a site's own."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from math import ceil
from sys import intern
from typing import Any

from supple.core.errors import UsageError
from supple.formats.logs import cells
from supple.formats.logs.columns import Naming, plain
from supple.formats.logs.job import NO_RUN_TIME, NO_SUBMIT_TIME, LoggedJob
from supple.formats.logs.mending import Mender
from supple.formats.logs.table import Row, Table
from supple.formats.logs.traits import Needs
from supple.formats.logs.workload import NEVER_STARTED, STILL_RUNNING, UNREADABLE, ReadOptions, Workload

STEP = "a step of a job"
REPEATED = "repeats an earlier row"
LATER_RUN = "a further run of a requeued or resized job: it counts as a job"
ELIGIBLE_LATER = "it was held or waited for another job: it arrives when it became eligible"

# What sacct can print there, which tells these columns from free text.
WORDS = {"id": r"\d\S*", "user": r"[^\s:]*", "partition": r"[^\s:]*", "state": r"[A-Za-z][\w +]*"}
TIMES = ("submit", "eligible", "start", "end")
_needs = lru_cache(maxsize=4096)(Needs)


def read_table(first_lines: list[str], lines: Iterator[str], options: ReadOptions) -> Workload:
    naming = Naming(options.columns)
    table = Table(first_lines, naming)
    return Accounts(table, naming.assign(table.names), options.date_format).read(lines)


class Accounts:
    def __init__(self, table: Table, fields: dict[str, tuple[int, int]], date_format: str) -> None:
        self._table = table
        self._clock = cells.Clock(date_format, table.separator == ";")
        names = {field: plain(table.names[at]) for field, (at, _) in fields.items()}
        self._from_sacct = names["submit"] == "submit" and names.get("id") in ("jobid", "jobidraw")
        self._readers = [(field, at, self._reader(field, unit)) for field, (at, unit) in fields.items()]
        self._workload = Workload("sacct" if self._from_sacct else "table")
        self._workload.in_nodes = not fields.keys() & {"cpus", "tres"}
        self._runs: dict[str, list[LoggedJob]] = {}  # by id
        self._first_problem = ""
        if not self._from_sacct:
            used = ", ".join(f"{field}={table.names[at]}" for field, (at, _) in fields.items())
            self._workload.assumptions.append(f"Columns were read as {used} (--columns).")

    def read(self, lines: Iterator[str]) -> Workload:
        workload = self._workload
        header = list(map(plain, self._table.names))
        lines_of_cells = self._with_dates_decided(self._table.lines(lines))
        for number, row, values in Mender(self._table, self._readers).rows(lines_of_cells):
            if values is None:
                if list(map(plain, row)) != header:  # as where exports were joined
                    self._unreadable(number, row)
            elif values["submit"] is not None or "".join(row).strip():
                workload.rows += 1
                self._add(values)
        self._check()
        if workload.jobs and workload.jobs[0].submit > 1e8:
            workload.epoch, workload.zone = 0.0, "UTC" if self._clock.numeric else ""
        return workload

    def _reader(self, field: str, unit: int) -> Callable[[str], object]:
        comma = self._table.separator == ";"
        if field in TIMES:
            return self._clock.read
        if field in ("run", "cputime", "wait", "limit"):
            return lambda text: cells.seconds(text, unit, comma)
        if field in ("cpus", "nodes", "gpus", "memory"):
            return partial(cells.memory if field == "memory" else cells.count, decimal_comma=comma)
        if field in WORDS and self._from_sacct and self._table.free_positions():
            return partial(_word, re.compile(WORDS[field]))
        return _resources if field in ("tres", "gres") else str

    def _with_dates_decided(self, lines: Iterator[Row]) -> Iterator[Row]:
        """Read ahead until a date shows whether its day or its month comes first."""
        positions = [at for field, at, _ in self._readers if field in TIMES]
        seen: list[Row] = []
        for line in lines:
            seen.append(line)
            whole = len(line[1]) == len(self._table.names)
            if whole and any(self._clock.decide(line[1][at].strip().strip('"')) for at in positions):
                break
            if len(seen) > 1000 and not self._clock.formats:
                break
        else:
            if len(self._clock.formats) > 1:
                choices = " or ".join(f"'{each}'" for each in self._clock.formats[:2])
                raise UsageError(f"its dates may have the day or the month first; give --date-format {choices}")
        if self._clock.formats and re.search("%M(?!:%S)", self._clock.formats[0]):
            self._workload.assumptions.append("Its times have no seconds, so jobs arrive on the minute.")
        return chain(seen, lines)

    def _unreadable(self, number: int, row: list[str]) -> None:
        self._workload.rows += 1
        self._workload.skip(UNREADABLE, number)
        if not self._first_problem:
            self._first_problem = f"line {number} does not have the {len(self._table.names)} columns of the header"
            for field, at, reader in reversed(self._readers) if len(row) == len(self._table.names) else ():
                try:
                    reader(row[at].strip().strip('"'))
                except ValueError:
                    option = "--date-format" if field in TIMES else "--columns"
                    self._first_problem = f"line {number} has {row[at][:60]!r} as {self._table.names[at]}; see {option}"

    def _add(self, values: dict[str, Any]) -> None:
        get, workload = values.get, self._workload
        id, submit, start, end = get("id", ""), values["submit"], get("start"), get("end")
        tres = get("tres") or {}
        cpus, nodes = get("cpus") or tres.get("cpu", 0), get("nodes") or tres.get("node", 0)
        run = get("run")
        if run is None and start is not None and end is not None:
            run = end - start
        elif run is None and get("cputime") and cpus:
            run = values["cputime"] / cpus
        if self._is_step(id, values):
            workload.skip(STEP)
        elif submit is None:
            workload.skip(NO_SUBMIT_TIME)
        elif "[" in id or (
            not run and (("start" in values and not start) or get("state", "").upper().startswith(("PEND", "CANC")))
        ):
            workload.skip(NEVER_STARTED)
        elif not run:
            workload.skip(NO_RUN_TIME)
        else:
            job = LoggedJob(len(workload.jobs) + 1, submit, run, nodes if workload.in_nodes else cpus)
            job.needs = _job_needs(values, tres, job.size, nodes)
            self._complete(job, values)

    def _is_step(self, id: str, values: dict[str, Any]) -> bool:
        """A spreadsheet turns step 12.0 into 12. Steps have no user, limit or partition."""
        if "." in id and self._from_sacct:
            return True
        own = [values[field] for field in ("user", "limit", "partition") if field in values]
        if not self._from_sacct or not own or any(own):
            return False
        first = self._runs.get(id, [None])[0]
        return first is not None and bool(first.user or first.limit or (first.needs and first.needs.partition))

    def _complete(self, job: LoggedJob, values: dict[str, Any]) -> None:
        get = values.get
        job.name, job.user, job.limit = get("id", ""), intern(get("user", "")), max(get("limit") or 0.0, 0.0)
        start, eligible = get("start"), get("eligible")
        if start is not None and eligible is not None and job.submit < eligible <= start:
            job.submit, job.repairs = eligible, (ELIGIBLE_LATER,)
        wait = get("wait") if start is None else start - job.submit
        job.wait = -1.0 if wait is None else wait
        if "end" in values and values["end"] is None:
            job.repairs += (STILL_RUNNING,)
        if job.name:
            runs = self._runs.setdefault(job.name, [])
            if self._from_sacct and any((run.submit, run.wait) == (job.submit, job.wait) for run in runs[-100:]):
                self._workload.skip(REPEATED)
                return
            runs.append(job)
            if len(runs) > 1:
                job.name += f"#{len(runs)}"
                job.repairs += (LATER_RUN,) * self._from_sacct
        self._workload.add(job)

    def _check(self) -> None:
        workload = self._workload
        if workload.skipped.get(UNREADABLE, 0) > len(workload.jobs):
            raise UsageError(f"most rows cannot be read: {self._first_problem}")
        limited = [job for job in workload.jobs if job.limit]
        if len(limited) >= 10 and sum(job.run > 2 * job.limit for job in limited) > len(limited) / 2:
            raise UsageError(
                "most jobs ran for over twice their time limit, so one of the two is not in seconds; "
                "give its unit, as in --columns limit=NAME:minutes"
            )


def _word(pattern: re.Pattern[str], text: str) -> str:
    if text and not pattern.fullmatch(text):
        raise ValueError(text)
    return text


@lru_cache(maxsize=4096)
def _resources(text: str) -> dict[str, int]:
    found = cells.resources(text)
    amounts = {name: cells.count(found[name], False) for name in ("cpu", "node", "gres/gpu") if name in found}
    if text and not found and not re.match("[a-zA-Z]", text):
        raise ValueError(text)
    return amounts | {"mem": ceil(cells.memory(found.get("mem", ""), False)[0])}


def _job_needs(values: dict[str, Any], tres: dict[str, int], cpus: int, nodes: int) -> Needs:
    amount, each = values.get("memory", (0.0, ""))
    memory = tres.get("mem") or ceil(amount * {"c": cpus, "n": nodes or 1, "": 1}[each])
    gpus = values.get("gpus") or tres.get("gres/gpu") or values.get("gres", {}).get("gres/gpu", 0) * (nodes or 1)
    return _needs(max(nodes, 0), memory, max(gpus, 0), values.get("partition", ""))
