"""What the controller tells agents, and what they tell it. Every message is safe to repeat.

A keeper outlives an upgrade of its agent. So Stop, Leave and Report, which pass between the two, may only gain fields.
"""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from supple.protocol.hardware import Hardware
from supple.protocol.output import Key as Key
from supple.protocol.output import Output as Output
from supple.protocol.settings import Hooks

PROLOG, EPILOG = "prolog", "epilog"
LEASE_SHARE = 0.9  # an agent's lease is this much of the controller's, which leaves time to kill

NodeName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}\Z")]
Time = Annotated[float, Meta(ge=0, le=1e11)]


class Needs(Struct, array_like=True, gc=False):
    cpus: int  # these three for each unit
    memory: int
    gpus: int
    node_memory: int


class Files(Struct, array_like=True, gc=False):
    output: bytes  # either is empty if it is forwarded
    error: bytes
    truncate: list[bytes]  # those of the two to empty first


class Launch(Struct, array_like=True, gc=False):
    """What the tasks of a job have in common. It crosses each link once, however many nodes lie behind it."""

    job: int
    user: str  # empty for the agent's own
    command: list[bytes]
    script: bytes  # these two are digests of blobs
    environment: bytes
    variables: bytes  # set by Supple; NAME=value, joined by NUL
    workdir: bytes
    umask: int
    checkpoints: bytes
    grace: float
    needs: Needs
    slices: int  # each task is bound to one of so many slices of its unit; with 0, to all of the job's CPUs
    announce: bool  # report the start as well as the end
    fenced: bool  # it may be run again elsewhere, so it must die with its node's lease
    lines: bool  # output that passes through a keeper goes on in whole lines
    label: int  # the width of the task's number before each line; 0 for none
    window: int  # the bytes that a task may forward before they are taken
    spans: bool  # tasks on other hosts may write to the same files
    files: Files


class Task(Struct, array_like=True, gc=False):
    serial: int
    rank: int  # of its unit
    number: int  # among the job's tasks
    local: int  # among those on its node
    gpus: list[str]
    files: Files | None  # if they are not the launch's


class Order(Struct, tag=True, array_like=True, gc=False):
    pass


class Share(Order):
    """What a job now holds on the node."""

    job: int
    ranks: list[int]
    gpus: list[str]  # those for the node as a whole, then those of each rank


class Place(Order):
    """Start these tasks of the launch that comes with it."""

    share: Share
    position: int  # of the node among the job's
    cpus: int
    tasks: list[Task]


class Hook(Order):
    """Run the prolog or the epilog, as a launch."""

    key: Key
    name: str
    variables: bytes


class Stop(Order):
    """Signal every process of a launch, and kill those that remain after `seconds`."""

    key: Key
    signal: int
    seconds: float
    alone: bool = False  # signal only its first process


class Forget(Order):
    """The launch's end is on the controller's disk."""

    key: Key
    tidy: bool = False  # so is its job's; remove the checkpoint directory if it is empty


class Taken(Order):
    """A launch's output has been written out, up to this chunk."""

    key: Key
    number: int


class Rules(Order):
    """The answer to Hello, sent again when the settings change."""

    adopt_seconds: float
    lease_seconds: float
    multi_user: bool
    confine: bool
    bind: bool | None
    hooks: Hooks


class Answer(Order):
    client: int
    reply: Raw


class Dismiss(Order):
    """Give up this link, and join again."""

    reason: str


class Leave(Order):
    reason: str


AnyOrder = Place | Hook | Share | Stop | Forget | Taken | Rules | Answer | Dismiss | Leave


class Report(Struct, tag=True, gc=False, omit_defaults=True):
    """The state of a launch. It has ended only when all of its processes have."""

    key: Key
    started: Time = 0.0
    ended: Time = 0.0
    exit_code: int | None = None
    stopped: bool = False  # it was still running when it was told to stop
    error: str = ""
    fatal: bool = False  # running it again here would not help
    lost: bool = False  # the node is to blame, and another may do
    untaken: int = 0  # its last chunk of output, if it has ended before that was taken


class Hello(Struct, tag=True):
    """An agent's first message on each link."""

    name: NodeName
    hardware: Hardware
    pid: int
    # While this stays the same, a launch that is not among the reports has never been started.
    identity: str
    attempt: float  # rises with each link, so that a Hello which was held up on an older one shows
    reports: list[Report]
    joined: bool  # it came by the network, and not from `supple up`
    privileged: bool
    parent: str  # the agent that relays for it
    clock: Time  # its time of day
    health: str | None  # see Health; None before the first check


class Health(Struct, tag=True):
    problem: str  # empty if the check has passed


class Enforced(Struct, tag=True):
    """What the node holds its jobs to."""

    controls: list[str]


class Request(Struct, tag=True):
    """A call from a client on the agent's host."""

    client: int
    user: str  # according to the kernel; empty for the agent's own
    call: bytes  # packed, so that nothing in it can upset a relay


class Hangup(Struct, tag=True):
    client: int


News = Hello | Report | Output | Health | Enforced | Request | Hangup
