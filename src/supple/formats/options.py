"""The one table of job options, for the command line, scripts and Python."""

import getopt
from collections.abc import Callable, Mapping
from typing import Any

from supple.core.errors import UsageError
from supple.formats import hostlist, values

Options = dict[str, Any]  # parsed values by long name


class Option:
    def __init__(self, name: str, short: str, value: str, parse: Callable[[str], Any], help: str) -> None:
        self.name = name
        self.short = short
        self.value = value  # empty for a flag
        self.parse = parse
        self.help = help  # empty for an option that is accepted and has no effect

    def read(self, text: str) -> Any:
        try:
            return self.parse(text if self.parse is values.path else text.strip())
        except ValueError as error:
            raise UsageError(f"--{self.name} {text[:80]!r}: {error}") from None


def _unused(name: str, short: str = "", value: str = "X") -> Option:
    return Option(name, short, value, str, "")


TABLE = [
    Option("ntasks", "n", "SIZES", values.sizes, "size in tasks: 4, a range 2-16 or a list 2,4,8"),
    Option("nodes", "N", "SIZES", values.sizes, "size in nodes; beside -n, how many nodes the tasks may use"),
    Option("elastic", "", "MODE", values.mode, "resize it while it runs: workers, restart or managed"),
    Option("evolving", "", "", values.flag, "resize it only on request; managed, unless --elastic says otherwise"),
    Option("each", "", "", values.flag, "run the command once for each task, on all of the job's nodes"),
    Option("label", "l", "", values.flag, "begin each line of output with the number of its task"),
    Option("cpu-bind", "", "MODE", values.binds, "cores (the default), or none to let tasks share the job's cores"),
    Option("prefer", "", "SIZE", values.positive, "the size at which --time holds (default: the largest)"),
    Option("signal", "", "SIGNAL", values.stop_signal, "sent on a resize and at the time limit (default: TERM)"),
    Option("grace", "", "SECONDS", values.seconds, "from the signal or notice to KILL (default: 30)"),
    Option("cpus-per-task", "c", "N", values.positive, "CPUs for each task (default: 1)"),
    Option("ntasks-per-node", "", "N", values.positive, "tasks on each node; beside -n, at most this many"),
    Option("mem", "", "AMOUNT", values.memory, "memory on each node, such as 500M or 4G (default: none)"),
    Option("mem-per-cpu", "", "AMOUNT", values.memory, "memory for each CPU"),
    Option("gpus", "G", "[TYPE:]N", values.gpus, "GPUs for the whole job, such as 2 or a100:2"),
    Option("gpus-per-task", "", "[TYPE:]N", values.gpus, "GPUs for each task"),
    Option("gpus-per-node", "", "[TYPE:]N", values.gpus, "GPUs on each node"),
    Option("gres", "", "gpu:[TYPE:]N", values.gres, "the same as --gpus-per-node"),
    Option("gres-flags", "", "FLAG", values.enforces_binding, "enforce-binding: use only CPUs near the job's GPUs"),
    Option("constraint", "C", "FEATURES", values.constraint, "what each node must have, such as 'ib&(intel|amd)'"),
    Option("nodelist", "w", "HOSTS", hostlist.expand, "run on these nodes and no others"),
    Option("exclude", "x", "HOSTS", hostlist.expand, "keep off these nodes"),
    Option("time", "t", "LIMIT", values.time_limit, "MINUTES, M:S, H:M:S or D-H:M:S (default: no limit)"),
    Option(
        "array",
        "a",
        "INDICES",
        values.array,
        "one task for each index: 0-99, 1,5,7 or 0-99:2; %4 runs 4 at once",
    ),
    Option(
        "dependency",
        "d",
        "LIST",
        values.dependencies,
        "afterok:ID, afternotok:ID, afterany:ID, after:ID, singleton",
    ),
    Option("hold", "H", "", values.flag, "wait for `supple release`"),
    Option("job-name", "J", "NAME", values.path, "(default: the program's name)"),
    Option("chdir", "D", "DIR", values.path, "the working directory (default: this one)"),
    Option("output", "o", "FILE", values.path, "(default: supple-%j.out, or supple-%A_%a.out)"),
    Option("error", "e", "FILE", values.path, "(default: the output file)"),
    Option("open-mode", "", "MODE", values.appends, "append, or truncate (the default)"),
    Option("export", "", "LIST", values.path, "ALL (the default), NONE, or NAME and NAME=VALUE with commas"),
    Option("wrap", "", "COMMAND", values.path, "run this line with sh"),
    Option("partition", "p", "NAME", values.name, "run on the nodes of this partition"),
    Option("account", "A", "NAME", values.name, "bill this account"),
    Option("qos", "q", "NAME", values.name, "the service class"),
    Option("reservation", "", "NAME", values.name, "run in this advance reservation"),
    Option("requeue", "", "", values.flag, "it may be run again, after a higher class or the loss of a node"),
    Option("no-requeue", "", "", values.flag, "it may not, whatever its class says"),
    Option("mail-type", "", "EVENTS", values.mail_types, "BEGIN, END, FAIL, REQUEUE, TIME_LIMIT, ALL, ARRAY_TASKS"),
    Option("mail-user", "", "ADDRESS", values.name, "(default: the submitter)"),
    _unused("comment"),
    _unused("hint"),
    _unused("wait-all-nodes"),
    _unused("parsable", value=""),
]
BY_NAME = {option.name: option for option in TABLE}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_BY_SPELLING = (
    {f"--{name}": option for name, option in BY_NAME.items()}
    | {f"--{alias}": BY_NAME[name] for alias, name in _ALIASES.items()}
    | {f"-{option.short}": option for option in TABLE if option.short}
)
_SHORT = "".join(option.short + ":" * bool(option.value) for option in TABLE if option.short)
_LONG = [name[2:] + "=" * bool(option.value) for name, option in _BY_SPELLING.items() if name.startswith("--")]
# Setting one of a group replaces the others, when it comes from a stronger source.
_RIVALS = [{"mem", "mem-per-cpu"}, {"gres", "gpus-per-node"}, {"requeue", "no-requeue"}]


def from_arguments(arguments: list[str]) -> tuple[Options, list[str]]:
    """Read options up to `--` or the first other word, and return what follows too."""
    try:
        pairs, rest = getopt.getopt(arguments, _SHORT, _LONG)
    except getopt.GetoptError as error:
        problem = error.msg.replace("not recognized", "is not supported")
        raise UsageError(f"{problem}; `supple submit --help` lists the options") from None
    options: Options = {}
    for spelling, text in pairs:
        update(options, {_BY_SPELLING[spelling].name: _BY_SPELLING[spelling].read(text)})
    return options, rest


def update(options: Options, later: Options) -> None:
    """The last one wins, except that mail types add up."""
    for name, value in later.items():
        options[name] = options.get(name, []) + value if name == "mail-type" else value


def from_keywords(keywords: Mapping[str, object]) -> Options:
    options = {}
    for keyword, value in keywords.items():
        option = BY_NAME.get("job-name" if keyword == "name" else keyword.replace("_", "-"))
        if option is None:
            raise UsageError(f"there is no job option {keyword!r}; `supple submit --help` lists them")
        if value is not None and value is not False:
            options[option.name] = option.read(_spelled(value, option.name))
    return options


def _spelled(value: object, name: str) -> str:
    if isinstance(value, range) and value:
        return f"{value[0]}-{value[-1]}:{value.step}"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if hasattr(value, "total_seconds"):
        return f"0:{-(-value.total_seconds() // 1):.0f}" if name == "time" else f"{value.total_seconds():f}"
    return str(getattr(value, "name", value) if isinstance(value, int) else value)


def overridden(weaker: Options, stronger: Options) -> Options:
    replaced = {name for group in _RIVALS if group & stronger.keys() for name in group}
    return {name: value for name, value in weaker.items() if name not in replaced} | stronger


def without_effect(options: Options) -> list[str]:
    return [f"--{name}" for name in options if not BY_NAME[name].help and name != "parsable"]


def help_rows() -> list[tuple[str, str]]:
    return [
        (
            f"{f'-{option.short}, ' if option.short else ''}--{option.name} {option.value}".rstrip(),
            option.help,
        )
        for option in TABLE
        if option.help
    ]
