"""Reads a table: an export of sacct, or a site's own."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from math import ceil

from supple.core.errors import UsageError
from supple.formats.logs import cells
from supple.formats.logs.columns import Naming, plain
from supple.formats.logs.mending import Mender
from supple.formats.logs.records import FIRST_DATE, Records
from supple.formats.logs.table import Row, Table, bare
from supple.formats.logs.workload import UNREADABLE, ReadOptions, Workload

# What sacct can print there, which tells these columns from free text.
WORDS = {"id": r"\d\S*", "user": r"[^\s:/]*", "partition": r"[^\s:]*", "state": r"[A-Za-z][\w +]*"}
TIMES = ("submit", "eligible", "start", "end")


def read_table(first_lines: list[str], lines: Iterator[str], options: ReadOptions) -> Workload:
    naming = Naming(options.columns)
    table = Table(first_lines, naming)
    return Accounts(table, naming.assign(table.names), options.date_format).read(lines)


class Accounts:
    def __init__(self, table: Table, fields: dict[str, tuple[int, int]], date_format: str) -> None:
        self._table = table
        self._clock = cells.Clock(date_format, table.separator == ";")
        names = {field: plain(table.names[at]) for field, (at, _) in fields.items()}
        self._from_sacct = names["submit"] == "submit" and (
            names.get("id") in ("jobid", "jobidraw") or names.get("run") in ("elapsed", "elapsedraw")
        )
        self._readers = [(field, at, self._reader(field, unit)) for field, (at, unit) in fields.items()]
        self._workload = Workload("sacct" if self._from_sacct else "table")
        self._workload.in_nodes = not fields.keys() & {"cpus", "tres"}
        self._unreadable_rows, self._first_problem = 0, ""
        if not (self._from_sacct and "id" in fields):
            units = {seconds: f":{name}" for name, seconds in cells.SECONDS_IN.items() if seconds > 1}
            used = ", ".join(f"{field}={table.names[at]}{units.get(unit, '')}" for field, (at, unit) in fields.items())
            self._workload.assumptions.append(f"Columns were read as {used} (--columns).")
        if self._from_sacct and not fields.keys() & {"id", "user", "limit", "partition"}:
            self._workload.assumptions.append("Without JobID, steps cannot be told from jobs, so all rows are jobs.")

    def read(self, lines: Iterator[str]) -> Workload:
        workload, records = self._workload, Records(self._workload, self._from_sacct)
        header = list(map(plain, self._table.names))
        lines_of_cells = self._with_dates_decided(self._table.lines(lines))
        for number, row, values in Mender(self._table, self._readers).rows(lines_of_cells):
            if values is None and list(map(plain, row)) != header:  # which recurs where exports were joined
                workload.rows += 1
                self._unreadable(number, row)
            elif values and (values["submit"] is not None or "".join(row).strip()):
                workload.rows += 1
                records.add(values)
        if self._unreadable_rows > len(workload.jobs):
            raise UsageError(f"most rows cannot be read: {self._first_problem}")
        records.check_units()
        if workload.jobs and workload.jobs[0].submit > FIRST_DATE:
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
            if whole and any(self._clock.decide(bare(line[1][at])) for at in positions):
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
        reason, problem = UNREADABLE, f"does not have the {len(self._table.names)} columns of the header"
        for field, at, reader in reversed(self._readers) if len(row) == len(self._table.names) else ():
            try:
                reader(bare(row[at]))
            except ValueError:
                name, option = self._table.names[at], "--date-format" if field in TIMES else "--columns"
                reason, problem = f"{UNREADABLE} {name}", f"has {row[at][:60]!r} as {name}; see {option}"
                if field in TIMES and self._clock.fits_if_swapped(bare(row[at])):
                    raise UsageError(f"line {number} has its day and month the other way round: it {problem}") from None
        self._workload.skip(reason, number)
        self._unreadable_rows += 1
        self._first_problem = self._first_problem or f"line {number} {problem}"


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
