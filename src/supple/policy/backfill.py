"""EASY backfilling: the first job that cannot start gets a reservation, which later jobs may not delay."""

from math import inf

from supple.core.job import Job
from supple.core.machine import NOWHERE, Layout, Node, Resources
from supple.core.plan import BUSY, RESERVED, UNAVAILABLE, Wait
from supple.core.queue import ANY
from supple.policy.draft import Admission, Draft, Reservation
from supple.policy.profile import Profile, committed
from supple.policy.space import Fence, Tally
from supple.policy.stages import Admit, Place, Size


class Easy(Admit):
    def __init__(self, place: Place, backfills: bool = True) -> None:
        self.place = place
        self.backfills = backfills  # otherwise no job passes one that waits

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        units = size.at_start(draft, job, None)
        if not units:
            return self.block(draft, job)
        fence = None
        if draft.blocked:
            reservation = self.reservation(draft, draft.blocked)
            if not self.backfills:
                return Wait(RESERVED, [reservation.job], reservation.time)
            if not reservation.outlasts(draft.now + job.request.expected_run(units)):
                fence = reservation.spare
                fenced = size.at_start(draft, job, fence)
                if not fenced:
                    return kept_for(reservation, draft, job, units)
                units = fenced
        self.provide(draft, job, size, units, fence)
        return None

    def estimate(self, draft: Draft, job: Job) -> Wait:
        reservation = self.reservation(draft, job) if job is draft.blocked else self.reserve(draft, job, draft.now)
        if draft.blocked and job is not draft.blocked:
            first = self.reservation(draft, draft.blocked)
            end = reservation.time + job.request.expected_run(job.request.smallest)
            if not (self.backfills and (first.outlasts(end) or _fits(first.spare, job))):
                return Wait(BUSY, [*reservation.blockers, first.job])  # its turn comes after that job's
        return Wait(BUSY, reservation.blockers, reservation.time)

    def provide(self, draft: Draft, job: Job, size: Size, units: int, fence: Fence | None) -> None:
        size.provide(draft, job, units, fence)
        if draft.blocked:
            draft.sieve.cpus = draft.reach.cpus

    def block(self, draft: Draft, job: Job) -> Wait:
        if not draft.state.machine.usable_for(job.request):
            return Wait(UNAVAILABLE, [])  # a reservation would keep nodes idle to no end
        if draft.blocked is None:
            draft.blocked = job
            draft.sieve.cpus = draft.reach.cpus if self.backfills else 0
            if draft.withheld:  # what is withheld is known only while it is the job in hand
                self.reservation(draft, job, in_hand=True)
        return Wait(BUSY, [])

    def reservation(self, draft: Draft, job: Job, in_hand: bool = False) -> Reservation:
        if draft.reservation is None:
            others = draft.withheld.copy() if draft.withheld and not in_hand else None
            if others:
                draft.withheld.clear()
            draft.reservation = self.reserve(draft, job, draft.now)
            if others:
                draft.withheld.update(others)
        return draft.reservation

    def reserve(self, draft: Draft, job: Job, earliest: float) -> Reservation:
        """Release jobs in the order of their ends, running and admitted ones together, until this one fits."""
        reach = draft.reach
        spare = Fence(reach.cpus, None if reach.counts(job.request, None) else reach.copy())
        running, ends = draft.ends.jobs, draft.ends.sorted_times
        admitted = sorted(draft.admitted, key=_end, reverse=True) if draft.admitted else draft.admitted
        blockers: list[Job] = []
        tally = Tally(job.request, spare.space, NOWHERE, None) if spare.space else None
        fits = _fits(spare, job)
        time, position = earliest if fits else inf, 0
        while admitted or position < len(running):
            is_running = position < len(running) and (not admitted or ends[position] <= admitted[-1].end)
            end = ends[position] if is_running else admitted[-1].end
            # Jobs with no limit do not end together: counting them all would let newcomers starve this one.
            if fits and (end > time or end == inf):
                break
            if is_running:
                other = running[position]
                position += 1
                layout = _release(draft, spare, other)
            else:
                other, layout = admitted[-1].job, admitted[-1].layout
                _withdraw(spare, admitted.pop())
            if not fits:
                blockers.append(other)
                time = max(end, earliest)
                if tally:
                    for node in layout:
                        tally.update(node)
                fits = (tally is None or tally.total >= job.request.smallest) and _fits(spare, job)
        if fits:
            self._set_aside(draft, spare, job)
        return Reservation(job, time, spare, blockers)

    def _set_aside(self, draft: Draft, spare: Fence, job: Job) -> None:
        request = job.request
        if spare.space:
            # Were this place to move when others shrink, a job could be refused the room just made for it.
            rooms = spare.space.steady_rooms(request)
            layout = self.place.choose(request, request.smallest, rooms)
            spare.move(request, NOWHERE, layout)
            for node in layout if request.gpu_type else NOWHERE:
                if node.mixed and _is_exposed(draft, node, request.gpu_type, spare.space.free(node)):
                    spare.space.guard(node, request.gpu_type)
        else:
            spare.cpus -= request.least_cpus


class Deep(Easy):
    """Several waiting jobs have reservations. Those after the first are counts of CPUs."""

    def __init__(self, place: Place, depth: int) -> None:
        super().__init__(place)
        self.depth = depth
        self.booked: list[tuple[Job, float]] = []  # in the pass under way, with their starts
        self._profile = Profile()

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        request, now = job.request, draft.now
        if draft.blocked is None:
            self.booked = []
        end = now + request.expected_run(request.smallest)
        spare = draft.state.machine.cpus - self._profile.most_booked(now, end) if len(self.booked) > 1 else ANY
        if spare < request.least_cpus <= draft.reach.cpus:
            wait: Wait | None = Wait(RESERVED, [other for other, _ in self.booked], self.booked[-1][1])
        else:
            draft.ceiling = min(draft.ceiling, spare)
            wait = super().consider(draft, job, size)
        if wait is None and self.booked:
            self._profile.book(now, draft.admitted[-1].end, draft.admitted[-1].size * request.cpus)
        elif wait and wait.kind != UNAVAILABLE and len(self.booked) < self.depth:
            if not self.booked:
                self._profile = committed(draft)
            self.booked.append((job, self._profile.book_earliest(draft, job)))
        if self.booked:
            draft.sieve.cpus = draft.reach.cpus if len(self.booked) >= self.depth else ANY
        return wait

    def looks_on(self, draft: Draft) -> bool:
        return 0 < len(self.booked) < self.depth


def kept_for(reservation: Reservation, draft: Draft, job: Job, units: int) -> Wait:
    gap = max(reservation.time - draft.now, 0.0)
    return Wait(RESERVED, [reservation.job], reservation.time, gap * job.request.slowest_pace(units))


def _release(draft: Draft, spare: Fence, job: Job) -> Layout:
    if spare.space and job.run:
        size = draft.certain(job, job.run)
        spare.space.resize(job.run.allocation, size, 0)
        spare.cpus = spare.space.cpus
        return job.run.allocation.layout(size)
    spare.cpus += draft.returned(job)
    return NOWHERE


def _is_exposed(draft: Draft, node: Node, gpu_type: str, spare: Resources) -> bool:
    """Whether a job that starts now, or once others have shrunk, could take more of the type than is spare."""
    if node.free.gpus_of(gpu_type) > spare.gpus_of(gpu_type):
        return True
    return any(job.request.gpus_for(run.allocation.held.get(node, 0)) for job, run in draft.state.giving.items())


def _withdraw(spare: Fence, admission: Admission) -> None:
    if admission.layout:
        spare.move(admission.job.request, admission.layout, NOWHERE)
    else:
        spare.add(admission.size * admission.job.request.cpus)


def _fits(spare: Fence, job: Job) -> bool:
    size = job.request.smallest
    if spare.cpus < job.request.least_cpus:
        return False
    return spare.space is None or spare.space.capacity(job.request, size, NOWHERE, None) == size


def _end(admission: Admission) -> float:
    return admission.end
