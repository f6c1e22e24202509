"""Reads a table's rows, and puts together those that free text has broken.

sacct escapes neither its separator nor line ends. What gives a row away is which values can stand in which columns.
"""

from collections.abc import Callable, Iterator
from typing import Any

from supple.formats.logs.columns import plain
from supple.formats.logs.table import Row, Table, bare

MAX_ROW_LINES = 1000
MAX_SURPLUS = 200  # separators within one row's free text
NEVER_EMPTY = ("id", "submit", "start", "end", "run", "cpus", "nodes", "state")

Reader = tuple[str, int, Callable[[str], object]]  # a field, its position, and what reads it or raises ValueError
Values = dict[str, Any]  # by field
Read = tuple[int, list[str], Values | None]  # a line's number, its cells, and unless it is unreadable, its row


class Mender:
    def __init__(self, table: Table, readers: list[Reader]) -> None:
        self._width = len(table.names)
        self._named = self._width - (not table.names[-1].strip())  # with sacct -p, each line ends in a pipe
        self._separator = table.separator
        self._free = table.free_positions()
        self._directories = [at for at, name in enumerate(table.names) if plain(name) == "workdir"]
        self._readers = readers
        self._checks = {position: reader for _, position, reader in readers}
        self._ends_in_text = self._width - 1 in self._free
        self._filled = {position for field, position, _ in readers if field in NEVER_EMPTY}
        self._open = False  # the last row may go on in the next line

    def rows(self, lines: Iterator[Row]) -> Iterator[Read]:
        odd: list[Row] = []
        for number, cells in lines:
            values = self._read(cells) if len(cells) == self._width else None
            if values is None:
                odd.append((number, cells))
                if len(odd) > 2 * MAX_ROW_LINES:
                    yield from self._mend(odd, MAX_ROW_LINES)
                continue
            if odd:
                yield from self._mend(odd, 0)
            self._open = self._ends_in_text
            yield number, cells, values
        yield from self._mend(odd, 0)

    def _read(self, cells: list[str]) -> Values | None:
        try:
            return {field: reader(bare(cells[at])) for field, at, reader in self._readers}
        except ValueError:
            return None

    def _mend(self, odd: list[Row], keep: int) -> Iterator[Read]:
        while len(odd) > keep:
            number, cells = odd[0]
            blank = not "".join(cells).strip()
            row, used = (None, 1) if blank else self._first_row(odd)
            if row:
                self._open = self._ends_in_text
                yield number, row, self._read(row)
            elif not blank and not (self._open and self._is_text(cells)):
                yield number, cells, None
            del odd[:used]

    def _is_text(self, cells: list[str]) -> bool:
        """Whether it is more like the rest of a command than like a row that was cut short."""
        whole = len(cells) - 1
        return whole < self._width // 2 and not (min(self._checks) < whole and self._fits(cells, 0, whole, 0))

    def _first_row(self, odd: list[Row]) -> tuple[list[str] | None, int]:
        """The row that begins at the first line, and how many lines it takes."""
        cells = first = odd[0][1]
        for used in range(1, min(len(odd), MAX_ROW_LINES) + 1):
            if row := self._align(cells):
                return row, used
            more = odd[used][1] or [""] if used < len(odd) else []
            if not more or not self._can_go_on(cells) or self._align(more) or self._is_short_row(more):
                break
            cells = [*cells[:-1], f"{cells[-1]}\n{more[0]}", *more[1:]]
        return first if self._is_short_row(first) else None, 1

    def _is_short_row(self, cells: list[str]) -> bool:
        """A spreadsheet may leave out empty cells at the end."""
        return max(self._checks) < len(cells) < self._width and self._fits(cells, 0, self._width, 0)

    def _can_go_on(self, cells: list[str]) -> bool:
        if not self._free or not self._free[0] < len(cells) < self._width + MAX_SURPLUS:
            return False
        return self._fits(cells, 0, self._free[0], 0)

    def _align(self, cells: list[str]) -> list[str] | None:
        """The best way to share out the surplus cells among the free text, unless one as good has other values."""
        surplus = len(cells) - self._width
        padded = not "".join(cells[self._named :]).strip()
        if surplus >= 0 and padded and self._fits(cells, 0, self._width, 0):
            return cells
        if not (self._free and 0 < surplus <= MAX_SURPLUS) or not self._fits(cells, 0, self._free[0], 0):
            return None
        # For each count of cells given to free text so far, the two best different readings of the row.
        readings = {0: [cells[: self._free[0]]]}
        for free, stop in zip(self._free, [*self._free[1:], self._width], strict=True):
            shifts = [surplus] if stop == self._width else range(surplus + 1)
            fitting = [shift for shift in shifts if self._fits(cells, free + 1, stop, shift)]
            readings = {shift: self._extend(readings, cells, free, stop, shift) for shift in fitting}
        rows = readings.get(surplus, [])
        return rows[0] if rows and all(self._merit(row) < self._merit(rows[0]) for row in rows[1:]) else None

    def _extend(
        self, readings: dict[int, list[list[str]]], cells: list[str], free: int, stop: int, shift: int
    ) -> list[list[str]]:
        distinct: dict[tuple[str, ...], list[str]] = {}
        for before, rows in readings.items():
            for row in rows if before <= shift else ():
                text = self._separator.join(cells[free + before : free + shift + 1])
                longer = [*row, text, *cells[free + shift + 1 : stop + shift]]
                if self._fits(longer, free, free + 1, 0):
                    values = tuple(longer[at] for at in self._checks if at < stop)
                    distinct[values] = max(distinct.get(values, longer), longer, key=self._merit)
        return sorted(distinct.values(), key=self._merit, reverse=True)[:2]

    def _merit(self, row: list[str]) -> int:
        """Values are seldom empty and never padded, and a working directory begins with a slash."""
        values = sum(0 < len(row[at]) == len(row[at].strip()) for at in self._checks if at < len(row))
        return values + sum(row[at].startswith("/") for at in self._directories if at < len(row))

    def _fits(self, cells: list[str], first: int, stop: int, shift: int) -> bool:
        try:
            for position, check in self._checks.items():
                if first <= position < stop:
                    check(text := bare(cells[position + shift]))
                    if not text and position in self._filled:
                        return False
        except ValueError:
            return False
        return True
