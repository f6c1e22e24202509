"""A plan in the making, with what would be left of the machine."""

from math import inf

from mypy_extensions import mypyc_attr

from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout, size_of
from supple.core.plan import Plan
from supple.core.queue import Sieve
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.space import Fence, Space


@mypyc_attr(acyclic=True)
class Reservation:
    """The time at which the first blocked job can start, and what it leaves spare then."""

    __slots__ = ("blockers", "job", "spare", "time")

    def __init__(self, job: Job, time: float, spare: Fence, blockers: list[Job]) -> None:
        self.job = job
        self.time = time
        self.spare = spare
        self.blockers = blockers

    def outlasts(self, end: float) -> bool:
        """Whether something that ends at `end` is certain to be gone in time."""
        return end <= self.time and end < inf


@mypyc_attr(acyclic=True)
class Admission:
    __slots__ = ("end", "job", "layout")

    def __init__(self, job: Job, layout: Layout, end: float) -> None:
        self.job = job
        self.layout = layout
        self.end = end


@mypyc_attr(acyclic=True)
class Draft:
    def __init__(self, state: State, ends: Timeline, now: float, reclaims: bool) -> None:
        self.state = state
        self.ends = ends  # of the running jobs, as the policy expects them
        self.now = now
        self.reclaims = reclaims  # whether admission counts on what malleable jobs could give up
        self.plan = Plan()
        self.sieve = Sieve()
        self.refused = 0  # different requests that have to wait for other jobs
        self.blocked: Job | None = None  # the first job that has to wait for others to end
        self.reservation: Reservation | None = None  # that job's, once a decision depends on it
        self.admitted: list[Admission] = []  # starting now, or once others have shrunk
        self.tasks: dict[Job, int] = {}  # how many of those belong to each array

        self.free = Space(state.machine)
        self.soon = self.free  # once the shrinks under way are done
        self.reach = self.free  # if every malleable job went down to its smallest size
        if state.flexible:
            self.soon, self.reach = self.free.copy(), self.free.copy()
            for job, run in state.flexible.items():
                allocation = run.allocation
                self.soon.move(job.request, allocation.held, allocation.layout(run.target))
                self.reach.move(job.request, allocation.held, allocation.layout(self.certain(job, run)))

    def target(self, job: Job, run: Run) -> int:
        """A running job's size under this plan, leaving growth aside."""
        shrink = self.plan.shrinks.get(job)
        return shrink[0] if shrink else run.target

    def certain(self, job: Job, run: Run) -> int:
        """The size that admission must expect a running job to hold until its end."""
        return kept(job, run) if self.reclaims else run.target

    def take(self, job: Job, held: Layout, more: Layout, fence: Fence | None) -> None:
        new = joined(held, more) if held else more
        self.free.move(job.request, held, new)
        if self.soon is not self.free:
            self.soon.move(job.request, held, new)
            self.reach.move(job.request, held, new)
        if fence:
            fence.move(job.request, held, new)

    def admit(self, job: Job, layout: Layout, fence: Fence | None) -> None:
        self.take(job, NOWHERE, layout, fence)
        self.admitted.append(Admission(job, layout, self.now + job.request.expected_run(size_of(layout))))
        array = job.parent or job
        if array.array:
            self.tasks[array] = self.tasks.get(array, 0) + 1


def kept(job: Job, run: Run) -> int:
    """The part of a running job's size that the scheduler cannot take."""
    return min(run.target, job.request.smallest) if job.request.malleable and not run.ending else run.target


def joined(held: Layout, more: Layout) -> Layout:
    return held | {node: held.get(node, 0) + units for node, units in more.items()}
