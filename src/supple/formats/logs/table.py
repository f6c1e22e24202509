"""Finds a table's header, and cuts the lines below it into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from supple.core.errors import UsageError
from supple.formats.files import MAX_LINE
from supple.formats.logs.columns import FREE_TEXT, LISTS, Naming, plain

SEPARATORS = ("|", "\t", ";", ",", " ")
MAX_QUOTED_LINES = 100

Row = tuple[int, list[str]]  # the number of a line, and its cells


class Table:
    def __init__(self, first_lines: list[str], naming: Naming) -> None:
        self._spans: list[tuple[int, int]] = []  # of sacct's columns, when it aligns them
        for number, line in enumerate(first_lines, 1):
            self._skipped = number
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
        """A quoted cell may span lines. But sacct prints a quote in a name as it is, so one never spans a whole row."""
        csv.field_size_limit(MAX_LINE)
        held: list[Row] = []  # the lines since a quote was opened, each cut as if there were none
        for number, line in enumerate(lines, self._skipped + 1):
            cells = line.split(self.separator)
            if held and (len(cells) >= len(self.names) or len(held) > MAX_QUOTED_LINES):
                yield from held
                held = []
            if not held and '"' not in line:
                yield number, cells
                continue
            held.append((number, cells))
            with suppress(csv.Error):
                text = (self.separator.join(cells) + "\n" for _, cells in held)
                yield held[0][0], next(csv.reader(text, delimiter=self.separator, skipinitialspace=True, strict=True))
                held = []
        yield from held


def bare(cell: str) -> str:
    return cell.strip().strip('"')


def _cells(line: str, separator: str) -> list[str]:
    if separator == "|":  # a spreadsheet that took the line for one cell may have quoted and padded it
        return line.rstrip(",;").strip('"').split("|")
    if separator == " ":
        return line.split()
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
