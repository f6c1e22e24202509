"""What clients ask of the controller, and its answers. Text that need not be UTF-8 travels as bytes."""

import os
from typing import Annotated

from msgspec import Meta, Raw, Struct, msgpack

from supple.core.errors import SuppleError
from supple.core.spec import Spec

_encode = msgpack.Encoder().encode


class Program(Struct, omit_defaults=True, gc=False):
    """How to run a job. It is also stored, so a field's name and meaning must not change."""

    name: bytes
    command: list[bytes]  # with a script, its path and its arguments
    workdir: bytes
    output: bytes = b""  # file name patterns
    error: bytes = b""
    forward: bool = False  # in place of `output`, it goes to the submitter
    append: bool = False
    signal: int = 15
    signal_alone: bool = False  # it goes to the command, and not to what that has started
    umask: int = 0o022
    tasks: int = 0  # Slurm tasks in each unit; 0 if the job named no count
    each: bool = False  # the command runs once for each task
    label: bool = False
    bind: bool = True  # each task to its own CPUs
    mail_types: tuple[str, ...] = ()
    mail_user: str = ""


class Call(Struct, tag=True):
    pass


class Command(Call):
    """Changes the cluster. Answered once the change is on disk."""


class Submit(Command, omit_defaults=True):
    token: bytes  # random; lets a retry find the job that the first try may have made
    request: Spec
    program: Program
    environment: bytes  # NAME=value, joined by NUL
    script: bytes = b""
    retry: bool = False
    held: bool = False
    indices: list[tuple[int, int, int]] = []  # start, stop, step
    throttle: int = 0
    dependencies: list[tuple[str, str]] = []  # kind, id
    any_dependency: bool = False


class Cancel(Command):
    id: str


class Hold(Command):
    id: str
    held: bool


class Resize(Command):
    id: str
    size: int
    inside: bool
    secret: str = ""  # here and below: shows that the call comes from inside that job


class Acknowledge(Command):
    id: str
    serial: int
    secret: str = ""


class StartWorker(Command):
    id: str
    rank: int
    command: list[bytes]
    token: bytes  # random; a retry must not run a short worker again
    secret: str = ""


class Progress(Command):
    id: str
    progress: float
    secret: str = ""


class Drain(Command):
    nodes: list[str]
    reason: str | None


class Remove(Command):
    nodes: list[str]


class Down(Command):
    cancel: bool


class Question(Call):
    """Changes nothing. Some are answered only when the answer exists."""


class Show(Question):
    id: str


class Wait(Question):
    id: str


class Why(Question):
    id: str


class Outputs(Question):
    id: str


class Read(Question):
    """Answered with a job's forwarded output when there is some, and with none when the job has ended."""

    id: str
    token: bytes  # of its submission
    # The last chunk of each launch that has been written out. None asks for nothing, and shows that the reader lives.
    taken: list[tuple[tuple[int, int], int]] | None


class Watch(Question):
    """Answered when the job's latest notice is newer than `seen`."""

    id: str
    seen: int


class Granted(Question):
    """Answered when the job's request for a size has been given all that it will get for now."""

    id: str


class WaitWorker(Question):
    id: str
    rank: int


class ListJobs(Question):
    after: Annotated[int, Meta(ge=0, le=2**62)]
    ended: bool


class Status(Question):
    pass


class Nodes(Question):
    pass


class Usage(Question):
    pass


class Inventory(Question):
    pass


class Unused(Question):
    """Which job options mean nothing on this cluster."""


class Adopt(Question):
    """Work under these settings from now on. They lie in a file of their own, so the store does not change."""

    settings: bytes  # packed, so that other commands need not import their type


class Rekey(Question):
    """Answered with the path of the join file."""

    rotate: bool
    revoke: bool  # all keys but the latest


class Reply(Struct):
    status: int  # 0, or the exit status of an error whose message is the value
    value: Raw


def reply(value: object) -> Reply:
    if isinstance(value, SuppleError):
        return Reply(value.exit_status, Raw(_encode(os.fsencode(str(value)))))
    return Reply(0, Raw(_encode(value)))


def refusal(reason: str) -> Reply:
    return reply(SuppleError(reason))


class SizeChange(Struct, gc=False):
    time: float
    size: int
    cause: str


class JobInfo(Struct, gc=False):
    id: str
    name: str
    user: str
    state: str
    reason: str
    size: int
    hosts: tuple[str, ...]
    exit_code: int | None
    restarts: int
    submitted: float
    started: float | None
    ended: float | None
    sizes: list[SizeChange]
    requested: str  # the sizes that it allows
    elastic: str | None
    time_limit_s: float | None
    progress: float | None
    tasks: dict[str, int] | None  # of an array, by state
    unit_cpus: int


class JobDetails(JobInfo):
    command: list[str]
    workdir: str
    cpus: int  # what it holds now
    gpus: list[str]
    account: str
    qos: str
    partition: str
    billed_cpu_s: float
    forfeited: bool  # it missed a deadline to shrink, and pays in full
    speeds: dict[int, float]  # progress each second, by size
    resize_cost_s: float | None


class Page(Struct):
    json: bytes  # of a list of JobInfo, so that a command can print it without decoding it
    after: int  # for the next page; 0 after the last


class SizeInfo(Struct):
    serial: int
    size: int
    hosts: list[str]
    cause: str
    deadline: float | None
    asked: int
    malleable: bool


class Amounts(Struct):
    cpus: int
    memory_mib: int
    gpus: int


class Factor(Struct):
    name: str
    value: float
    weight: float
    days: float


class Explanation(Struct):
    id: str
    state: str
    reason: str
    message: str
    waiting_helps: bool
    advice: str = ""
    until: float | None = None
    jobs: list[str] = []
    nodes: list[str] = []
    start_now_limit_s: int | None = None
    start_now_size: int | None = None
    needs: Amounts | None = None
    free: Amounts | None = None
    expected_start: float | None = None
    estimate: str = ""  # how that was reached, or why there is none
    priority: float | None = None  # in days of waiting
    factors: list[Factor] = []


class NodeInfo(Struct):
    name: str
    state: str
    cpus: int
    agent_pid: int | None
    free_cpus: int
    memory_mib: int
    free_memory_mib: int
    gpus: list[str]
    free_gpus: list[str]
    reason: str
    gpu_types: list[str] = []
    features: list[str] = []
    enforces: list[str] = []
    joined: bool = False  # it is on another machine
    relay: str | None = None  # the node through which the controller reaches it


class ClusterInfo(Struct):
    controller_pid: int
    nodes: int
    cpus: int
    pending: int
    running: int
    free_cpus: int
    gpus: int
    nodes_down: int
    problem: str
    policy: str
    version: str = ""
    listening: str = ""
    multi_user: bool = False


class UsageInfo(Struct):
    account: str
    user: str | None  # None in an account's own row
    parent: str
    share: float
    recent_use: float
    fair_share: float
    ended_jobs: int
    firm_cpu_s: float
    revocable_cpu_s: float
    billed_cpu_s: float
    no_credit_until: float | None
