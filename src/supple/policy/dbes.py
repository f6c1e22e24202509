"""Dependency-based expand/shrink (Prabhakaran and others, 2015). It is here to be compared with.

What a malleable job holds above its smallest size is a loan. Idle CPUs are lent first to the running jobs whose ends
fix the starts of the first waiting ones, and each such loan is recalled first for the job that it was made for.
"""

from typing import Final

from supple.core.events import Effect, Finished
from supple.core.job import Job
from supple.policy.backfill import Deep
from supple.policy.division import Division, Share, deal
from supple.policy.draft import Draft

RESERVATIONS: Final = 5


class Loans(Division):
    def __init__(self, admit: Deep) -> None:
        self._admit = admit
        self._lent_for: dict[Job, Job] = {}  # a running job's latest loan that was made for a waiting one

    def lends(self, draft: Draft) -> bool:
        """Backfill gets only what is idle."""
        return draft.blocked is None or len(self._admit.booked) < RESERVATIONS

    def divide(self, draft: Draft, shares: list[Share], pool: int) -> None:
        for share in shares:
            pool -= share.size * share.unit
        if pool < 0:
            self._recall(draft, shares)
            return
        for share in shares:
            share.target = share.size
        for waiting, start in self._admit.booked if draft.blocked else ():
            holding_up = [share for share in shares if draft.ends.times.get(share.job) == start]
            before, pool = pool, deal(holding_up, pool)
            if pool < before:
                self._lent_for |= {share.job: waiting for share in holding_up}
        deal(shares, pool)

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            if isinstance(effect, Finished):
                self._lent_for.pop(effect.job, None)

    def _recall(self, draft: Draft, shares: list[Share]) -> None:
        """The targets stay at the least, and only what is needed is taken."""
        for share in shares:
            waiting = self._lent_for.get(share.job)
            if waiting and waiting.queued:
                share.turn = -1 if draft.plan.waits.get(waiting) is draft.making_room else 1
