"""One pass over the queue, through a policy's stages."""

from typing import Final

from supple.core.job import Job
from supple.core.plan import BUSY, Plan, Planner, Wait
from supple.core.request import Request
from supple.core.state import State
from supple.policy.backfill import Easy
from supple.policy.basic import Arrival, Pack, Throttle
from supple.policy.draft import Draft
from supple.policy.sharing import EqualShares
from supple.policy.stages import Admit, Limit, Order, Size

DEPTH: Final = 500


class Policy(Planner):
    def __init__(self, order: Order, limits: list[Limit], admit: Admit, size: Size, depth: int = DEPTH) -> None:
        self.order = order
        self.limits = limits
        self.admit = admit
        self.size = size
        self.depth = depth  # a pass ends after this many different requests that had to wait

    def plan(self, state: State, now: float) -> Plan:
        draft = Draft(state, now)
        self._walk(draft, None)
        try:
            self.size.adjust(draft)
        except Exception as error:  # jobs must go on starting, even if none can grow
            draft.plan.faults |= {job: repr(error) for job, run in state.flexible.items() if run.growable}
        return draft.plan

    def explain(self, state: State, now: float, job: Job) -> Wait | None:
        """Judge one queued job as a pass would on reaching it, however deep it lies. Nothing changes."""
        draft = Draft(state, now)
        self._walk(draft, job)
        self._consider(draft, job, set())
        wait = draft.plan.waits.get(job)
        return self.admit.estimate(draft, job) if wait and wait.kind == BUSY else wait

    def _walk(self, draft: Draft, last: Job | None) -> None:
        closed: set[Request] = set()
        for job in self.order.walk(draft, closed):
            if draft.reach.cpus == 0 or len(closed) >= self.depth or (last and job.turn >= last.turn):
                return
            try:
                self._consider(draft, job, closed)
            except Exception as error:  # one job must not stop the scheduling of the others
                draft.plan.faults[job] = repr(error)

    def _consider(self, draft: Draft, job: Job, closed: set[Request]) -> None:
        for _ in range(job.waiting):
            for limit in self.limits:
                if wait := limit.check(draft, job):
                    draft.plan.waits.setdefault(job, wait)
                    return
            if wait := self.admit.consider(draft, job, self.size):
                draft.plan.waits.setdefault(job, wait)
                closed.add(job.request)
                return
            if draft.reach.cpus == 0:
                return


def elastic_easy() -> Policy:
    """EASY backfilling, with malleable jobs shrunk to let others start and grown into what is idle."""
    place = Pack()
    return Policy(Arrival(), [Throttle()], Easy(place), EqualShares(place))
