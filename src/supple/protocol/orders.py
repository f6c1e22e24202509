"""Between the controller, agents and keepers. Every message is safe to repeat."""

from msgspec import Struct

Key = tuple[int, int]  # a job's number, and the serial of one launch of it


class Launch(Struct, tag=True, array_like=True, gc=False):
    key: Key
    command: list[bytes]
    script: bytes
    workdir: bytes
    environment: bytes  # as submitted
    variables: bytes  # set by Supple; both are NAME=value, joined by NUL
    output: bytes
    error: bytes
    truncate: list[bytes]  # those of the two files to empty first
    umask: int
    checkpoints: bytes
    grace: float
    announce: bool  # report the start as well as the end


class Stop(Struct, tag=True, array_like=True, gc=False):
    """Signal every process of a launch, and kill those that remain after `seconds`."""

    key: Key
    signal: int
    seconds: float
    alone: bool = False  # signal only its first process


class Forget(Struct, tag=True, array_like=True, gc=False):
    """The launch's end is on the controller's disk."""

    key: Key


class Leave(Struct, tag=True, array_like=True):
    reason: str


Order = Launch | Stop | Forget | Leave


class Report(Struct, tag=True, gc=False, omit_defaults=True):
    """The state of a launch. It has ended only when all of its processes have."""

    key: Key
    started: float = 0.0
    ended: float = 0.0
    exit_code: int | None = None
    stopped: bool = False  # it was still running when it was told to stop
    error: str = ""
    fatal: bool = False  # running it again here would not help


class Hello(Struct, tag=True):
    """An agent's first message on each connection."""

    name: str
    cpus: int
    memory: int
    gpus: list[str]
    pid: int
    # While this stays the same, a launch that is not among the reports has never been started.
    identity: str
    reports: list[Report]
