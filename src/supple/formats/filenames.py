"""Slurm's patterns for the names of output files."""

import re
from collections.abc import Mapping

_FIELD = re.compile(rb"%(\d{0,2})(.)", re.DOTALL)


def fields(pattern: bytes) -> set[bytes]:
    return set() if b"%" not in pattern or b"\\" in pattern else {letter for _, letter in _FIELD.findall(pattern)}


def expand(pattern: bytes, fields: Mapping[bytes, int | bytes]) -> bytes:
    """Replace %j and the like. A number may be padded, as in %5j; a backslash anywhere turns all of it off."""
    if b"\\" in pattern:
        return pattern.replace(b"\\", b"")

    def replacement(match: re.Match[bytes]) -> bytes:
        value = b"%" if match[0] == b"%%" else fields.get(match[2], match[0])
        return b"%0*d" % (min(int(match[1] or 0), 10), value) if isinstance(value, int) else value

    return _FIELD.sub(replacement, pattern)
