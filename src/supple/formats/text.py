"""Shows users' text and numbers to people."""

import re
import time

# Control characters, line and paragraph separators, and the marks that reorder text.
_UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def readable(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def printable(text: str) -> str:
    """One line that cannot command a terminal."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(json: bytes) -> bytes:
    """The same value, with the unsafe characters that JSON leaves bare escaped as well."""
    if json.isascii() and b"\x7f" not in json:
        return json
    return re.sub(_UNSAFE, lambda match: f"\\u{ord(match[0]):04x}", json.decode()).encode()


def last_line(output: bytes) -> str:
    """Of what a command has printed, as the reason why it failed."""
    return printable(readable(output.strip().rpartition(b"\n")[2]))[:200]


def duration(seconds: float) -> str:
    """As `--time` reads it: M:SS, H:MM:SS or D-HH:MM:SS."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def rough_duration(seconds: float, like: float = 0.0) -> str:
    """In one unit: that which suits `like`, so that several can be compared at a glance, or else itself."""
    for unit, length, until in (("s", 1, 120), ("min", 60, 5400), ("h", 3600, 360_000)):
        if (like or seconds) < until:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds / 86400:,.1f} d"
