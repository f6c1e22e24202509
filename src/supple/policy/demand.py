"""When, and at what sizes, jobs have suffered from waiting. A job counts by its weight, so short ones count most."""

from math import log2
from typing import Final

from supple.core.job import Job
from supple.core.usage import DAY
from supple.policy.history import SHORTEST, weight_of

HOUR: Final = 3600.0
KINDS: Final = 64  # of size, two to each doubling
CPUS: Final = [round(2 ** (kind / 2)) for kind in range(KINDS)]
HALVE_AFTER: Final = 360 * DAY


class Demand:
    def __init__(self) -> None:
        self.kinds = 0  # how many are in use
        self._weights = [0.0] * KINDS
        self._of_user: dict[str, list[float]] = {}
        self._by_hour = [1.0] * 24
        self._since = -1.0
        self._hour = -1  # that for which `_busy` holds
        self._busy: dict[int, float] = {}

    def copy(self) -> "Demand":
        twin = Demand()
        twin.kinds, twin._since, twin._weights, twin._by_hour = (
            self.kinds,
            self._since,
            self._weights[:],
            self._by_hour[:],
        )
        twin._of_user = {user: weights[:] for user, weights in self._of_user.items()}
        return twin

    def add(self, job: Job, waited: float, seconds: float) -> None:
        weight = weight_of(seconds)
        if self._since < 0:
            self._since = job.ready - DAY
        elif job.ready - self._since > HALVE_AFTER:
            self._halve(job.ready)
        self._by_hour[int(job.ready / HOUR) % 24] += weight
        if waited >= SHORTEST:
            kind = min(int(2 * log2(job.request.least_cpus) + 0.5), KINDS - 1)
            if job.user not in self._of_user:
                self._of_user[job.user] = [0.0] * KINDS
            self._of_user[job.user][kind] += weight
            self._weights[kind] += weight
            self.kinds = max(self.kinds, kind + 1)

    def rates(self, other_than: str, now: float) -> list[float]:
        """The weight that arrives each second, by kind. Nobody is kept waiting for the sake of their own jobs."""
        own, span = self._of_user.get(other_than), max(now - self._since, DAY)
        return [(self._weights[kind] - (own[kind] if own else 0.0)) / span for kind in range(self.kinds)]

    def busyness(self, now: float, seconds: float) -> float:
        """Of the coming hours against the mean. The first count most: who arrives then waits longest."""
        hour, hours = int(now / HOUR), int(seconds / HOUR) + 1
        if hour != self._hour:
            self._hour, self._busy = hour, {}
        if hours not in self._busy:
            weighted = sum([(hours - ahead - 0.5) * self._by_hour[(hour + ahead) % 24] for ahead in range(hours)])
            self._busy[hours] = weighted / (hours * hours / 2) / (sum(self._by_hour) / 24)
        return self._busy[hours]

    def _halve(self, now: float) -> None:
        self._since = (self._since + now) / 2
        for weights in (self._weights, self._by_hour, *self._of_user.values()):
            weights[:] = [weight / 2 for weight in weights]
