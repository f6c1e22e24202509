"""Dynamic fairness (Prabhakaran and others, 2014): bounds the delay that a request for more causes to other users.

The first jobs of the queue are planned with and without the grant, by counts of CPUs.
"""

from math import inf
from typing import Final

from supple.core import terms
from supple.core.events import Effect, Finished, Resize, Start
from supple.core.job import Job
from supple.core.machine import size_of
from supple.core.queue import Sieve
from supple.policy.draft import Draft
from supple.policy.growth import Grower
from supple.policy.profile import Profile, committed
from supple.policy.stages import Limit, Order, Stage, focus, held_back

PLANNED_JOBS: Final = 5
MOST_LOOKED_AT: Final = 500


class Fairness(Stage):
    def __init__(self, bounds: terms.Fairness, undelayable: set[str], order: Order, limits: list[Limit]) -> None:
        self._job_bound: float = inf if bounds.job_delay_seconds is None else bounds.job_delay_seconds
        self._user_bound: float = inf if bounds.user_delay_seconds is None else bounds.user_delay_seconds
        self._interval: float = bounds.interval_seconds
        self._decay: float = bounds.decay
        self._undelayable = undelayable
        self._order = order
        self._limits = limits
        self._of_job: dict[Job, float] = {}
        self._of_user: dict[str, float] = {}
        self._period = 0  # the interval that those are of
        self._planned: dict[Job, dict[Job, float]] = {}  # what each grant in the last plan would cause
        self.caused = 0.0  # all the delays that have been accepted

    def grant(self, draft: Draft, grower: Grower, units: int) -> int:
        """The most of those units that the limits and the bounds allow. The delays count once it has them."""
        job, first = grower.job, self._first(draft)
        focus(draft, job, self._limits)
        trial, low, units = Trial(draft, job, first), 0, min(units, draft.ceiling // job.request.cpus)
        while low < units and trial.matters:
            middle = (low + units + 1) // 2
            if self._allows(trial.delays(middle), draft.now):
                low = middle
            else:
                units = middle - 1
                if self._user_bound < inf:
                    draft.wake_at((self._period + 1) * self._interval)
        units = grower.units_towards(grower.size + units)
        self._planned[job] = trial.delays(units) if trial.matters else {}
        return units

    def user_delay(self, user: str, now: float) -> float:
        period = int(now // self._interval)
        if period > self._period:
            kept = float(self._decay ** (period - self._period))
            self._of_user = {name: delay * kept for name, delay in self._of_user.items() if delay * kept > 1e-3}
            self._period = period
        return self._of_user.get(user, 0.0)

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects if self._planned or self._of_job else ():
            job = effect.job
            if isinstance(effect, Resize) and job.run and job.run.target == job.run.allocation.size:
                self._record(self._planned.pop(job, {}), now)
            elif isinstance(effect, (Start, Finished)):
                self._of_job.pop(job, None)
                self._planned.pop(job, None)

    def _record(self, delays: dict[Job, float], now: float) -> None:
        for job, delay in delays.items():
            if delay < inf:
                self._of_job[job] = self._of_job.get(job, 0.0) + delay
                total = self.user_delay(job.user, now) + delay
                self._of_user[job.user] = total
                self.caused += delay

    def _allows(self, delays: dict[Job, float], now: float) -> bool:
        totals: dict[str, float] = {}
        for job, delay in delays.items():
            total = totals[job.user] = totals.get(job.user, self.user_delay(job.user, now)) + delay
            too_long = self._of_job.get(job, 0.0) + delay > self._job_bound or total > self._user_bound
            if too_long or job.user in self._undelayable:
                return False
        return True

    def _first(self, draft: Draft) -> list[Job]:
        """Of the jobs that wait only for room."""
        admitted, first, sieve = {admission.job for admission in draft.admitted}, [], Sieve()
        for looked_at, job in enumerate(self._order.line(draft.state, draft.now, sieve)):
            if not draft.state.machine.usable_for(job.request) or held_back(draft, job, self._limits):
                sieve.closed.add(job.request)
            elif job not in admitted or job.waiting > draft.tasks.get(job, 1):
                first.append(job)
            if len(first) == PLANNED_JOBS or looked_at > len(admitted) + MOST_LOOKED_AT:
                break
        return first


class Trial:
    def __init__(self, draft: Draft, job: Job, first: list[Job]) -> None:
        self._draft = draft
        self._job = job
        self._first = first
        self.matters = any(other.user != job.user for other in first)
        self._profile = committed(draft) if self.matters else Profile()
        for other, layout in draft.plan.grows.items():
            if self.matters and not other.request.malleable:
                self._hold(self._profile, other, size_of(layout))
        self._without = self._starts(self._profile.copy()) if self.matters else []

    def delays(self, units: int) -> dict[Job, float]:
        """To other users' jobs, if the requester holds these units until its time limit."""
        profile = self._profile.copy()
        self._hold(profile, self._job, units)
        return {
            job: start - old
            for job, old, start in zip(self._first, self._without, self._starts(profile), strict=True)
            if start > old and job.user != self._job.user
        }

    def _hold(self, profile: Profile, job: Job, units: int) -> None:
        profile.book(self._draft.now, self._draft.ends.times[job], units * job.request.cpus)

    def _starts(self, profile: Profile) -> list[float]:
        return [profile.book_earliest(self._draft, job) for job in self._first]
