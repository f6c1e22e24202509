"""A plan in the making, with what would be left of the machine."""

from math import inf
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout, Node
from supple.core.plan import Plan, Wait
from supple.core.queue import ANY, Sieve
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.space import Fence, Space, kept

MOST_EFFORT: Final = 3000


@mypyc_attr(acyclic=True)
class Reservation:
    """The time at which a blocked job can start, and what it leaves spare then."""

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
    __slots__ = ("end", "job", "layout", "size", "starts")

    def __init__(self, job: Job, size: int, layout: Layout, end: float, starts: bool) -> None:
        self.job = job
        self.size = size
        self.layout = layout  # empty if it is promised only a count of CPUs
        self.end = end
        self.starts = starts  # now, and not once others have shrunk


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
        self.effort = 0  # steps that making room has taken
        self.blocked: Job | None = None  # the first job that has to wait for others to end
        self.reservation: Reservation | None = None  # that job's, once a decision depends on it
        self.guard: Reservation | None = None  # a second one, for the job that has waited longest
        self.returns: list[int] | None = None  # the CPUs that have come back by each of the ends
        self.admitted: list[Admission] = []  # starting now, or once others have shrunk
        self.tasks: dict[Job, int] = {}  # how many of those belong to each array
        self.making_room: Wait | None = None  # shared by all the jobs for which others are to shrink
        self.claimed: list[Job] = []  # each start for which others are being stopped

        # What the limits leave to the job in hand.
        self.ceiling = ANY  # CPUs that it may add for good
        self.withheld: dict[Node, int] = {}

        self.free = Space(state.machine, self.withheld)
        self.soon = self.free  # once the shrinks under way are done
        self.reach = self.free  # if every malleable job went down to its smallest size
        if state.flexible:
            self._expect_shrinks()

    @property
    def preempting(self) -> Job | None:
        """The first job for which others are being stopped."""
        return self.claimed[0] if self.claimed else None

    @property
    def is_spent(self) -> bool:
        """A burst of claims is served over several passes, each of which follows the shrinks of the last."""
        return self.effort > MOST_EFFORT and bool(self.plan.shrinks)

    def target(self, job: Job, run: Run) -> int:
        """A running job's size under this plan, leaving growth aside."""
        shrink = self.plan.shrinks.get(job) if self.plan.shrinks else None
        return shrink[0] if shrink else run.target

    def certain(self, job: Job, run: Run) -> int:
        """The size that admission must expect a running job to hold until its end."""
        return kept(job, run) if self.reclaims else run.target

    def cpus_between(self, job: Job, run: Run, low: int, high: int) -> int:
        """What others gain if a running job goes from the one size down to the other."""
        machine, allocation = self.state.machine, run.allocation
        return (allocation.usable(machine, high) - allocation.usable(machine, low)) * job.request.cpus

    def returned(self, job: Job) -> int:
        """The CPUs that come back at a running job's end, beyond what shrinking could free at any time."""
        run = job.run
        assert run is not None
        return run.allocation.usable(self.state.machine, self.certain(job, run)) * job.request.cpus

    def take(self, job: Job, held: Layout, more: Layout, fence: Fence | None) -> None:
        new = joined(held, more) if held else more
        self.free.move(job.request, held, new)
        if self.soon is not self.free:
            self.soon.move(job.request, held, new)
            self.reach.move(job.request, held, new)
        if fence:
            fence.move(job.request, held, new)

    def promise(self, cpus: int, fence: Fence | None) -> None:
        """Set aside CPUs that are not free yet, wherever they come free."""
        self.soon.cpus -= cpus
        self.reach.cpus -= cpus
        self.free.cpus = max(min(self.free.cpus, self.soon.cpus), 0)
        if fence:
            fence.add(-cpus)

    def admit(self, job: Job, size: int, layout: Layout, fence: Fence | None, starts: bool) -> None:
        if starts:
            self.plan.starts.append((job, layout))
        if layout:
            self.take(job, NOWHERE, layout, fence)
        else:
            self.promise(size * job.request.cpus, fence)
        self.admitted.append(Admission(job, size, layout, self.now + job.request.expected_run(size), starts))
        self._count_task(job)

    def claim(self, job: Job) -> None:
        self.claimed.append(job)
        self._count_task(job)

    def _count_task(self, job: Job) -> None:
        array = job.parent or job
        if array.array:
            self.tasks[array] = self.tasks.get(array, 0) + 1

    def wake_at(self, time: float) -> None:
        self.plan.wake = min(self.plan.wake, time)

    def _expect_shrinks(self) -> None:
        state, leaving, revocable = self.state, 0, 0
        for job, run in state.giving.items():
            size = run.allocation.size
            if run.notice:
                leaving += self.cpus_between(job, run, run.target, size)
            revocable += self.cpus_between(job, run, self.certain(job, run), size)
        self.soon, self.reach = Space(state.machine, self.withheld), Space(state.machine, self.withheld)
        self.soon.expect(leaving, state.unsettled, False)
        self.reach.expect(revocable, state.giving, self.reclaims)


def joined(held: Layout, more: Layout) -> Layout:
    return held | {node: held.get(node, 0) + units for node, units in more.items()}
