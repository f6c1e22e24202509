"""The values in a table of jobs, as Slurm and spreadsheets spell them. Each reader raises ValueError."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from supple.core.errors import UsageError

ABSENT = frozenset(("", "unknown", "none", "n/a", "na", "#n/a", "nan", "nat", "null", "-", "-1", "invalid"))
NO_LIMIT = ABSENT | {"unlimited", "infinite", "partition_limit"}
SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}

_DURATION = re.compile(r"(?:(\d+)(?:-| days?,? ?|\+))?(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_ISO_DURATION = re.compile(r"p(?:(\d+)d)?t?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?")
_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d")
_NAMED_DATES = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y")
_TIMES = (" %H:%M:%S", "T%H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", ", %H:%M:%S", ", %I:%M:%S %p")
DATE_FORMATS = ["%a %b %d %H:%M:%S %Y", *(date + time for date in _DATES + _NAMED_DATES for time in _TIMES)]
LARGEST = 1e20
SPREADSHEET_DAYS = 25569  # from its day 0 to the Unix epoch


def number(text: str, decimal_comma: bool) -> float:
    """`decimal_comma` says that the file may have them, as one with semicolons may."""
    if not text.isdecimal():
        if decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise UsageError(
                f"{text} may have a decimal point or a thousands mark; save the numbers without those marks"
            )
        text = re.sub(r"[\s'\u2019]", "", text)
        if text.count(".") > 1 or 0 <= text.find(".") < text.find(","):
            text = text.replace(".", "").replace(",", ".")
        elif re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) and not (
            decimal_comma and re.fullmatch(r"\d+,\d+", text)
        ):
            text = text.replace(",", "")
    if not abs(value := float(text.replace(",", "."))) < LARGEST:
        raise ValueError(text)
    return value


@lru_cache(maxsize=4096)
def count(text: str, decimal_comma: bool) -> int:
    """sacct shortens 2048 to 2K."""
    if text.lower() in ABSENT:
        return 0
    if (power := " KM".find(text[-1].upper())) > 0:
        return round(number(text[:-1], False) * 1024.0**power)
    if (value := number(text, decimal_comma)) % 1:
        raise ValueError(text)
    return int(value)


@lru_cache(maxsize=4096)
def seconds(text: str, unit: int, decimal_comma: bool) -> float | None:
    """[D-]H:M:S, M:S or a number of units. None if there is none, or no limit."""
    text = text.lower()
    if text in NO_LIMIT:
        return None
    if text.isdecimal():
        return number(text, False) * unit
    if match := _DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text):
        parts = [float((part or "0").replace(",", ".")) for part in match.groups()]
        if ":" in text and not match[2] and (match[1] or unit == SECONDS_IN["hours"]):  # [D-]H:M
            parts = [parts[0], parts[2], parts[3], 0]
        return min(parts[0] * 86400 + parts[1] * 3600 + parts[2] * 60 + parts[3], LARGEST)
    if text.endswith((" am", " pm")):  # a spreadsheet has taken it for a time of day
        time = datetime.strptime(text, "%I:%M:%S %p")
        return time.hour * 3600.0 + time.minute * 60 + time.second
    return number(text, decimal_comma) * unit


@lru_cache(maxsize=4096)
def memory(text: str, decimal_comma: bool) -> tuple[float, str]:
    """MiB, and what for: c for each CPU, n for each node, or else the whole job, as since Slurm 21.08."""
    if text.lower() in ABSENT:
        return 0.0, ""
    match = re.fullmatch(r"(.*?\d) ?(?:([kmgtp])(?:i?b)?)?([cn?]?)", text.lower())
    if not match:
        raise ValueError(text)
    amount = number(match[1], decimal_comma and not match[2]) * 1024.0 ** ("kmgtp".index(match[2] or "m") - 1)
    return max(amount, 0.0), match[3].strip("?")


@lru_cache(maxsize=4096)
def resources(text: str) -> dict[str, str]:
    """From a list of TRES, such as `cpu=2,mem=4G,gres/gpu=1`, or of GRES, such as `gpu:v100:2`."""
    found = dict(part.partition("=")[::2] for part in text.lower().split(",") if "=" in part)
    if gres := re.search(r"\bgpu(?::[a-z][^:,]*)?:(\d+)(?:,|$)", text.lower()):
        found["gres/gpu"] = gres[1]
    typed = [value for name, value in found.items() if name.startswith("gres/gpu:") and value.isdecimal()]
    if typed:
        found.setdefault("gres/gpu", str(sum(map(int, typed))))
    return found


class Clock:
    """Reads times as Unix seconds. One that names no zone is taken as it stands, as if in UTC."""

    def __init__(self, date_format: str, decimal_comma: bool) -> None:
        if "%" in date_format and not _fits(f"{datetime(2001, 2, 3, tzinfo=UTC):{date_format}}", date_format):
            raise UsageError(f"--date-format {date_format!r} is not a format that strptime can read")
        self.formats = [date_format] if date_format else []  # those that fit all that has been seen
        self.numeric: bool | None = None
        self._decimal_comma = decimal_comma

    def decide(self, text: str) -> bool:
        """Narrow the formats down. True once no doubt is left."""
        if text.lower() in ABSENT or len(self.formats) == 1:
            return len(self.formats) == 1
        if re.fullmatch(r"\d[.,]\d{1,7}[eE]\+?\d+", text):
            raise UsageError(f"the time {text} has lost digits, as in a spreadsheet; use the original file")
        if re.fullmatch(r"[3-6]\d{4}([.,]0*)?", text):  # midnight, if it is a spreadsheet's day
            return False
        if re.fullmatch(r"(19|20)\d{10}(\d\d)?", text):
            self.formats = ["%Y%m%d%H%M" + "%S" * (len(text) == 14)]
            return True
        if re.fullmatch(r"[3-6]\d{4}[.,]\d+", text):
            raise UsageError(
                f"the time {text} may be seconds or a spreadsheet's days; give --date-format seconds or days"
            )
        try:
            self._standard(text)
        except ValueError:
            self.formats = [each for each in self.formats or DATE_FORMATS if _fits(text, each)] or self.formats
            return len({each.startswith("%d") for each in self.formats}) == 1
        self.numeric = text[4:5] != "-"
        return True

    def fits_if_swapped(self, text: str) -> bool:
        swapped = [re.sub("%[dm]", lambda found: "%m" if found[0] == "%d" else "%d", each) for each in self.formats]
        return any(_fits(text, each) for each in swapped[:1])

    def read(self, text: str) -> float | None:
        if len(text) < 8 and text.lower() in ABSENT:
            return None
        if not self.formats:
            return self._standard(text)
        if self.formats[0] in ("seconds", "days"):
            value = number(text, self._decimal_comma)
            return value if self.formats[0] == "seconds" else float(round((value - SPREADSHEET_DAYS) * 86400))
        return _unix(datetime.strptime(text, self.formats[0]))

    def _standard(self, text: str) -> float:
        if self.numeric is False or (self.numeric is None and text[4:5] == "-"):
            if text[4:5] != "-":  # it would take a number of eight digits for a date
                raise ValueError(text)
            return _unix(datetime.fromisoformat(text.removesuffix(" UTC")))
        value = number(text, self._decimal_comma)
        while value >= 1e11:  # milliseconds or finer
            value /= 1000
        return value


def _unix(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _fits(text: str, date_format: str) -> bool:
    try:
        datetime.strptime(text, date_format)
    except (ValueError, re.error):
        return False
    return True
