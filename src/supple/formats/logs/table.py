"""Finds a table's header, and cuts the rest into rows. sacct escapes neither its separator nor line ends."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from supple.core.errors import UsageError
from supple.formats.files import MAX_LINE
from supple.formats.logs.columns import FREE_TEXT, LISTS, Naming, plain

SEPARATORS = ("|", "\t", ";", ",", " ")
MAX_ROW_LINES = 1000
MAX_SURPLUS = 1000  # separators within one row's free text

Row = tuple[int, list[str]]  # the number of its first line, and its cells
Checks = dict[int, Callable[[str], object]]  # by position; each raises ValueError on what cannot stand there


class Table:
    def __init__(self, first_lines: list[str], naming: Naming) -> None:
        self._spans: list[tuple[int, int]] = []  # of sacct's columns, when it aligns them
        for self._skipped, line in enumerate(first_lines, 1):
            self.separator = max(SEPARATORS, key=lambda each: naming.score(_cells(line, each)))
            self.names = _cells(line, self.separator)
            if naming.score(self.names) >= max(2, len(self.names) // 4 if self.separator == " " else 0):
                below = "".join(first_lines[self._skipped : self._skipped + 1])
                if self.separator == " " and re.fullmatch(r"[- ]+", below):
                    self._spans = [match.span() for match in re.finditer("-+", below)]
                    self._skipped += 1
                if not naming.header and not self._is_title(first_lines, naming):
                    return
        self._assume_header(first_lines, naming)

    def lines(self, lines: Iterator[str]) -> Iterator[Row]:
        """Each line below the header, cut into cells."""
        body = islice(lines, self._skipped, None)
        if self._spans:
            cut: Iterable[list[str]] = ([line[first:last] for first, last in self._spans] for line in body)
        elif self.separator in "| ":
            cut = (_cells(line, self.separator) for line in body)
        else:
            return self._quoted(body)
        return enumerate(cut, self._skipped + 1)

    def free_positions(self) -> list[int]:
        names = enumerate(map(plain, self.names))
        return [
            at for at, name in names if FREE_TEXT.fullmatch(name) or (self.separator == "," and LISTS.fullmatch(name))
        ]

    def _is_title(self, first_lines: list[str], naming: Naming) -> bool:
        """Such as the command that made the file, which names the columns too."""
        later = first_lines[self._skipped : self._skipped + 5]
        return any(
            naming.score(_cells(line, each)) >= naming.score(self.names)
            for line in later
            for each in SEPARATORS
            if _cells(line, each) != self.names
        )

    def _assume_header(self, first_lines: list[str], naming: Naming) -> None:
        line = next((line for line in first_lines if line.strip()), "")
        self.separator = next((each for each in SEPARATORS if len(_cells(line, each)) > 2), ",")
        cells, self._skipped = _cells(line, self.separator), 0
        if naming.header:
            self.names = naming.header
            if len(cells) < len(self.names):
                raise UsageError(f"--columns has {len(self.names)} names, and the first line {len(cells)} columns")
        elif len(cells) > 2 and not any(re.fullmatch(r"[-+\d.,:T/ ]+", cell) for cell in cells):
            self.names, self._skipped = cells, first_lines.index(line) + 1
        elif naming.chosen:
            self.names = [str(position + 1) for position in range(len(cells))]
        else:
            raise UsageError(
                "it is not SWF or JSON, and no line names its columns. Name them all as for sacct, "
                "--columns JobID,User,Submit,..., or by position, --columns submit=3,run=5,cpus=6"
            )

    def _quoted(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(MAX_LINE)
        reader, number = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True), 0
        try:
            for cells in reader:
                yield self._skipped + number + 1, cells
                number = reader.line_num
        except csv.Error as error:
            raise UsageError(f"the quotes from line {self._skipped + number + 1} on do not pair up: {error}") from None


def _cells(line: str, separator: str) -> list[str]:
    if separator == "|":  # a spreadsheet that took the line for one cell may have quoted and padded it
        return line.rstrip(",;").strip('"').split("|")
    if separator == " ":
        return line.split()
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


class Mender:
    """Puts together the rows that free text has broken, by which values can stand in which columns."""

    def __init__(self, table: Table, checks: Checks) -> None:
        self._width = len(table.names)
        self._separator = table.separator
        self._free = table.free_positions()
        self._checks = checks
        self._open = False  # the last row may go on in the next line

    def rows(self, lines: Iterator[Row]) -> Iterator[Row]:
        """A row that cannot be mended has no cells."""
        odd: list[Row] = []
        ends_in_text = self._width - 1 in self._free
        for line in lines:
            if len(line[1]) != self._width:
                odd.append(line)
                if len(odd) > 2 * MAX_ROW_LINES:
                    yield from self._mend(odd, MAX_ROW_LINES)
                continue
            if odd:
                yield from self._mend(odd, 0)
            self._open = ends_in_text
            yield line
        yield from self._mend(odd, 0)

    def _mend(self, odd: list[Row], keep: int) -> Iterator[Row]:
        while len(odd) > keep:
            number, cells = odd[0]
            row, used = self._first_row(odd) if "".join(cells).strip() else (None, 1)
            if row:
                self._open = used > 1 or len(cells) < self._width or self._width - 1 in self._free
                yield number, row
            elif "".join(cells).strip() and not (self._open and len(cells) <= self._width // 2):
                yield number, []
            del odd[:used]

    def _first_row(self, odd: list[Row]) -> tuple[list[str] | None, int]:
        """The row that begins at the first line, and how many lines it takes."""
        cells = odd[0][1]
        for used in range(1, min(len(odd), MAX_ROW_LINES) + 1):
            if row := self._align(cells):
                return row, used
            if used == len(odd) or not self._can_go_on(cells) or self._align(more := odd[used][1] or [""]):
                break
            cells = [*cells[:-1], f"{cells[-1]}\n{more[0]}", *more[1:]]
        return None, 1

    def _can_go_on(self, cells: list[str]) -> bool:
        if not self._free or not self._free[0] < len(cells) < self._width + MAX_SURPLUS:
            return False
        return self._fits(cells, 0, self._free[0], 0)

    def _align(self, cells: list[str]) -> list[str] | None:
        """None unless all ways to share out the surplus cells among the free text give the same values."""
        surplus = len(cells) - self._width
        if surplus <= 0 or not self._free:
            whole = len(cells) > max(self._checks) and not "".join(cells[self._width :]).strip()
            return cells if whole and self._fits(cells, 0, self._width, 0) else None
        if surplus > MAX_SURPLUS or not self._fits(cells, 0, self._free[0], 0):
            return None
        # For each count of cells given to free text so far, up to two different readings of the row.
        readings = {0: [cells[: self._free[0]]]}
        for free, stop in zip(self._free, [*self._free[1:], self._width], strict=True):
            shifts = [surplus] if stop == self._width else range(surplus + 1)
            fitting = [shift for shift in shifts if self._fits(cells, free + 1, stop, shift)]
            readings = {shift: self._extend(readings, cells, free, stop, shift) for shift in fitting}
        rows = readings.get(surplus, [])
        return rows[0] if len(rows) == 1 else None

    def _extend(
        self, readings: dict[int, list[list[str]]], cells: list[str], free: int, stop: int, shift: int
    ) -> list[list[str]]:
        distinct: dict[tuple[str, ...], list[str]] = {}
        for before, rows in readings.items():
            for row in rows if before <= shift and len(distinct) < 2 else ():
                text = self._separator.join(cells[free + before : free + shift + 1])
                longer = [*row, text, *cells[free + shift + 1 : stop + shift]]
                if self._fits(longer, free, free + 1, 0):
                    distinct.setdefault(tuple(longer[at] for at in self._checks if at < stop), longer)
        return list(distinct.values())

    def _fits(self, cells: list[str], first: int, stop: int, shift: int) -> bool:
        try:
            for position, check in self._checks.items():
                if first <= position < stop:
                    check(cells[position + shift].strip().strip('"'))
        except ValueError:
            return False
        return True
