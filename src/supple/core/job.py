"""A job's life: pending -> running -> completed, failed, cancelled or timeout; or if preempted, pending again."""

from __future__ import annotations

from math import inf
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.allocation import Allocation
from supple.core.bill import Bill
from supple.core.measures import Measures
from supple.core.request import Request
from supple.core.spec import SINGLETON

PENDING: Final = "pending"
RUNNING: Final = "running"
COMPLETED: Final = "completed"
FAILED: Final = "failed"
CANCELLED: Final = "cancelled"
TIMEOUT: Final = "timeout"

TURN_BITS: Final = 32  # an array's tasks that have a record of their own go just before the rest of it


class Notice:
    """A resize that the job has been told of and has not finished."""

    __slots__ = ("cause", "deadline", "size", "was_seen")

    def __init__(self, size: int, cause: str, deadline: float) -> None:
        self.size = size
        self.cause = cause
        self.deadline = deadline  # infinite once it has been missed
        self.was_seen = False  # by a later pass, which may have put something off for it


class Array:
    """The tasks of an array. They stay ranges of indices until one needs a record of its own."""

    __slots__ = ("active", "indices", "outcomes", "running", "throttle", "total", "unsplit", "waiting")

    def __init__(self, indices: list[range], throttle: int) -> None:
        self.indices = indices
        self.throttle = throttle  # 0 for none
        self.total = sum(map(len, indices))
        self.unsplit = list(indices)
        self.waiting = self.total  # the number of indices in `unsplit`
        self.active: dict[int, Job] = {}  # split off and not ended, by index
        self.running = 0
        self.outcomes: dict[str, int] = {}

    def waits(self, index: int) -> bool:
        return any(index in part for part in self.unsplit)

    def take(self, index: int) -> None:
        for position, part in enumerate(self.unsplit):
            if index in part:
                at = part.index(index)
                self.unsplit[position : position + 1] = [rest for rest in (part[:at], part[at + 1 :]) if rest]
                self.waiting -= 1
                return

    def count(self, state: str, tasks: int) -> None:
        self.outcomes[state] = self.outcomes.get(state, 0) + tasks


@mypyc_attr(acyclic=True)
class Run:
    """The part of a job that exists only while it runs."""

    __slots__ = (
        "allocation",
        "asked",
        "asking",
        "clock_since",
        "clock_used",
        "ending",
        "growable",
        "notice",
        "notices",
        "pace",
        "paused",
    )

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.notice: Notice | None = None
        self.notices = 0  # how many it has had; an acknowledgement names the one that it answers
        self.asked = 0  # the size requested by the job or its user, or 0
        self.asking = False  # that request awaits its answer
        self.growable = True
        self.ending = ""  # the state that it will have once its processes are gone
        self.paused = inf  # since when it has had no process, between two runs in restart mode
        self.pace = 1.0
        self.clock_used = 0.0
        self.clock_since = inf  # infinite while the clock is paused

    @property
    def target(self) -> int:
        """Its size once the resize under way is done."""
        return self.notice.size if self.notice else self.allocation.size

    def clock(self, now: float) -> float:
        """Seconds of its limit used so far."""
        return self.clock_used + max(now - self.clock_since, 0.0) * self.pace


class Job:
    __slots__ = (
        "any_dependency",
        "array",
        "array_number",
        "bill",
        "dependencies",
        "ended",
        "exit_code",
        "habit",
        "held",
        "hosts",
        "index",
        "measures",
        "number",
        "parent",
        "queued",
        "ready",
        "reason",
        "request",
        "run",
        "sizes",
        "started",
        "state",
        "submitted",
        "turn",
        "user",
    )

    def __init__(self, number: int, request: Request, submitted: float, user: str = "") -> None:
        self.number = number  # unique, also among the tasks of arrays
        self.array_number = 0  # for a task
        self.turn = number << TURN_BITS  # its place in the order of arrival
        self.request = request
        self.user = user
        self.habit = 0  # the same for those of a user's jobs that run the same program
        self.queued = False
        self.state = PENDING
        self.reason = ""
        self.submitted = submitted
        self.ready = submitted  # since when no hold or dependency has kept it from the queue
        self.started: float | None = None
        self.ended: float | None = None
        self.exit_code: int | None = None
        self.held = False
        self.dependencies: set[tuple[str, Job]] | None = None  # those not yet met
        self.any_dependency = False  # one is enough
        self.array: Array | None = None
        self.parent: Job | None = None
        self.index: int | None = None
        self.run: Run | None = None
        self.sizes: list[tuple[float, int, str]] = []  # time, size, cause
        self.hosts: tuple[str, ...] = ()
        self.measures: Measures | None = None
        self.bill: Bill | None = None

    def make_task(self, array_number: int, index: int) -> None:
        self.array_number, self.index = array_number, index
        self.turn = ((array_number - 1) << TURN_BITS) + 1 + index

    @property
    def id(self) -> str:
        return str(self.number) if self.index is None else f"{self.array_number}_{self.index}"

    @property
    def waiting(self) -> int:
        """How many jobs this record stands for that have yet to start."""
        return self.array.waiting if self.array else int(self.state == PENDING)

    @property
    def eligible(self) -> bool:
        return self.waiting > 0 and not self.held and not self.dependencies

    def meets(self, kind: str) -> bool | None:
        """Whether a dependency of this kind on the job is met; None while it may go either way."""
        if kind == "after":
            unstarted = self.waiting or (self.array and len(self.array.active) > self.array.running)
            return None if unstarted else True
        if self.ended is None:
            return None
        return kind in ("afterany", SINGLETON) or (kind == "afterok") == (self.state == COMPLETED)
