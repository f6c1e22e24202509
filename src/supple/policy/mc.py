"""MC-backfill: backfilling in cycles, whose depth and frequency follow the queue. It is here to be compared with."""

from collections.abc import Iterator
from math import inf
from typing import Final

from supple.core.events import Effect
from supple.core.job import Job
from supple.core.queue import Sieve
from supple.policy.backfill import Deep
from supple.policy.draft import Draft
from supple.policy.stages import Order

STARVING_SECONDS: Final = 86400.0
STARVING_RESERVATIONS: Final = 5
IDLE_SHARE: Final = 0.1
FEW_HITS: Final = 0.02


class Cycles(Order):
    """In order of arrival. Only a cycle looks past the first job that waits."""

    def __init__(self, admit: Deep) -> None:
        self.depth = 100
        self.depths = (10, 1000)
        self.interval = 30.0
        self.intervals = (5.0, 300.0)
        self._admit = admit
        self._next_cycle = -inf
        self._changed = True  # since the last cycle
        self._examined = -1  # in the pass under way; negative if it is no cycle
        self._admitted_before = 0
        self._more = False  # the cycle stopped short of the queue's end

    def walk(self, draft: Draft) -> Iterator[Job]:
        self._examined, self._more = -1, False
        for job in draft.state.queue.walk(Sieve()):
            if draft.blocked and self._examined < 0:
                if draft.now < self._next_cycle:
                    return
                self._examined, self._admitted_before = 0, len(draft.admitted)
            if self._examined == self.depth:
                self._more = True
                return
            self._examined += self._examined >= 0
            if job.request not in draft.sieve.closed:
                yield job

    def finish(self, draft: Draft) -> None:
        if draft.blocked and self._examined > 0:
            depth = self.depth
            self._adapt(draft, draft.blocked)
            self._next_cycle, self._changed = draft.now + self.interval, self._more and self.depth > depth
        if draft.blocked and self._changed and self._next_cycle > draft.now:
            draft.wake_at(self._next_cycle)

    def learn(self, effects: list[Effect], now: float) -> None:
        self._changed = self._changed or bool(effects)

    def _adapt(self, draft: Draft, first: Job) -> None:
        starving = draft.now - first.ready > STARVING_SECONDS
        self._admit.depth = STARVING_RESERVATIONS if starving else 1
        if starving:
            self._scale(0.5, 2.0)
        elif self._more and draft.free.cpus > IDLE_SHARE * draft.state.machine.cpus:
            self._scale(2.0, 0.5)
        elif len(draft.admitted) - self._admitted_before < FEW_HITS * self._examined:
            self._scale(0.75, 1.5)

    def _scale(self, depth: float, interval: float) -> None:
        self.depth = min(max(int(self.depth * depth), self.depths[0]), self.depths[1])
        self.interval = min(max(self.interval * interval, self.intervals[0]), self.intervals[1])
