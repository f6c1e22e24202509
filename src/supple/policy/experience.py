"""All that a policy learns from the jobs that have run. None of it is stored: a restart reads the last jobs again."""

from typing import Final

from supple.core.events import Effect, Finished, Start
from supple.core.job import Job
from supple.core.usage import DAY
from supple.policy.demand import Demand
from supple.policy.history import History, Odometer
from supple.policy.stages import Stage

PATIENCE: Final = 0.85
HALF_LIFE: Final = 360 * DAY  # of the record


class Experience(Stage):
    def __init__(self) -> None:
        self.history = History()
        self.demand = Demand()
        self.resize_costs: dict[str, float] = {}  # by mode
        self._record = 0.0  # the longest wait or run
        self._record_time = 0.0

    def copy(self) -> "Experience":
        twin = Experience()
        twin.history, twin.demand, twin.resize_costs = self.history.copy(), self.demand.copy(), dict(self.resize_costs)
        twin._record, twin._record_time = self._record, self._record_time
        return twin

    def patience(self, now: float) -> float:
        """For how long a job may be kept waiting for the good of others.

        Order of arrival would also have made some job wait about as long as the longest wait or run so far.
        Staying below that keeps the longest wait near it, on any scale of time.
        """
        return PATIENCE * self._faded(now)

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            if isinstance(effect, Finished):
                self.add(effect.job)
            elif isinstance(effect, Start) and len(effect.job.sizes) == 1:
                self._note(effect.job.sizes[0][0] - effect.job.ready, now)

    def add(self, job: Job) -> None:
        """A job that has ended."""
        if job.sizes and job.ended is not None and job.started is not None:
            seconds, waited = Odometer().read(job, job.ended), job.sizes[0][0] - job.ready
            self.history.add(job, seconds)
            self.demand.add(job, waited, seconds)
            self._note(max(waited, seconds), job.ended)
            if job.measures and job.measures.cost >= 0:
                usual = self.resize_costs.get(job.request.mode, job.measures.cost)
                self.resize_costs[job.request.mode] = 0.8 * usual + 0.2 * job.measures.cost

    def _note(self, seconds: float, now: float) -> None:
        if seconds > self._faded(now):
            self._record, self._record_time = seconds, now

    def _faded(self, now: float) -> float:
        return self._record / (1.0 + max(now - self._record_time, 0.0) / HALF_LIFE)
