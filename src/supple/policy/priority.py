"""Integrated priority: a job's age, plus weighted factors of the job, of the resources and of the service.

It is counted in days of waiting. Age has no cap, so a job that is older by the sum of the weights always goes first.
"""

from math import inf, log
from typing import Final

from supple.core.job import Job
from supple.core.state import State
from supple.core.terms import Terms
from supple.core.usage import DAY
from supple.policy.history import History
from supple.policy.stages import Factor

BREVITY: Final = "brevity"
SHARE: Final = "share"

E_FOLDS: Final = 24.0  # in the range of brevity
RUN_POWER: Final = 0.9
SIZE_POWER: Final = 0.2


class Expansion(Factor):
    """The part of its turnaround that is waiting, if it started now and ran to its limit."""

    def value(self, state: State, job: Job, now: float) -> float:
        waited = now - job.ready
        return waited / (waited + job.request.limit) if job.request.limit < inf and waited > 0 else 0.0


class Width(Factor):
    """Its part of the machine: wide jobs are the hardest to backfill."""

    def value(self, state: State, job: Job, now: float) -> float:
        return job.request.least_cpus / max(state.machine.cpus, 1)


class Fit(Factor):
    """1, unless it takes so much memory that it leaves CPUs unusable."""

    def value(self, state: State, job: Job, now: float) -> float:
        request, machine = job.request, state.machine
        memory = request.smallest * request.memory + request.min_nodes * request.node_memory
        return request.least_cpus * machine.memory / (memory * machine.cpus) if memory and machine.cpus else 1.0


class Service(Factor):
    def __init__(self, terms: Terms) -> None:
        self.levels = terms.levels

    def value(self, state: State, job: Job, now: float) -> float:
        return self.levels.get(job.request.service, 0.0)


class FairShare(Factor):
    def value(self, state: State, job: Job, now: float) -> float:
        return state.usage.fair_share(state.usage.holder_of(job), now) if state.usage else 0.0


class Flexibility(Factor):
    """How far below its preferred size it will go, unless its user has missed a deadline of late."""

    def value(self, state: State, job: Job, now: float) -> float:
        usage = state.usage
        if usage is None or not usage.is_flexible(job) or usage.holder_of(job).totals.forfeited_until > now:
            return 0.0
        return 1.0 - job.request.smallest / job.request.preferred


class Brevity(Factor):
    """What its waiting costs, against how long and how wide it will keep others waiting."""

    def __init__(self, history: History) -> None:
        self._history = history

    def value(self, state: State, job: Job, now: float) -> float:
        outlook, width = self._history.outlook(job), job.request.least_cpus / max(state.machine.cpus, 1)
        return 1.0 - (RUN_POWER * log(outlook.mean) + SIZE_POWER * log(width) - log(outlook.weight)) / E_FOLDS


class Term:
    def __init__(self, name: str, weight: float, factor: Factor) -> None:
        self.name = name
        self.weight = weight
        self.factor = factor

    def value(self, state: State, job: Job, now: float) -> float:
        value = self.factor.value(state, job, now)
        if value != value:
            raise ValueError(f"the factor {self.name} is not a number")
        return min(max(value, 0.0), 1.0)


class Priority:
    def __init__(self, terms: Terms, factors: dict[str, Factor], weights: dict[str, float]) -> None:
        self.terms = [Term(name, weights[name], factor) for name, factor in factors.items() if weights[name]]
        self.brevity = next((term for term in self.terms if term.name == BREVITY), None)
        self._others = [term for term in self.terms if term is not self.brevity]
        self._preempting = {name: service.level for name, service in terms.classes.items() if service.preempts}

    def standing(self, state: State, job: Job, now: float) -> float:
        """The days that the site's own rules give it: all but age and brevity."""
        days = 0.0
        for term in self._others:
            days += term.weight * term.value(state, job, now)
        return days

    def tier(self, job: Job) -> float:
        """A class that preempts goes before all others, or the jobs that it stops would start again at once."""
        return self._preempting.get(job.request.service, 0.0) if self._preempting else 0.0

    def explain(self, state: State, job: Job, now: float) -> list[tuple[str, float, float]]:
        """The name, value and weight of each term."""
        factors = [(term.name, term.value(state, job, now), term.weight) for term in self.terms]
        return [("age", (now - job.ready) / DAY, 1.0), *factors]
