"""What a driver tells the core, and what the core tells it back."""

from supple.core.job import Array, Job
from supple.core.machine import Node
from supple.core.request import Request

# These are not dataclasses, whose constructors are never compiled.


class Event:
    __slots__ = ()


class Schedule(Event):
    """Enforce the deadlines that have passed, then ask the policy for a plan and commit it."""


class Submit(Event):
    def __init__(
        self,
        request: Request,
        user: str = "",
        held: bool = False,
        array: Array | None = None,
        dependencies: list[tuple[str, Job]] | None = None,
        any_dependency: bool = False,
        habit: int = 0,
    ) -> None:
        self.request = request
        self.user = user
        self.held = held
        self.array = array
        self.dependencies = dependencies
        self.any_dependency = any_dependency
        self.habit = habit


class Split(Event):
    """Give one waiting task of an array a record of its own."""

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.index = index


class Hold(Event):
    def __init__(self, job: Job, held: bool) -> None:
        self.job = job
        self.held = held


class Cancel(Event):
    def __init__(self, job: Job, reason: str = "cancelled on request") -> None:
        self.job = job
        self.reason = reason


class Requeue(Event):
    """Stop a running job and queue it again, through no fault of its own."""

    def __init__(self, job: Job, reason: str) -> None:
        self.job = job
        self.reason = reason


class Shrink(Event):
    """A running job must do with its first units, since it has lost a node."""

    def __init__(self, job: Job, size: int, cause: str) -> None:
        self.job = job
        self.size = size
        self.cause = cause


class Ask(Event):
    """A request for a size, from the job itself or from outside. 0 leaves the size to the scheduler."""

    def __init__(self, job: Job, size: int, inside: bool) -> None:
        self.job = job
        self.size = size
        self.inside = inside


class Began(Event):
    """The job's program has really started, or started again. Its clock runs from `time`."""

    def __init__(self, job: Job, time: float) -> None:
        self.job = job
        self.time = time


class Settled(Event):
    """The job has done as its latest notice said, and nothing runs on the departing units."""

    def __init__(self, job: Job) -> None:
        self.job = job


class Reported(Event):
    """The job has done some work at a size. It may say how much is `left`, in the same unit."""

    def __init__(self, job: Job, size: int, work: float, seconds: float, left: float = -1.0) -> None:
        self.job = job
        self.size = size
        self.work = work
        self.seconds = seconds
        self.left = left


class UnitDone(Event):
    """One copy of a `workers` job has run out of work."""

    def __init__(self, job: Job, rank: int) -> None:
        self.job = job
        self.rank = rank


class Exited(Event):
    """The job's result is known, though some of its processes may remain."""

    def __init__(self, job: Job, exit_code: int | None, error: str = "", stopped: bool = False) -> None:
        self.job = job
        self.exit_code = exit_code
        self.error = error
        self.stopped = stopped  # it ended after being told to


class Ended(Event):
    """All of the job's processes are gone, since `time`."""

    def __init__(self, job: Job, time: float) -> None:
        self.job = job
        self.time = time


class NodeEvent(Event):
    """It takes the same time on a machine of any size, and leaves the machine stale."""


class NodeUp(NodeEvent):
    def __init__(self, name: str, cpus: int, memory: int, gpus: list[str]) -> None:
        self.name = name
        self.cpus = cpus
        self.memory = memory
        self.gpus = gpus


class Equip(NodeEvent):
    """What a node offers beyond amounts, and what has failed. Jobs that run there are left as they are."""

    def __init__(
        self,
        node: Node,
        features: frozenset[str],
        all_features: frozenset[str],
        gpu_types: list[str],
        near_cpus: int,
        fault: str,
        outages: dict[str, str] | None = None,
    ) -> None:
        self.node = node
        self.features = features
        self.all_features = all_features
        self.gpu_types = gpu_types
        self.near_cpus = near_cpus
        self.fault = fault
        self.outages = outages or {}


class NodeDown(NodeEvent):
    def __init__(self, node: Node, remove: bool = False) -> None:
        self.node = node
        self.remove = remove


class Drain(NodeEvent):
    def __init__(self, node: Node, reason: str | None) -> None:
        self.node = node
        self.reason = reason  # None resumes it


class Effect:
    """Each effect also means that the job's record has changed."""

    def __init__(self, job: Job) -> None:
        self.job = job


class Accepted(Effect):
    """A new job, or a task split from its array."""


class Changed(Effect):
    """Nothing to do but store it."""


class Start(Effect):
    """Run it on its allocation, and answer with Began."""


class Resize(Effect):
    """Deliver its notice, and answer with Settled."""


class Overdue(Effect):
    """Its notice's deadline has passed: end the departing units by force."""


class Stop(Effect):
    """End its processes, and answer with Ended."""


class Requeued(Effect):
    """It was preempted or lost a node, its processes are gone, and it is pending again."""


class Finished(Effect):
    """It has reached its last state, and the core has forgotten it."""
