"""The kinds of stage that make up a policy. A site's own stages subclass these."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator

from mypy_extensions import mypyc_attr

from supple.core.events import Effect
from supple.core.job import Job
from supple.core.machine import Layout
from supple.core.plan import Wait
from supple.core.queue import ANY, Sieve
from supple.core.request import Request
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.draft import Draft
from supple.policy.space import Fence


@mypyc_attr(allow_interpreted_subclasses=True)
class Stage(ABC):  # noqa: B024 - each kind has its own abstract methods
    def learn(self, effects: list[Effect], now: float) -> None:  # noqa: B027
        """Hear of what has happened. After a restart, it hears that each job was accepted, and perhaps started."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Forecast(Stage):
    """How long jobs are expected to run. This one takes them at their time limits."""

    def foresee(self, request: Request, user: str) -> Request:
        """The request of an arriving job, with its estimate."""
        return request

    def ends(self, state: State, now: float) -> Timeline:
        """The running jobs, by when they are expected to end."""
        return state.timeline


@mypyc_attr(allow_interpreted_subclasses=True)
class Factor(Stage):
    """One term of a job's priority."""

    @abstractmethod
    def value(self, state: State, job: Job, now: float) -> float:
        """From 0 to 1. Its weight says how many days of waiting a 1 is worth."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Order(Stage):
    def is_idle(self, state: State, now: float) -> bool:
        """Whether it is certain that a pass would change nothing. It is asked before every pass."""
        return not state.flexible and not state.queue.has_one_within(state.machine.free_cpus)

    @abstractmethod
    def walk(self, draft: Draft) -> Iterator[Job]:
        """The queue, most deserving first. Jobs that the draft's sieve stops may be left out."""

    def finish(self, draft: Draft) -> None:
        """The walk of a real pass is over, perhaps before its end."""

    def line(self, state: State, now: float, sieve: Sieve) -> Iterator[Job]:
        """The whole queue, as it stands outside a pass."""
        return state.queue.walk(sieve)


@mypyc_attr(allow_interpreted_subclasses=True)
class Limit(Stage):
    def narrow(self, draft: Draft, job: Job) -> None:
        """Before a job starts or grows, lower the draft's `ceiling` or add to what it has `withheld`."""

    @abstractmethod
    def check(self, draft: Draft, job: Job) -> Wait | None:
        """Why the job may not start, however much is free."""

    def remark(self, draft: Draft, job: Job) -> str:
        """For `why`: how it has narrowed what the job may take."""
        return ""


@mypyc_attr(allow_interpreted_subclasses=True)
class Place(Stage):
    @abstractmethod
    def choose(self, request: Request, units: int, rooms: Layout) -> Layout:
        """Where to put `units`, given enough room on nodes that may be used together."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Size(Stage):
    def reclaims(self) -> bool:
        """Whether a job is admitted on what malleable jobs could give up, and not only on what is free."""
        return True

    @abstractmethod
    def at_start(self, draft: Draft, job: Job, fence: Fence | None) -> int:
        """The size at which the job should start, or 0 if even shrinking others makes no room."""

    @abstractmethod
    def provide(self, draft: Draft, job: Job, size: int, fence: Fence | None) -> None:
        """Start the job at that size, or have others make room for it."""

    @abstractmethod
    def adjust(self, draft: Draft) -> None:
        """Resize running jobs, after the queue has had its turn."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Admit(Stage):
    @abstractmethod
    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        """Have `size` provide for the job, or say why it waits."""

    @abstractmethod
    def estimate(self, draft: Draft, job: Job) -> Wait:
        """For a job that does not fit now: which jobs are in its way, and until when."""

    def looks_on(self, draft: Draft) -> bool:
        """Whether it also wants to see the jobs that are just like one that has to wait."""
        return False

    def needs_no_room(self, job: Job) -> bool:
        """Whether it could do something for the job even on a full machine."""
        return False


def focus(draft: Draft, job: Job, limits: list[Limit]) -> None:
    """Make this the job in hand."""
    draft.ceiling = ANY
    if draft.withheld:
        draft.withheld.clear()
    for limit in limits:
        limit.narrow(draft, job)


def held_back(draft: Draft, job: Job, limits: list[Limit]) -> Wait | None:
    """Make this the job in hand, and say which limit keeps it from starting."""
    focus(draft, job, limits)
    for limit in limits:
        if wait := limit.check(draft, job):
            return wait
    return None


def fault(error: Exception) -> str:
    """With the place at which it was raised."""
    from traceback import extract_tb

    frames = extract_tb(error.__traceback__)
    return f"{error!r} at {os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}" if frames else repr(error)
