"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Final

from supple.formats.logs.job import LoggedJob
from supple.formats.logs.workload import UNREADABLE, Workload

FIELDS: Final = 18
FIELDS_USED: Final = 12
ALLOCATED_SIZE: Final = ("no requested size: the allocated one is used",)

_NUMBER: Final = r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"


def recognises(lines: list[str]) -> bool:
    """A table of numbers under a row of names is something else."""
    above = ""
    for line in lines:
        if _is_row(line):
            if separator := next((each for each in ";,\t" if each in line), ""):
                return sum(bool(cell.strip()) for cell in above.split(separator)) < line.count(separator)
            return above.lstrip().startswith((";", "#")) or len(above.split()) != len(line.split())
        above = line if line.strip() else above
    return False


def _is_row(line: str) -> bool:
    """Whether it has all of the format's fields, apart or as a spreadsheet separates them."""
    cells = _spaced(line).split()
    return FIELDS <= len(cells) < 2 * FIELDS and all(re.fullmatch(_NUMBER, cell) for cell in cells)


def read_swf(lines: Iterator[str]) -> Workload:
    workload = Workload("SWF")
    for number, line in enumerate(lines, 1):
        if _is_row(line):
            _read_rows(workload, chain([line], lines), number)
            break
        if line.lstrip(' "')[:1].isdecimal() and len(_spaced(line).split()) > 3:
            workload.rows += 1
            workload.skip(UNREADABLE, number)
        else:
            _read_header(workload, line)
    return workload


def swf_lines(jobs: list[LoggedJob], header: dict[str, object]) -> Iterator[str]:
    """Times are rounded to seconds and count from the first job. Jobs and users are numbered from 1."""
    yield from [f"; {name}: {value}\n" for name, value in {"Version": 2.2, **header}.items()]
    users: dict[str, int] = {}
    for number, job in enumerate(jobs, 1):
        user = users.setdefault(job.user, len(users) + 1) if job.user else -1
        submit, wait, run = round(job.submit - jobs[0].submit), round(job.wait), max(round(job.run), 1)
        limit = max(round(job.limit), 1) if job.limit else -1
        yield f"{number} {submit} {wait} {run} {job.size} -1 -1 {job.size} {limit} -1 -1 {user} -1 -1 -1 -1 -1 -1\n"


def _spaced(line: str) -> str:
    """Commas separate fields, unless something else does: then they are decimal commas."""
    line = line.replace('"', "").strip().rstrip(",;")
    if line.startswith(";") and not line.startswith(";;") and line.count(";") < FIELDS:
        return ""
    if line.count(",") >= FIELDS - 1:
        return line.replace(",", " ")
    return line.replace(";", " ").replace(",", ".")


def _read_header(workload: Workload, line: str) -> None:
    match = re.match(r'[\s";#,]*(\w+)\s*:[\s",;]*([-+\w/]+)', line)
    if not match:
        return
    name, value = match[1].lower(), match[2]
    number = int(value) if re.fullmatch(r"[-+]?[0-9]{1,18}", value) else None
    if name == "timezonestring":
        workload.zone = value
    elif number is None:
        return
    elif number > 0 and (name == "maxprocs" or (name == "maxnodes" and not workload.processors)):
        workload.processors = number
    elif name == "unixstarttime" and 0 < number < 2**33:
        workload.epoch = float(number)
    elif name == "timezone" and abs(number) < 86400:
        workload.zone_offset = float(number)
        workload.zone = "" if workload.zone == "UTC" else workload.zone


def _read_rows(workload: Workload, lines: Iterable[str], number: int) -> None:
    parser, jobs, rows = Parser(), workload.jobs, 0
    for line in lines:
        job = parser.job(line) or parser.job(_spaced(line))
        if job and not job.flaw:
            jobs.append(job)
        elif job:
            workload.skip(job.flaw)
        elif _spaced(line).strip()[:1] not in ("", "#") and not re.match(r"\s*;[;\s]*[^-\d;\s]", line):
            workload.skip(UNREADABLE, number)
        else:
            rows -= 1
        rows += 1
        number += 1
    workload.rows += rows


class Parser:
    """Sizes, limits and users recur, and looking one up is faster than reading it."""

    def __init__(self) -> None:
        self._numbers: dict[str, float] = {}
        self._users = {"-1": ""}

    def job(self, line: str) -> LoggedJob | None:
        try:
            return self._job(line.split(None, FIELDS_USED))
        except (ValueError, IndexError, OverflowError):
            return None

    def _job(self, fields: list[str]) -> LoggedJob:
        allocated, requested = int(self._recurring(fields[4])), int(self._recurring(fields[7]))
        job = LoggedJob(int(_number(fields[0])), _number(fields[1]), _number(fields[3]), requested)
        job.limit, job.wait, job.held = max(self._recurring(fields[8]), 0.0), _number(fields[2]), allocated
        job.user = self._users.setdefault(fields[11], fields[11])
        if requested <= 0:
            job.size, job.repairs = allocated, ALLOCATED_SIZE
        return job

    def _recurring(self, text: str) -> float:
        value = self._numbers.get(text)
        if value is None:
            value = self._numbers[text] = _number(text)
        return value


def _number(text: str) -> float:
    value = float(text)
    if not -1e18 < value < 1e18:
        raise ValueError(text)
    return value
