"""Gives free units to jobs that could use more."""

from supple.core.job import Job, Run
from supple.core.machine import Layout, size_of
from supple.policy.draft import Draft, joined
from supple.policy.space import Fence, within
from supple.policy.stages import Place


class Grower:
    """A job that could use more units: running, or starting in this plan."""

    __slots__ = ("ceiling", "held", "job", "more", "size")

    def __init__(self, job: Job, held: Layout, more: Layout, ceiling: int) -> None:
        self.job = job
        self.held = held
        self.more = more  # the plan's own entry, extended in place
        self.size = size_of(held) + size_of(more)
        self.ceiling = ceiling

    @property
    def cpus(self) -> int:
        return self.size * self.job.request.cpus

    def units_towards(self, size: int) -> int:
        """How many units take it to the largest size that it can have, up to `size`."""
        reached = self.ceiling if size >= self.ceiling else self.job.request.at_most(size)
        return max(reached - self.size, 0)


def running_grower(job: Job, run: Run) -> Grower | None:
    ceiling = run.asked or (job.request.largest if job.request.malleable else 0)
    if run.allocation.size >= ceiling or run.notice or run.ending or not run.growable:
        return None
    return Grower(job, run.allocation.held, {}, ceiling)


def starting_growers(draft: Draft) -> list[Grower]:
    return [Grower(job, {}, layout, job.request.largest) for job, layout in draft.plan.starts if job.request.malleable]


def grow(draft: Draft, grower: Grower, size: int, place: Place) -> None:
    """Towards a size, as far as what is free allows."""
    job, wanted = grower.job, grower.units_towards(size)
    if not wanted or draft.free.cpus < job.request.cpus:
        return
    held, fence = joined(grower.held, grower.more), fence_for(draft, job)
    rooms = draft.free.rooms(job.request, wanted, held, fence)
    if units := grower.units_towards(grower.size + min(within(fence, job.request, wanted), size_of(rooms))):
        layout = place.choose(job.request, units, rooms)
        draft.take(job, held, layout, fence)
        grower.more.update(joined(grower.more, layout))
        grower.size += units


def fence_for(draft: Draft, job: Job) -> Fence | None:
    """Units that cannot be taken back must not delay the reservation."""
    reservation = draft.reservation
    if reservation is None or job.request.malleable or reservation.outlasts(draft.ends.times[job]):
        return None
    return reservation.spare
