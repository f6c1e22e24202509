"""What a submission may hold. The controller checks it again, since a client may be any user's program."""

from functools import lru_cache

from supple.core.errors import UsageError
from supple.core.spec import MANAGED, MAX_LISTED_SIZES, MAX_SCRIPT_BYTES, WORKERS, Spec
from supple.protocol.calls import Submit

MAX_AMOUNT = 2**40
MAX_NAME_BYTES = 1024
MAX_PATH_BYTES = 4095
MAX_COMMAND_BYTES = 2 << 20  # with the environment; Linux allows no more under its default stack limit
MAX_DEPENDENCY_BYTES = 1 << 20


def check_submission(call: Submit) -> None:
    program, spec = call.program, call.request
    _check_request(spec)
    paths = (program.workdir, program.output, program.error)
    _at_most("the job's name takes", len(program.name), MAX_NAME_BYTES)
    _at_most(
        "the command and environment take", len(call.environment) + len(b" ".join(program.command)), MAX_COMMAND_BYTES
    )
    _at_most("a path takes", max(map(len, paths)), MAX_PATH_BYTES)
    _at_most("the script takes", len(call.script), MAX_SCRIPT_BYTES)
    _at_most(
        "the token and mail options take",
        len(call.token) + len(",".join((program.mail_user, *program.mail_types))),
        4096,
    )
    if call.dependencies:
        _at_most("the dependencies take", len(",".join(map(":".join, call.dependencies))), MAX_DEPENDENCY_BYTES)
    if not program.command or b"\0" in b"".join((program.name, *paths, *program.command)):
        raise UsageError("the job needs a command, and neither that nor its name or paths may hold NUL")
    if not (0 < program.signal <= 64 and 0 <= program.umask <= 0o777 and 0 <= program.tasks <= spec.cpus):
        raise UsageError("the job's signal, umask or count of tasks is out of range")
    if program.each and spec.mode in (WORKERS, MANAGED):
        raise UsageError(f"--each is for rigid jobs and restart mode; {spec.mode} mode has its own way to start tasks")


@lru_cache(maxsize=256)
def _check_request(spec: Spec) -> None:
    if len(spec.choices) > MAX_LISTED_SIZES or list(spec.choices) != sorted(set(spec.choices)):
        raise UsageError(f"a list of sizes must ascend, and may hold at most {MAX_LISTED_SIZES}")
    spec.check()
    if max(spec.cpus, spec.memory, spec.gpus, spec.node_memory, spec.node_gpus, spec.grace) > MAX_AMOUNT:
        raise UsageError(f"the job's CPUs, MiB of memory, GPUs and grace may each be at most {MAX_AMOUNT}")
    names = (*spec.only, *spec.exclude, spec.service, spec.account, spec.partition, spec.reservation)
    _at_most("the names of nodes and terms take", len(",".join(names)), MAX_COMMAND_BYTES)


def _at_most(what: str, size: int, most: int) -> None:
    if size > most:
        raise UsageError(f"{what} {size} bytes, and the limit is {most}")
