"""The values of job options, in Slurm's spellings. Each reader raises ValueError with the form it wants."""

import re
from math import ceil, inf
from typing import NamedTuple

from supple.core.constraint import constraint_for, is_name
from supple.core.spec import DEPENDENCY_KINDS, MAX_LISTED_SIZES, MAX_SIZE, MAX_TASK_RANGES, MAX_TASKS, MODES

MAX_INDEX = 2**32 - 3  # Slurm writes the next one for "not in an array"
MAX_SECONDS = 100 * 365 * 86400
MAIL_TYPES = ("BEGIN", "END", "FAIL", "REQUEUE", "TIME_LIMIT", "INVALID_DEPEND", "ALL", "ARRAY_TASKS")
UNSENT_MAIL_TYPES = ("STAGE_OUT", "TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50")


def count(text: str, least: int = 0) -> int:
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= MAX_SIZE):
        raise ValueError(f"give a whole number from {least} to {MAX_SIZE}")
    return int(text)


def positive(text: str) -> int:
    return count(text, 1)


def sizes(text: str) -> range | tuple[int, ...]:
    """`4`, `2-16`, `2,4,8` or `1-15:4`. A tuple has gaps; a range has none."""
    if text.isdecimal():
        return range(positive(text), positive(text) + 1)
    parts = [_span(part, "give a number, a range such as 2-16, or a list such as 2,4,8") for part in text.split(",")]
    if any(part[0] < 1 or part[-1] > MAX_SIZE for part in parts):
        raise ValueError(f"a size lies between 1 and {MAX_SIZE}")
    if len(parts) == 1 and parts[0].step == 1:
        return parts[0]
    if sum(map(len, parts)) > MAX_LISTED_SIZES:
        raise ValueError(f"a list may hold at most {MAX_LISTED_SIZES} sizes")
    return tuple(sorted({size for part in parts for size in part}))


def array(text: str) -> tuple[list[range], int]:
    """The indices, in ascending ranges that do not overlap, and the throttle."""
    listing, percent, throttle = text.replace("[", "").replace("]", "").partition("%")
    if listing.count(",") >= MAX_TASK_RANGES:
        raise ValueError(f"an array may list at most {MAX_TASK_RANGES} ranges")
    spans = [_span(part, "write indices as 0-99, 1,5,7 or 0-99:2%4") for part in listing.split(",")]
    if any(span[-1] > MAX_INDEX for span in spans) or sum(map(len, spans)) > MAX_TASKS:
        raise ValueError(f"an array has at most {MAX_TASKS} tasks, with indices up to {MAX_INDEX}")
    parts: list[range] = []
    for span in sorted(spans, key=lambda span: (span.start, -len(span))):
        if parts and span.start <= parts[-1][-1]:
            if parts[-1].step > 1:
                raise ValueError("a range with a step may not overlap another")
            span = span[(parts[-1][-1] - span.start) // span.step + 1 :]
        if span:
            parts.append(span)
    return parts, count(throttle) if percent else 0


def _span(text: str, form: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?\s*", text)
    if not match or int(match[3] or 1) == 0:
        raise ValueError(form)
    if span := range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)):
        return span
    raise ValueError("a range must ascend")


def time_limit(text: str) -> float:
    if text.lower() in ("unlimited", "infinite", "-1"):
        return inf
    match = re.fullmatch(r"(?:(\d{1,12})-)?(\d{1,12}(?::\d{1,12}){0,2})", text)
    if not match:
        raise ValueError("write MINUTES, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    fields = [int(field) for field in match[2].split(":")]
    weights = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    total = int(match[1] or 0) * 86400 + sum(field * weight for field, weight in zip(fields, weights, strict=False))
    if total > MAX_SECONDS:
        raise ValueError("that is over a hundred years; 0 means no limit")
    return float(total or inf)


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text):
        raise ValueError("give a number of seconds")
    return float(text)


def memory(text: str) -> int:
    """In MiB."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)(?:([kmgt])i?b?)?", text.lower())
    if not match:
        raise ValueError("give an amount such as 500M or 4G")
    if not float(match[1]):
        raise ValueError("to Slurm 0 means all of a node's memory, which is not supported; give an amount")
    return ceil(float(match[1]) * 1024.0 ** ("kmgt".index(match[2] or "m") - 1))


class Gpus(NamedTuple):
    number: int = 0
    type: str = ""

    def __str__(self) -> str:
        return f"{self.type}:{self.number}" if self.type else str(self.number)


def gpus(text: str) -> Gpus:
    if "," in text:
        raise ValueError("a job can ask for only one type of GPU")
    name, colon, number = text.rpartition(":")
    if not number.isdecimal() or (colon and not is_name(name)):
        raise ValueError("give a count, or a type and a count such as a100:2")
    return Gpus(count(number), name.lower())


def gres(text: str) -> Gpus:
    name, colon, rest = text.partition(":")
    if name.lower() == "none":
        return Gpus()
    if name.lower() != "gpu" or "," in rest:
        raise ValueError("only one of gpu:COUNT, gpu:TYPE and gpu:TYPE:COUNT is supported")
    if is_name(rest) and not rest.removeprefix("-").isdecimal():
        return Gpus(1, rest.lower())
    return gpus(rest) if colon else Gpus(1)


def enforces_binding(text: str) -> bool:
    if text.lower() not in ("enforce-binding", "disable-binding"):
        raise ValueError("give enforce-binding or disable-binding")
    return text.lower() == "enforce-binding"


def constraint(text: str) -> str:
    if text:
        constraint_for(text)
    return text


def dependencies(text: str) -> tuple[list[tuple[str, str]], bool]:
    """Pairs of kind and id, and whether any one is enough."""
    if "," in text and "?" in text:
        raise ValueError("use , (all of them) or ? (any one), not both")
    pairs = []
    for part in re.split("[,?]", text):
        kind, *ids = part.strip().lower().split(":")
        if kind[:1].isdecimal():
            kind, ids = "afterany", [kind, *ids]
        if kind == "singleton" and not ids and "?" not in text:
            pairs.append((kind, ""))
        elif kind in DEPENDENCY_KINDS and ids and all(re.fullmatch(r"\d+(_\d+)?|self", id) for id in ids):
            if "?" in text and len(ids) > 1:
                raise ValueError("with ?, give each job its own condition, as in afterok:1?afterok:2")
            pairs += [(kind, id) for id in ids]
        else:
            raise ValueError(f"write KIND:ID with one of {', '.join(DEPENDENCY_KINDS)}; or singleton")
    return pairs, "?" in text


def mode(text: str) -> str:
    if text.lower() not in MODES:
        raise ValueError(f"the modes are {', '.join(MODES)}")
    return text.lower()


def stop_signal(text: str) -> tuple[int, float | None, bool]:
    """`[B:]SIGNAL[@SECONDS]`: the signal's number, the warning that it is to give, and whether B is there."""
    import signal

    name, at, warning = re.sub(r"^[BR]+:", "", text.upper()).partition("@")
    names = {member.name.removeprefix("SIG"): member.value for member in signal.Signals}
    number = int(name) if name.isdecimal() and len(name) < 3 else names.get(name.removeprefix("SIG"))
    if number not in names.values() or number is None:
        raise ValueError("give a signal such as TERM, USR1 or 10")
    return number, seconds(warning) if at else None, bool(re.match("R?BR?:", text.upper()))


def appends(text: str) -> bool:
    if text.lower() not in ("append", "truncate"):
        raise ValueError("give append or truncate")
    return text.lower() == "append"


def binds(text: str) -> bool:
    if text.lower() not in ("cores", "none", "no"):
        raise ValueError("give cores or none")
    return text.lower() == "cores"


def mail_types(text: str) -> list[str]:
    names = [name.strip() for name in text.upper().split(",")]
    if not set(names) <= {*MAIL_TYPES, *UNSENT_MAIL_TYPES, "NONE"}:
        raise ValueError(f"give NONE, or some of {', '.join(MAIL_TYPES)} with commas")
    return names


def path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("it may not be empty or hold a NUL character")
    return text


def name(text: str) -> str:
    if not (0 < len(text) <= 256 and text.isprintable()):
        raise ValueError("give a name of up to 256 printable characters")
    return text


def flag(text: str) -> bool:
    return True
