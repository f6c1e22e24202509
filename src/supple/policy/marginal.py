"""The division of `adaptive`: each CPU goes where it adds the most speed, to the job nearest its end.

By Amdahl's law, the size at which one more unit is just worth a price is a line in 1 / sqrt(price), which is called
the level here. A search finds the level at which the sizes add up to the pool.
"""

from math import exp, inf, pow, sqrt
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.events import Effect, Finished, Requeued
from supple.core.job import Job
from supple.core.measures import serial_share, speedup
from supple.policy.division import Division, Share
from supple.policy.draft import Draft
from supple.policy.experience import Experience
from supple.policy.history import HALF_STEP, MIDDLES, Odometer, Outlook, bin_of, reported_seconds, speed

BEYOND_PREFERRED: Final = 0.1  # of the level, for the units above a job's preferred size
CLASS_E_FOLDS: Final = 4.0
SLACK: Final = 0.9  # a running job keeps its size within a band of prices, which is the wider the dearer a resize is
LEAST_COST: Final = 0.05
UNKNOWN_SECONDS: Final = 3600.0  # the same for all jobs of which nothing is known, so that they share equally
PAYBACK: Final = 2.0
FLAT: Final = 0.5  # the serial share from which no job is probed for this one's sake
PROBE_COSTS: Final = 20.0
REVIEW_SECONDS: Final = 60.0
HALVINGS: Final = 14


@mypyc_attr(acyclic=True)
class Course:
    """A running job's way through its outlook."""

    __slots__ = ("mean", "odometer", "outlook", "until")

    def __init__(self, outlook: Outlook) -> None:
        self.outlook = outlook
        self.odometer = Odometer()
        self.mean = 0.0
        self.until = -1.0  # the work up to which that mean holds

    def left(self, done: float) -> float:
        if self.outlook.is_blind:
            return UNKNOWN_SECONDS
        if done > self.until:
            position = bin_of(done)
            self.mean, self.until = self.outlook.mean_beyond(position), MIDDLES[position] * HALF_STEP
        return max(min(max(self.mean - done, 0.15 * done), self.outlook.limit - done), 1.0)


@mypyc_attr(acyclic=True)
class Bid:
    """The size that a job wants at each level."""

    __slots__ = ("base", "high", "least", "low", "most", "preferred", "size", "slope", "unit")

    def __init__(self, share: Share, preferred: int, serial: float, worth: float) -> None:
        gain = worth * (1.0 - serial) / speedup(serial, preferred) / share.unit
        self.slope = max(sqrt(gain), 1e-12) / serial
        self.base = (1.0 - serial) / serial - 0.5  # so that cutting off the fraction rounds
        self.least = float(share.least)
        self.most = float(share.most)
        self.preferred = float(preferred)
        self.size = min(share.size, share.most)
        self.unit = share.unit
        self.low = inf  # between these levels it stays as it is
        self.high = 0.0

    def keep_within(self, slack: float) -> None:
        self.low = self._level(self.size) / slack if self.size > self.least else 0.0
        self.high = self._level(self.size + 1) * slack

    def at(self, level: float) -> int:
        if self.low <= level <= self.high:
            return self.size
        size = self.slope * level - self.base
        if size > self.preferred:
            size = max(self.slope * level * BEYOND_PREFERRED - self.base, self.preferred)
        return int(min(max(size, self.least), self.most))

    def _level(self, size: int) -> float:
        return (size + self.base) / self.slope / (BEYOND_PREFERRED if size > self.preferred else 1.0)


class Marginal(Division):
    def __init__(self, experience: Experience, levels: dict[str, float]) -> None:
        self._experience = experience
        self._levels = levels  # of the classes
        self._courses: dict[Job, Course] = {}

    def divide(self, draft: Draft, shares: list[Share], pool: int) -> None:
        wanted = least = 0
        for share in shares:
            wanted += share.most * share.unit
            least += share.least * share.unit
        if wanted <= pool:
            for share in shares:
                share.target = share.most
        elif least < pool:
            self._clear(draft, shares, pool)
            if self._probe(draft, shares):
                self._clear(draft, shares, pool)
            _review_later(draft, shares)

    def pays(self, draft: Draft, share: Share, size: int) -> bool:
        """The time saved must be several times the cost, and the more so the more often it could be asked again."""
        job, left = share.job, self._left(draft, share)
        before = left / speed(job, share.size)
        return before - left / speed(job, size) > PAYBACK * sqrt(self._cost(job) * before) + 1e-9 * before

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects if self._courses else ():
            if isinstance(effect, (Finished, Requeued)):
                self._courses.pop(effect.job, None)

    def _clear(self, draft: Draft, shares: list[Share], pool: int) -> None:
        bids = [self._bid(draft, share) for share in shares]
        level = _clearing_level(bids, pool)
        for position, share in enumerate(shares):
            share.target = bids[position].at(level)

    def _bid(self, draft: Draft, share: Share) -> Bid:
        job, left = share.job, self._left(draft, share)
        preferred = max(min(job.request.preferred, draft.state.machine.cpus // job.request.cpus), 1)
        worth = 1.0 / left
        if self._levels:
            worth *= exp(CLASS_E_FOLDS * self._levels.get(job.request.service, 0.0))
        bid = Bid(share, preferred, serial_share(job.measures, preferred), worth)
        if share.run:
            bid.keep_within(sqrt(1.0 + SLACK * pow(max(self._cost(job), LEAST_COST) / left, 1 / 3)))
        return bid

    def _left(self, draft: Draft, share: Share) -> float:
        """In seconds at its preferred size: by its own word, or else by its history."""
        job = share.job
        if share.run is None:
            return Course(self._experience.history.outlook(job)).left(0.0)
        if (reported := reported_seconds(job)) >= 0:
            return max(reported, 1.0)
        course = self._courses.get(job)
        if course is None:
            course = self._courses[job] = Course(self._experience.history.outlook(job))
        return course.left(course.odometer.read(job, draft.now))

    def _cost(self, job: Job) -> float:
        if job.measures and job.measures.cost >= 0:
            return job.measures.cost
        return self._experience.resize_costs.get(job.request.mode, 0.0)

    def _probe(self, draft: Draft, shares: list[Share]) -> bool:
        """One size says nothing of how a job scales. One such job that would stay as it is tries a smaller."""
        for share in shares:
            measures = share.job.measures
            if measures and measures.left >= 0 and len(measures.reports) == 1:
                known = next(iter(measures.reports))
                stays = share.size < known or share.size == known == share.target
                lasts = self._left(draft, share) > PROBE_COSTS * self._cost(share.job)
                if stays and lasts and share.least < known and any(_could_gain(other, share) for other in shares):
                    share.most = min(share.most, (share.least + known) // 2)
                    return True
        return False


def _could_gain(share: Share, probed: Share) -> bool:
    measures = share.job.measures
    return share is not probed and share.size < share.most and (measures is None or measures.serial < FLAT)


def _clearing_level(bids: list[Bid], pool: int) -> float:
    """The highest at which the pool suffices."""
    low, high = inf, 0.0
    for bid in bids:
        if bid.slope > 1e-9:
            low = min(low, (bid.least + bid.base) / bid.slope / 4)
            high = max(high, (bid.most + 1 + bid.base) / bid.slope / BEYOND_PREFERRED * 4)
    best = 0.0
    for _ in range(HALVINGS if high else 0):
        level, total = sqrt(low * high), 0
        for bid in bids:
            total += bid.at(level) * bid.unit
        if total > pool:
            high = level
        else:
            low = best = level
            if total == pool:
                break
    return best


def _review_later(draft: Draft, shares: list[Share]) -> None:
    """What is expected of a job changes as it runs on, even if nothing else happens."""
    if len(shares) > 1:
        latest = 0.0
        for share in shares:
            latest = max(latest, draft.now if share.job.started is None else share.job.started)
        draft.wake_at(draft.now + max(draft.now - latest, REVIEW_SECONDS))
