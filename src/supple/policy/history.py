"""Predicts how long a job will run, as a distribution: a mean would hide the jobs that fail at once.

The evidence is the last runs of the same user and program, the more so the more recent and alike they are,
and beside them all runs that had a similar time limit. Times are seconds at the preferred size.
"""

from math import inf, log
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.job import Job
from supple.core.measures import serial_share, speedup
from supple.core.request import Request
from supple.core.spec import RESTART

SHORTEST: Final = 10.0  # as in the bounded slowdown, shorter runs count as this
STEP: Final = 1.7  # from one bin to the next
BINS: Final = 24
MIDDLES: Final = [SHORTEST * STEP**position for position in range(BINS)]
HALF_STEP: Final = 1.3
USUAL_BINS: Final = 18  # with no limit and no evidence, a job may run for up to a day

RUNS_KEPT: Final = 24
OTHER_LIMIT: Final = 0.2  # what a run counts for if its request differed
OTHER_SIZE: Final = 0.4
EVERYONE: Final = 1.0  # what all users' runs count for together, beside 1 for the user's last
PER_SECOND: Final = 0.002  # a job's wait also counts by itself, as if it ran for 500 s
MOST_HABITS: Final = 10_000
OUTLOOKS_KEPT: Final = 16


def bin_of(seconds: float) -> int:
    return BINS - 1 if seconds == inf else min(int(log(max(seconds, SHORTEST) / SHORTEST) / log(STEP) + 0.5), BINS - 1)


def weight_of(seconds: float) -> float:
    """What one second of waiting costs a job that runs so long: its slowdown, and the wait itself."""
    return 1.0 / max(seconds, SHORTEST) + PER_SECOND


@mypyc_attr(acyclic=True)
class Outlook:
    """The chance that a job's run time falls into each bin, up to that of its limit."""

    __slots__ = ("chances", "is_blind", "limit", "mean", "total", "weight")

    def __init__(self, chances: list[float], total: float, limit: float, is_blind: bool) -> None:
        self.chances = chances
        self.total = total  # of those
        self.is_blind = is_blind  # there is neither a limit nor an earlier run to go by
        self.limit = limit
        self.mean = 0.0
        self.weight = 0.0
        for position, chance in enumerate(chances):
            seconds = min(MIDDLES[position], limit)
            self.mean += chance * seconds
            self.weight += chance * weight_of(seconds)
        self.mean /= total
        self.weight /= total

    def overrun(self, seconds: float) -> float:
        """By how much it is expected to outlast so many."""
        late = 0.0
        for position, chance in enumerate(self.chances):
            late += chance * max(min(MIDDLES[position], self.limit) - seconds, 0.0)
        return late / self.total

    def mean_beyond(self, first: int) -> float:
        """Its mean, once it has outlived the bins before this one."""
        total = weighted = 0.0
        last = len(self.chances) - 1
        for position in range(min(first, last), last + 1):
            chance = self.chances[position] + 1e-9
            total += chance
            weighted += chance * min(MIDDLES[position] * (HALF_STEP if position in (first, last) else 1.0), self.limit)
        return weighted / total


@mypyc_attr(acyclic=True)
class Past:
    __slots__ = ("bin", "cpus", "limit", "seconds")

    def __init__(self, request: Request, seconds: float) -> None:
        self.cpus = request.preferred * request.cpus
        self.limit = request.limit
        self.seconds = seconds
        self.bin = bin_of(seconds)


@mypyc_attr(acyclic=True)
class Habit:
    __slots__ = ("outlooks", "runs")

    def __init__(self) -> None:
        self.runs: list[Past] = []  # the latest first
        self.outlooks: dict[Request, Outlook] = {}


class History:
    def __init__(self) -> None:
        self._habits: dict[tuple[str, int], Habit] = {}
        self._by_limit = [
            [int(position < USUAL_BINS or top < BINS - 1) for position in range(top + 1)] for top in range(BINS)
        ]
        self._totals = [sum(counts) for counts in self._by_limit]

    def copy(self) -> "History":
        twin = History()
        twin._by_limit, twin._totals = [list(counts) for counts in self._by_limit], list(self._totals)
        for key, habit in self._habits.items():
            twin._habits[key] = Habit()
            twin._habits[key].runs = list(habit.runs)
        return twin

    def add(self, job: Job, seconds: float) -> None:
        habit, past, top = self._habit(job), Past(job.request, seconds), bin_of(job.request.limit)
        habit.runs.insert(0, past)
        if len(habit.runs) > RUNS_KEPT:
            habit.runs.pop()
        habit.outlooks.clear()
        self._by_limit[top][min(past.bin, top)] += 1
        self._totals[top] += 1

    def outlook(self, job: Job) -> Outlook:
        habit = self._habit(job)
        outlook = habit.outlooks.get(job.request)
        if outlook is None:
            if len(habit.outlooks) >= OUTLOOKS_KEPT:
                habit.outlooks.clear()
            outlook = habit.outlooks[job.request] = self._predict(job.request, habit.runs)
        return outlook

    def usual(self, job: Job) -> list[float]:
        """The run times of its kind of job, in ascending order: those most like it, if there are any."""
        request, runs = job.request, self._habit(job).runs
        alike = [past for past in runs if past.limit == request.limit]
        same = [past for past in alike if past.cpus == request.preferred * request.cpus]
        return sorted([past.seconds for past in same or alike])

    def _habit(self, job: Job) -> Habit:
        habit = self._habits.get((job.user, job.habit))
        if habit is None:
            if len(self._habits) >= MOST_HABITS:
                self._habits = dict(list(self._habits.items())[MOST_HABITS // 2 :])
            habit = self._habits[job.user, job.habit] = Habit()
        return habit

    def _predict(self, request: Request, runs: list[Past]) -> Outlook:
        top, cpus = bin_of(request.limit), request.preferred * request.cpus
        each, total = EVERYONE / self._totals[top], EVERYONE
        weights = [each * count for count in self._by_limit[top]]
        for age, past in enumerate(runs):
            weight = (1.0 if past.limit == request.limit else OTHER_LIMIT) / (age + 1)
            weight *= 1.0 if past.cpus == cpus else OTHER_SIZE
            weights[min(past.bin, top)] += weight
            total += weight
        return Outlook(weights, total, request.limit, request.limit == inf and not runs)


@mypyc_attr(acyclic=True)
class Odometer:
    """How much work a job has done, by the sizes that it has had and by how it is thought to scale."""

    __slots__ = ("_seen", "_since", "_speed", "_work")

    def __init__(self) -> None:
        self._seen = 0
        self._since = 0.0
        self._speed = 0.0
        self._work = 0.0

    def read(self, job: Job, now: float) -> float:
        while self._seen < len(job.sizes):
            time, size, _ = job.sizes[self._seen]
            restarts = self._speed > 0 and job.request.mode == RESTART
            self._work = self._work + self._speed * max(time - self._since, 0.0) if size else 0.0
            self._since = time + (max(job.measures.cost, 0.0) if restarts and job.measures else 0.0)
            self._speed = speed(job, size)
            self._seen += 1
        return self._work + self._speed * max(now - self._since, 0.0)


def speed(job: Job, size: int) -> float:
    """As a multiple of that at its preferred size."""
    preferred = job.request.preferred
    if size == preferred or not size:
        return 1.0 if size else 0.0
    serial = serial_share(job.measures, preferred)
    return speedup(serial, size) / speedup(serial, preferred)


def reported_seconds(job: Job) -> float:
    """How long it has left by its own reports, or -1."""
    measures = job.measures
    if measures is None or measures.left < 0 or not measures.reports:
        return -1.0
    size = list(measures.reports)[-1]
    work, seconds = measures.reports[size]
    return measures.left * seconds / work * speed(job, size)
