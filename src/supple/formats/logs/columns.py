"""Which column of a table holds what."""

import re

from supple.core.errors import UsageError
from supple.formats.logs.cells import SECONDS_IN
from supple.formats.text import listed

# Names in lower case and without punctuation, the most trusted first. The first are sacct's.
NAMES = {
    "id": "jobid jobidraw id job jobnumber",
    "user": "user uid username userid owner",
    "submit": "submit submittime submitted subtime submissiontime timesubmit arrival arrivaltime queuedtimestamp",
    "eligible": "eligible",
    "start": "start starttime started timestart startingtime starttimestamp",
    "end": "end endtime ended timeend finishtime endtimestamp",
    "run": "elapsedraw elapsed runtime run duration executiontime",
    "cputime": "cputimeraw cputime",
    "wait": "wait waittime waitingtime",
    "limit": "timelimitraw timelimit limit requestedtime wallclockreq walltime",
    "cpus": "alloccpus ncpus cpus cpunum numcpus processors procs nprocs cores ncores size reqcpus processorsreq",
    "nodes": "nnodes allocnodes nodes nodenum numnodes reqnodes nodesreq",
    "memory": "reqmem memory mem memreq",
    "gpus": "gpus ngpus gpunum gpusreq",
    "tres": "alloctres reqtres",
    "gres": "reqgres allocgres",
    "partition": "partition queue",
    "state": "state status",
}
FREE_TEXT = re.compile("jobname|name|.*comment|workdir|submitline|constraints|extra|container|std(in|out|err)")
LISTS = re.compile("nodelist|.*tres.*|.*gres|flags|reason|partition|licenses")  # these hold commas

_KNOWN = {name for names in NAMES.values() for name in names.split()}
_UNITS = {"seconds": "seconds|secs?|s", "minutes": "minutes|mins?", "hours": "hours|hrs?|h", "days": "days"}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition("%")[0]).casefold()


def _split_unit(name: str) -> tuple[str, int]:
    """`runtime_hours` is the column `runtime`, in hours."""
    for unit, spellings in _UNITS.items():
        stem = re.sub(f"(in)?({spellings})$", "", name)
        if name not in _KNOWN and stem in _KNOWN:
            return stem, SECONDS_IN[unit]
    return name, 60 if name == "timelimitraw" else 1


class Naming:
    """The value of --columns: FIELD=COLUMN[:UNIT] pairs, or the names for a table that has none."""

    def __init__(self, option: str) -> None:
        items = [item.strip() for item in option.split("," if "," in option else "|")] if option else []
        self.header = [item for item in items if "=" not in item]
        self.chosen: dict[str, tuple[str, int]] = {}
        for field, _, column in (item.partition("=") for item in items if "=" in item):
            field, (name, _, unit) = field.strip().lower(), column.rpartition(":")
            if field not in NAMES:
                raise UsageError(f"--columns has no field {field!r}; the fields are {', '.join(NAMES)}")
            self.chosen[field] = (name, SECONDS_IN[unit]) if name and unit in SECONDS_IN else (column, 0)

    def score(self, names: list[str]) -> int:
        """How much a row looks like the header."""
        chosen = {plain(column) for column, _ in self.chosen.values() if not column.isdecimal()}
        return len({name for name in map(plain, names) if name in chosen or _split_unit(name)[0] in _KNOWN})

    def assign(self, names: list[str]) -> dict[str, tuple[int, int]]:
        """For each field that the table has, its position and the seconds in its unit."""
        plains = list(map(plain, names))
        stems = list(map(_split_unit, plains))
        found = {}
        for field, (column, unit) in self.chosen.items():
            if plain(column) in plains:
                position = plains.index(plain(column))
            elif column.isdecimal() and 0 < int(column[:9]) <= len(names):
                position = int(column) - 1
            elif column:
                raise UsageError(f"--columns names {column!r}, and the columns are {listed(names, 40)}")
            else:
                continue
            found[field] = (position, unit or stems[position][1])
        taken = {position for position, _ in found.values()}
        positions = {
            stem: position for position, (stem, _) in reversed(list(enumerate(stems))) if position not in taken
        }
        for field, known in NAMES.items():
            matches = [positions[name] for name in known.split() if name in positions]
            if matches and field not in self.chosen:
                found[field] = (matches[0], stems[matches[0]][1])
        if (
            "cpus" in found
            and plains[found["cpus"][0]] in ("reqcpus", "processorsreq")
            and "cputime" not in self.chosen
        ):
            found.pop("cputime", None)  # that counts the CPUs that the job was given, which may be more
        _check_enough(found, names)
        return found


def _check_enough(found: dict[str, tuple[int, int]], names: list[str]) -> None:
    has = found.keys()
    needed = {
        ("submit time", "submit", "Submit"): "submit" in has,
        ("run time", "run", "Elapsed"): "run" in has or has >= {"start", "end"} or has >= {"cputime", "cpus"},
        ("size", "cpus", "AllocCPUS"): bool(has & {"cpus", "nodes", "tres"}),
    }
    if missing := [words for words, there in needed.items() if not there]:
        nouns, fields, exports = zip(*missing, strict=True)
        unusable = [name for name in names if plain(name).startswith("cputime") and "run" in fields]
        aside = f" {unusable[0]} is not one, and gives one only with AllocCPUS." if unusable else ""
        raise UsageError(
            f"no column gives the {' or the '.join(nouns)}.{aside} Say which does with "
            f"--columns {','.join(f'{field}=NAME' for field in fields)}, or export it again with "
            f"{','.join(exports)} in sacct's --format. Its columns are {listed(names, 40)}"
        )
