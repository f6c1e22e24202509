"""EASY backfilling: the first job that cannot start gets a reservation, which later jobs may not delay."""

from collections.abc import Iterable
from heapq import merge
from math import inf

from supple.core.job import Job
from supple.core.machine import Layout
from supple.core.plan import BUSY, RESERVED, UNAVAILABLE, Wait
from supple.policy.draft import Draft, Reservation, kept
from supple.policy.space import Space
from supple.policy.stages import Admit, Place, Size


class Easy(Admit):
    def __init__(self, place: Place) -> None:
        self.place = place

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        request, reservation = job.request, draft.reservation
        units = size.at_start(draft, job, None)
        if not units:
            return self._block(draft, job)
        fence = None
        if reservation and not reservation.outlasts(draft.now + request.longest_run(units)):
            fence = reservation.spare
            fenced = size.at_start(draft, job, fence)
            if not fenced:
                gap = max(reservation.time - draft.now, 0.0)
                pace = request.pace(request.smallest if request.malleable else units)
                return Wait(RESERVED, [reservation.job], reservation.time, gap * pace)
            units = fenced
        size.provide(draft, job, units, fence)
        return None

    def estimate(self, draft: Draft, job: Job) -> Wait:
        reservation = draft.reservation
        if reservation is None or reservation.job is not job:
            reservation = self._reserve(draft, job)
        return Wait(BUSY, reservation.blockers, reservation.time)

    def _block(self, draft: Draft, job: Job) -> Wait:
        if not draft.state.machine.usable_for(job.request):
            return Wait(UNAVAILABLE, [])  # a reservation would keep nodes idle to no end
        if draft.reservation:
            return Wait(BUSY, [])
        draft.reservation = self._reserve(draft, job)
        return self.estimate(draft, job)

    def _reserve(self, draft: Draft, job: Job) -> Reservation:
        """Release jobs in the order of their ends until this one fits."""
        request, size = job.request, job.request.smallest
        spare = draft.reach.copy()
        blockers: list[Job] = []
        time, fits = inf, False
        for end, other, layout in _releases(draft):
            # Jobs with no limit do not end together: counting them all would let newcomers starve this one.
            if fits and (end > time or end == inf):
                break
            spare.move(other.request, layout, {})
            if not fits:
                blockers.append(other)
                time, fits = end, _fits(spare, job)
        if fits:
            # Were this place to move when others shrink, a job could be refused the room just made for it.
            spare.move(request, {}, self.place.choose(request, size, spare.steady_rooms(request, size)))
        return Reservation(job, max(time, draft.now), spare, blockers)


def _fits(space: Space, job: Job) -> bool:
    size = job.request.smallest
    return space.cpus >= size * job.request.cpus and space.capacity(job.request, size, {}, None) == size


def _end(release: tuple[float, Job, Layout]) -> float:
    return release[0]


def _releases(draft: Draft) -> Iterable[tuple[float, Job, Layout]]:
    """What comes back at each job's latest end, beyond what shrinking could free at any time."""
    running = (
        (end, job, job.run.allocation.layout(kept(job, job.run)))
        for end, _, job in draft.state.timeline.entries
        if job.run
    )
    admitted = [
        (draft.now + job.request.longest_run(sum(layout.values())), job, layout) for job, layout in draft.admitted
    ]
    return merge(running, sorted(admitted, key=_end), key=_end)
