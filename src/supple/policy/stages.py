"""The five kinds of stage that make up a policy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from supple.core.job import Job
from supple.core.machine import Layout
from supple.core.plan import Wait
from supple.core.request import Request
from supple.policy.draft import Draft
from supple.policy.space import Space


class Order(ABC):
    @abstractmethod
    def walk(self, draft: Draft, closed: set[Request]) -> Iterator[Job]:
        """The queue, most deserving first. Jobs whose request has been added to `closed` may be left out."""


class Limit(ABC):
    @abstractmethod
    def check(self, draft: Draft, job: Job) -> Wait | None:
        """Why the job may not start, however much is free."""


class Place(ABC):
    @abstractmethod
    def choose(self, request: Request, units: int, rooms: Layout) -> Layout:
        """Where to put `units`, given enough room on nodes that may be used together."""


class Size(ABC):
    @abstractmethod
    def at_start(self, draft: Draft, job: Job, fence: Space | None) -> int:
        """The size at which the job should start, or 0 if even shrinking others makes no room."""

    @abstractmethod
    def provide(self, draft: Draft, job: Job, size: int, fence: Space | None) -> None:
        """Start the job at that size, or have others make room for it."""

    @abstractmethod
    def adjust(self, draft: Draft) -> None:
        """Resize running jobs, after the queue has had its turn."""


class Admit(ABC):
    @abstractmethod
    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        """Have `size` provide for the job, or say why it waits."""

    @abstractmethod
    def estimate(self, draft: Draft, job: Job) -> Wait:
        """For a job that does not fit now: which jobs are in its way, and until when."""
