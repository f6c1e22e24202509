"""EASY backfilling: the first job that cannot start gets a reservation, which later jobs may not delay."""

from math import inf

from supple.core.job import Job
from supple.core.machine import NOWHERE
from supple.core.plan import BUSY, RESERVED, UNAVAILABLE, Wait
from supple.policy.draft import Admission, Draft, Reservation
from supple.policy.space import Fence
from supple.policy.stages import Admit, Place, Size


class Easy(Admit):
    def __init__(self, place: Place, backfills: bool = True) -> None:
        self.place = place
        self.backfills = backfills  # otherwise no job passes one that waits

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        request = job.request
        units = size.at_start(draft, job, None)
        if not units:
            return self._block(draft, job)
        fence = None
        if draft.blocked:
            reservation = self._reservation(draft, draft.blocked)
            if not self.backfills:
                return Wait(RESERVED, [reservation.job], reservation.time)
            if not reservation.outlasts(draft.now + request.expected_run(units)):
                fence = reservation.spare
                fenced = size.at_start(draft, job, fence)
                if not fenced:
                    gap = max(reservation.time - draft.now, 0.0)
                    return Wait(RESERVED, [reservation.job], reservation.time, gap * request.slowest_pace(units))
                units = fenced
        size.provide(draft, job, units, fence)
        if draft.blocked:
            draft.sieve.cpus = draft.reach.cpus
        return None

    def estimate(self, draft: Draft, job: Job) -> Wait:
        reservation = self._reservation(draft, job) if job is draft.blocked else self._reserve(draft, job)
        if draft.blocked and job is not draft.blocked:
            first = self._reservation(draft, draft.blocked)
            end = reservation.time + job.request.expected_run(job.request.smallest)
            if not (self.backfills and (first.outlasts(end) or _fits(first.spare, job))):
                return Wait(BUSY, [*reservation.blockers, first.job])  # its turn comes after that job's
        return Wait(BUSY, reservation.blockers, reservation.time)

    def _block(self, draft: Draft, job: Job) -> Wait:
        if not draft.state.machine.usable_for(job.request):
            return Wait(UNAVAILABLE, [])  # a reservation would keep nodes idle to no end
        if draft.blocked is None:
            draft.blocked = job
            draft.sieve.cpus = draft.reach.cpus if self.backfills else 0
            if draft.state.flexible:  # growth depends on it too
                self._reservation(draft, job)
        return Wait(BUSY, [])

    def _reservation(self, draft: Draft, job: Job) -> Reservation:
        if draft.reservation is None:
            draft.reservation = self._reserve(draft, job)
        return draft.reservation

    def _reserve(self, draft: Draft, job: Job) -> Reservation:
        """Release jobs in the order of their ends, running and admitted ones together, until this one fits."""
        request, reach = job.request, draft.reach
        spare = Fence(reach.cpus, None if request.plain and draft.state.machine.pooled else reach.copy())
        running, ends = draft.ends.jobs, draft.ends.sorted_times
        admitted = sorted(draft.admitted, key=_end, reverse=True) if draft.admitted else draft.admitted
        blockers: list[Job] = []
        time, fits, position = inf, False, 0
        while admitted or position < len(running):
            is_running = position < len(running) and (not admitted or ends[position] <= admitted[-1].end)
            end = ends[position] if is_running else admitted[-1].end
            # Jobs with no limit do not end together: counting them all would let newcomers starve this one.
            if fits and (end > time or end == inf):
                break
            if is_running:
                other = running[position]
                position += 1
                _release(draft, spare, other)
            else:
                other = admitted[-1].job
                spare.move(other.request, admitted.pop().layout, NOWHERE)
            if not fits:
                blockers.append(other)
                time, fits = end, _fits(spare, job)
        if fits:
            self._set_aside(spare, job)
        return Reservation(job, max(time, draft.now), spare, blockers)

    def _set_aside(self, spare: Fence, job: Job) -> None:
        request = job.request
        if spare.space:
            # Were this place to move when others shrink, a job could be refused the room just made for it.
            rooms = spare.space.steady_rooms(request, request.smallest)
            spare.move(request, NOWHERE, self.place.choose(request, request.smallest, rooms))
        else:
            spare.cpus -= request.least_cpus


def _release(draft: Draft, spare: Fence, job: Job) -> None:
    """What comes back at a running job's end, beyond what shrinking could free at any time."""
    run = job.run
    assert run is not None
    if spare.space:
        spare.move(job.request, run.allocation.layout(draft.certain(job, run)), NOWHERE)
    else:
        spare.cpus += draft.certain(job, run) * job.request.cpus


def _fits(spare: Fence, job: Job) -> bool:
    size = job.request.smallest
    if spare.cpus < job.request.least_cpus:
        return False
    return spare.space is None or spare.space.capacity(job.request, size, NOWHERE, None) == size


def _end(admission: Admission) -> float:
    return admission.end
