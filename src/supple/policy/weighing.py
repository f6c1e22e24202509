"""The order and the admission of `adaptive`: they take liberties with the queue, within each job's patience.

A job's urgency is what a second of its waiting costs. It grows with the wait.
"""

from collections.abc import Iterator
from math import exp, inf
from typing import Final

from supple.core.job import Job
from supple.core.machine import NOWHERE
from supple.core.plan import HEADROOM, Wait
from supple.core.queue import Sieve
from supple.core.usage import DAY
from supple.policy.backfill import Easy, kept_for
from supple.policy.demand import HOUR
from supple.policy.draft import Draft, Reservation
from supple.policy.experience import Experience
from supple.policy.headroom import Headroom
from supple.policy.priority import Priority
from supple.policy.ranking import Ranking
from supple.policy.space import Fence
from supple.policy.stages import Limit, Place, Size, focus, held_back

E_FOLDS_A_DAY: Final = 2.4  # of urgency
HOLD_SHARE: Final = 0.6  # of its patience, for which a job may wait beside free CPUs
MOST_LOOKED_AT: Final = 64


class OverdueFirst(Ranking):
    """By priority, but jobs whose patience is spent go first, in the order that they would have without brevity."""

    def __init__(self, priority: Priority, experience: Experience, limits: list[Limit]) -> None:
        super().__init__(priority)
        self.experience = experience
        self.limits = limits
        self.eldest: Job | None = None  # the first in that order that does not fit, or did not

    def walk(self, draft: Draft) -> Iterator[Job]:
        by_priority = super().walk(draft)
        if not draft.state.queue.lanes:
            return by_priority
        self.eldest = self._find_eldest(draft) if draft.state.queue.length > 1 else None
        return self._overdue_then(draft, by_priority)

    def is_overdue(self, job: Job, now: float) -> bool:
        return now - job.ready >= self.experience.patience(now)

    def standing(self, draft: Draft, job: Job) -> float:
        """In days, with its age."""
        rung = self.by_standing.rung_of.get(job.request)
        credit = rung.credit if rung else self.priority.standing(draft.state, job, draft.now)
        return (draft.now - job.ready) / DAY + credit

    def _overdue_then(self, draft: Draft, rest: Iterator[Job]) -> Iterator[Job]:
        done: set[Job] = set()
        for job in self.by_standing.walk(draft.sieve):
            if draft.blocked or not (self.is_overdue(job, draft.now) or self.priority.tier(job)):
                break
            done.add(job)
            yield job
        for job in rest:
            if job not in done:
                yield job

    def _find_eldest(self, draft: Draft) -> Job | None:
        sieve, reach = Sieve(), draft.reach
        for looked_at, job in enumerate(self.by_standing.walk(sieve)):
            request = job.request
            sieve.closed.add(request)
            if looked_at == MOST_LOOKED_AT:
                break
            try:
                wait = held_back(draft, job, self.limits)
            except Exception:  # the pass will meet it again, and hold the job
                continue
            fits = wait is not None or reach.capacity(request, request.smallest, NOWHERE, None) == request.smallest
            if (not fits or (wait is None and job is self.eldest)) and draft.state.machine.usable_for(request):
                return job
        return None


class Weighing(Easy):
    """As EASY, but a job may delay the reservation if it gains more than it is expected to cost.

    The eldest job that does not fit has a second reservation, at the end of its patience, which nothing may delay.
    """

    def __init__(self, place: Place, order: OverdueFirst, headroom: Headroom | None) -> None:
        super().__init__(place)
        self._order = order
        self._history = order.experience.history
        self._headroom = headroom

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        units = size.at_start(draft, job, None)
        if not units:
            return self.block(draft, job)
        request, fence = job.request, None
        end = draft.now + request.expected_run(units)
        guard = self._guard(draft, job)
        if guard and guard.outlasts(end):
            guard = None
        if guard:
            fence = guard.spare
            if not (fenced := size.at_start(draft, job, fence)):
                return kept_for(guard, draft, job, units)
            units, draft.ceiling = fenced, min(draft.ceiling, fence.cpus)
        if draft.blocked and not (reservation := self.reservation(draft, draft.blocked)).outlasts(end):
            if fenced := size.at_start(draft, job, reservation.spare):
                units, fence = fenced, reservation.spare
            elif not self._is_worth_delaying(draft, job, units, reservation):
                return kept_for(reservation, draft, job, units)
        if wait := self._hold(draft, job):
            return wait
        self._provide(draft, job, size, units, fence, guard)
        return None

    def _provide(
        self, draft: Draft, job: Job, size: Size, units: int, fence: Fence | None, guard: Reservation | None
    ) -> None:
        self.provide(draft, job, size, units, fence)
        if guard and guard.spare is not fence:
            guard.spare.add(-units * job.request.cpus)
        if job is self._order.eldest:
            self._order.eldest = None

    def _guard(self, draft: Draft, job: Job) -> Reservation | None:
        order, eldest = self._order, self._order.eldest
        if eldest is None or eldest is job or order.priority.tier(job) > order.priority.tier(eldest):
            return None
        if (order.standing(draft, job), eldest.turn) > (order.standing(draft, eldest), job.turn):
            return None
        if draft.guard is None:
            deadline = max(eldest.ready + order.experience.patience(draft.now), draft.now)
            focus(draft, eldest, order.limits)
            draft.guard = self.reserve(draft, eldest, deadline)
            focus(draft, job, order.limits)
        return draft.guard

    def _is_worth_delaying(self, draft: Draft, job: Job, units: int, reservation: Reservation) -> bool:
        first = reservation.job
        if self._order.is_overdue(first, draft.now) or self._order.priority.tier(first):
            return False
        gap, pace = reservation.time - draft.now, job.request.slowest_pace(units)
        if gap == inf:
            return True
        delay = self._history.outlook(job).overrun(gap * pace) / pace
        gain = gap + self._history.outlook(first).mean
        return delay * self._urgency(draft, first) <= gain * self._urgency(draft, job)

    def _hold(self, draft: Draft, job: Job) -> Wait | None:
        until = job.ready + HOLD_SHARE * self._order.experience.patience(draft.now)
        if self._headroom is None or draft.now >= until or self._order.priority.tier(job):
            return None
        if not self._headroom.is_needed(draft, job, self._history.outlook(job).mean, self._urgency(draft, job)):
            return None
        draft.wake_at(min(until, (draft.now // HOUR + 1) * HOUR))
        return Wait(HEADROOM, [], until)

    def _urgency(self, draft: Draft, job: Job) -> float:
        return self._history.outlook(job).weight * exp(min(self._order.standing(draft, job) * E_FOLDS_A_DAY, 300.0))
