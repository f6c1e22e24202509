"""Slurm's lists of hosts, such as `n[1-3,7],login`."""

import re
from collections.abc import Sequence

MAX_HOSTS = 100_000


def expand(text: str) -> list[str]:
    hosts: list[str] = []
    for item in re.split(r"[,\s]+(?![^\[]*\])", text.strip()):
        pieces = re.split(r"\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]", item)
        if not item or re.search(r"[\[\]]", "".join(pieces)):
            raise ValueError("write hosts as n1,n2 or n[1-4,7]")
        names = pieces[:1]
        for numbers, suffix in zip(pieces[1::2], pieces[2::2], strict=True):
            digits = _numbers(numbers, (MAX_HOSTS - len(hosts)) // len(names))
            names = [f"{name}{each}{suffix}" for name in names for each in digits]
        hosts += names
    return hosts


def _numbers(text: str, most: int) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span or span.stop - span.start + len(numbers) > most:
            raise ValueError(f"{part} must ascend, and the list may name at most {MAX_HOSTS} hosts")
        numbers += [f"{number:0{len(first)}}" for number in span]
    return numbers


def compress(hosts: Sequence[str]) -> str:
    """Keeps the order: programs take the first host for the one where rank 0 runs."""
    if len(hosts) == 1:
        return hosts[0]
    groups: list[tuple[str, list[list[str]]]] = []  # a prefix, and the first and last number of each span
    for host in hosts:
        prefix = host.rstrip("0123456789")
        digits = host[len(prefix) :]
        spans = groups[-1][1] if groups and groups[-1][0] == prefix and digits else []
        if not spans:
            groups.append((prefix, [[digits, digits]] if digits else []))
        elif digits == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = digits
        else:
            spans.append([digits, digits])
    return ",".join(_group(prefix, spans) for prefix, spans in groups)


def _group(prefix: str, spans: list[list[str]]) -> str:
    numbers = ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
    return f"{prefix}{numbers}" if not numbers or numbers.isdigit() else f"{prefix}[{numbers}]"
