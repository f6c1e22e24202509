"""Gives free units to jobs that could use more."""

from mypy_extensions import mypyc_attr

from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout, size_of
from supple.policy.draft import Admission, Draft, joined
from supple.policy.stages import Place


@mypyc_attr(acyclic=True)
class Grower:
    """A job that could use more units: running, or starting in this plan."""

    __slots__ = ("ceiling", "held", "job", "more", "size", "waits")

    def __init__(self, job: Job, held: Layout, more: Layout, size: int, ceiling: int) -> None:
        self.job = job
        self.held = held
        self.more = more  # the plan's own entry, extended in place
        self.size = size
        self.ceiling = ceiling
        self.waits = False  # for units that are not free yet

    @property
    def layout(self) -> Layout:
        return joined(self.held, self.more) if self.more else self.held

    def units_towards(self, size: int) -> int:
        """How many units take it to the largest size that it can have, up to `size`."""
        reached = self.ceiling if size >= self.ceiling else self.job.request.at_most(size)
        return max(reached - self.size, 0)


def running_grower(job: Job, run: Run) -> Grower | None:
    ceiling = run.asked or (job.request.largest if job.request.malleable else 0)
    if run.allocation.size >= ceiling or run.notice or run.ending or not run.growable:
        return None
    return Grower(job, run.allocation.held, {}, run.allocation.size, ceiling)


def starting_grower(admission: Admission) -> Grower:
    grower = Grower(admission.job, NOWHERE, admission.layout, admission.size, admission.job.request.largest)
    grower.waits = not admission.starts
    return grower


def grow(draft: Draft, grower: Grower, size: int, place: Place) -> None:
    """Towards a size, as far as what is free allows."""
    job = grower.job
    wanted = grower.units_towards(min(size, grower.size + draft.free.cpus // job.request.cpus))
    if not wanted:
        return
    held = grower.layout
    if not draft.free.capacity(job.request, wanted, held, None):
        return
    rooms = draft.free.rooms(job.request, wanted, held, None)
    if units := grower.units_towards(grower.size + min(wanted, size_of(rooms))):
        layout = place.choose(job.request, units, rooms)
        draft.take(job, held, layout, None)
        grower.more.update(joined(grower.more, layout) if grower.more else layout)
        grower.size += units
        if job.run:
            draft.plan.grows[job] = grower.more
