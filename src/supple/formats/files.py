"""Reads users' text files, plain or gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from supple.core.errors import UsageError

CHUNK = 1 << 18
MAX_LINE = 4 << 20
MAX_WHOLE = 512 << 20  # of a file that must be read at once


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    try:
        with open(path, "rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            yield io.TextIOWrapper(raw, encoding="utf-8-sig", errors="backslashreplace")
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_start(file: TextIO) -> str:
    start = file.read(CHUNK)
    if "\0" in start:
        raise UsageError("it is not text in UTF-8, plain or gzipped; save it as that")
    return start


def read_rest(file: TextIO, start: str) -> str:
    pieces = [start]
    while piece := file.read(CHUNK):
        pieces.append(piece)
        if len(pieces) * CHUNK > MAX_WHOLE:
            raise UsageError(f"it is larger than {MAX_WHOLE >> 20} MiB")
    return "".join(pieces)


def batches_of_lines(file: TextIO, start: str) -> Iterator[list[str]]:
    """Without their line ends. `start` is what has been read already."""
    piece, rest = start, ""
    while piece:
        lines = (rest + piece).split("\n")
        rest = lines.pop()
        if len(rest) > MAX_LINE:
            raise UsageError(f"it has a line of over {MAX_LINE >> 20} MiB")
        yield lines
        piece = file.read(CHUNK)
    if rest:
        yield [rest]
