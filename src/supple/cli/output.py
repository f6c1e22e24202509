"""What commands share: their parser, and printing that is safe for any text."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

import msgspec

from supple.cli.main import COMMANDS
from supple.core.errors import UsageError
from supple.formats.text import printable, printable_json

if TYPE_CHECKING:
    from argparse import ArgumentParser


def parser(name: str, json: bool = False) -> "ArgumentParser":
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(f"{message}; `supple {name} --help` tells how to call it")

    summary = COMMANDS[name][1]
    made = Parser(
        f"supple {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),  # finding the width is slow
    )
    if json:
        made.add_argument("--json", action="store_true", help="print JSON")
    return made


def say(message: str) -> None:
    print(f"supple: {printable(message)}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(f"{line.rstrip()}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(printable_json(msgspec.json.encode(value))) + b"\n")


def print_table(rows: Sequence[Sequence[object]], right_from: int = sys.maxsize) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(
        f"{{:{'>' * (position >= right_from)}{width}}}" if width else "{}" for position, width in enumerate(widths)
    )
    print_lines(layout.format(*row) for row in cells)
