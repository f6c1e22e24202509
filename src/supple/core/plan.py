"""What a policy proposes, and the checks that protect the machine from any policy."""

from abc import ABC, abstractmethod
from math import inf
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.events import Effect
from supple.core.job import Job
from supple.core.machine import NOWHERE, Layout, room, size_of
from supple.core.request import Request
from supple.core.state import State

BUSY: Final = "busy"  # running jobs hold what it needs
RESERVED: Final = "reserved"  # what it needs is free, but kept for an earlier job
SHRINKING: Final = "shrinking"  # other jobs are making room for it
PREEMPTING: Final = "preempting"  # other jobs are being stopped for it
THROTTLED: Final = "throttled"
LIMITED: Final = "limit"  # a rule of the site's keeps it back, whatever is free
HEADROOM: Final = "headroom"  # what it needs is free, but left for the short jobs that are expected
UNAVAILABLE: Final = "unavailable"  # the usable nodes could not hold it even when empty


@mypyc_attr(acyclic=True)
class Wait:
    """Why a job waits, as recorded by the stage that decided so."""

    __slots__ = ("jobs", "kind", "limit", "message", "until")

    def __init__(self, kind: str, jobs: list[Job], until: float = inf, limit: float = 0.0, message: str = "") -> None:
        self.kind = kind
        self.jobs = jobs  # those that it waits for
        self.until = until
        self.limit = limit  # the longest time limit with which it would start now
        self.message = message  # a sentence for `why`, from a stage that has its own reason


@mypyc_attr(acyclic=True)
class Plan:
    __slots__ = ("faults", "grows", "limited_users", "requeues", "shrinks", "starts", "waits", "wake")

    def __init__(self) -> None:
        self.starts: list[tuple[Job, Layout]] = []  # an array stands once for each task
        self.grows: dict[Job, Layout] = {}  # the units to add
        self.shrinks: dict[Job, tuple[int, str]] = {}  # the new size, and the cause
        self.requeues: dict[Job, str] | None = None  # running jobs to stop and queue again, and the cause
        self.waits: dict[Job, Wait] = {}
        self.limited_users: set[str] | None = None  # none of their jobs may start
        self.faults: dict[Job, str] = {}  # jobs on which the policy raised
        self.wake = inf  # when it wants another pass, even if nothing happens


@mypyc_attr(allow_interpreted_subclasses=True)
class Planner(ABC):
    @abstractmethod
    def plan(self, state: State, now: float) -> Plan:
        """Propose what to do now, leaving the state as it is."""

    def foresee(self, request: Request, user: str, habit: int) -> Request:
        """The request of an arriving job, with the run time that is expected of it."""
        return request

    def heeds(self, state: State, job: Job) -> bool:
        """Whether the arrival of this job calls for a pass."""
        return True

    def learn(self, effects: list[Effect], now: float) -> None:  # noqa: B027 - most planners remember nothing
        """Hear of what has happened."""


def start_problem(state: State, job: Job, layout: Layout) -> str:
    """What is wrong with starting the job there, or an empty string."""
    if not job.queued:
        return "it is not waiting to start"
    array = (job.parent or job).array
    if array and array.throttle and array.running >= array.throttle:
        return f"its array allows only {array.throttle} tasks at once"
    if len(layout) < job.request.min_nodes:
        return f"it needs {job.request.min_nodes} nodes, not {len(layout)}"
    size = size_of(layout)
    if not size or job.request.at_most(size) != size:
        return f"{size} is not one of its sizes"
    return _layout_problem(job, NOWHERE, layout)


def grow_problem(job: Job, layout: Layout) -> str:
    run = job.run
    if run is None or run.notice or run.ending or not run.growable:
        return "it cannot grow now"
    size = run.allocation.size + size_of(layout)
    ceiling = run.asked or (job.request.largest if job.request.malleable else 0)
    if not layout or size > ceiling or (size != run.asked and job.request.at_most(size) != size):
        return f"it did not ask for size {size}"
    return _layout_problem(job, run.allocation.held, layout)


def shrink_problem(job: Job, size: int) -> str:
    if job.run is None or job.run.ending or not job.request.malleable:
        return "it cannot be shrunk"
    if not 0 < size < job.run.target or job.request.at_most(size) != size:
        return f"it cannot shrink from {job.run.target} to {size}"
    return ""


def requeue_problem(job: Job) -> str:
    return "" if job.run and not job.run.ending and job.request.requeue else "it cannot be requeued"


def _layout_problem(job: Job, held: Layout, layout: Layout) -> str:
    for node, units in layout.items():
        if not node.usable or not 0 < units <= room(job.request, node, node.free, held.get(node, 0)):
            return f"{node.name} has no room for {units} units"
    if len(held) + sum(1 for node in layout if node not in held) > job.request.max_nodes:
        return f"it may use at most {job.request.max_nodes} nodes"
    return ""
