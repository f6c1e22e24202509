"""Takes units back from malleable jobs, and no more than are needed."""

from heapq import heapify, heappop, heappush

from supple.core.job import Job, Run
from supple.core.machine import Layout, Node
from supple.core.plan import SHRINKING, Wait
from supple.policy.draft import Draft, joined
from supple.policy.space import Fence, Space, Tally
from supple.policy.stages import Place


class Donor:
    __slots__ = ("floor", "job", "run", "size", "steps")

    def __init__(self, job: Job, run: Run, size: int, floor: int) -> None:
        self.job = job
        self.run = run
        self.size = size
        self.floor = floor
        self.steps: list[int] = []  # the sizes that it has come down from

    def move(self, space: Space, size: int) -> None:
        space.resize(self.run.allocation, self.size, size)
        self.size = size

    def step(self, space: Space, cpus: int) -> list[Node]:
        """Down by up to so many CPUs, but within one node if its sizes allow. Returns the nodes that gain."""
        request, layout = self.job.request, self.run.allocation.layout
        before = layout(self.size)
        units = min(max(cpus // request.cpus, 1), self.run.allocation.last_units(self.size))
        self.steps.append(self.size)
        self.move(space, max(request.at_most(self.size - units), self.floor))
        after = layout(self.size)
        return [node for node, held in before.items() if after.get(node, 0) < held]

    def __lt__(self, other: "Donor") -> bool:
        return self._rank() < other._rank()

    def _rank(self) -> tuple[bool, int, int]:
        """The largest gives first, but a job that asked for its size gives last."""
        return self.run.asked > 0, -self.size * self.job.request.cpus, -self.job.number


def space_without(draft: Draft, donors: list[Donor]) -> Space:
    """What would be free if each donor went down to its floor."""
    space = draft.soon.copy()
    for donor in donors:
        space.resize(donor.run.allocation, donor.size, donor.floor)
    return space


def recall(
    draft: Draft, job: Job, units: int, held: Layout, fence: Fence | None, donors: list[Donor], place: Place
) -> Layout:
    """Plan shrinks until `units` more of the job fit, and return where. The donors must have enough."""
    request, space = job.request, draft.soon.copy()
    giving = list(donors)
    draft.effort += len(donors)
    heapify(giving)
    tally = Tally(request, space, held, fence)
    while tally.total < units or space.capacity(request, units, held, fence) < units:
        donor = heappop(giving)
        draft.effort += 1
        for node in donor.step(space, (units - tally.total) * request.cpus):
            tally.update(node)
        if donor.size > donor.floor:
            heappush(giving, donor)
    layout = place.choose(request, units, space.rooms(request, units, held, fence))
    space.move(request, held, joined(held, layout))
    for donor in sorted([donor for donor in donors if donor.steps], reverse=True):
        _undo_needless_steps(donor, space, layout, request.gpu_type)
        if donor.steps:
            draft.soon.resize(donor.run.allocation, donor.steps[0], donor.size)
            draft.plan.shrinks[donor.job] = (donor.size, making_room_for(job))
    return layout


def repay(draft: Draft, job: Job, run: Run, floor: int) -> None:
    """Shrink a job, at most to `floor`, while more CPUs are promised than are coming free."""
    request, size = job.request, draft.target(job, run)
    while draft.soon.cpus < 0 and size > floor and draft.cpus_between(job, run, floor, size):
        smaller = max(request.at_most(size + draft.soon.cpus // request.cpus), floor)
        draft.soon.cpus += draft.cpus_between(job, run, smaller, size)
        size = smaller
        draft.plan.shrinks[job] = (size, making_room_for(_first_claimant(draft)))


def await_room(draft: Draft, job: Job) -> None:
    if draft.making_room is None:
        draft.making_room = Wait(SHRINKING, [])
    draft.plan.waits[job] = draft.making_room


def describe_room(draft: Draft, wait: Wait) -> None:
    """Who is giving way, and by when."""
    wait.until = draft.now
    for job in [*draft.state.unsettled, *[job for job in draft.plan.shrinks if job not in draft.state.unsettled]]:
        if (run := job.run) and draft.target(job, run) < run.allocation.size:
            wait.jobs.append(job)
            wait.until = max(wait.until, run.notice.deadline if run.notice else draft.now + job.request.grace)


def making_room_for(job: Job) -> str:
    return f"making room for job {job.id}"


def _first_claimant(draft: Draft) -> Job:
    return next(job for job, wait in draft.plan.waits.items() if wait is draft.making_room)


def _undo_needless_steps(donor: Donor, space: Space, layout: Layout, gpu_type: str) -> None:
    """A step may have freed the wrong node or the wrong resource."""
    while donor.steps:
        size = donor.size
        donor.move(space, donor.steps[-1])
        for node in donor.run.allocation.layout(donor.size):
            free = space.free(node)
            lacking = node in layout and (free.cpus < space.withheld.get(node, 0) or free.gpus_of(gpu_type) < 0)
            if free.overdrawn or lacking:
                donor.move(space, size)
                return
        donor.steps.pop()
