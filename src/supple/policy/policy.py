"""One pass over the queue, through a policy's stages."""

from supple.core.events import Effect
from supple.core.job import Job
from supple.core.plan import BUSY, UNAVAILABLE, Plan, Planner, Wait
from supple.core.queue import ANY
from supple.core.request import Request
from supple.core.state import State
from supple.policy.draft import Draft
from supple.policy.stages import Admit, Forecast, Limit, Order, Size


class Policy(Planner):
    def __init__(self, forecast: Forecast, order: Order, limits: list[Limit], admit: Admit, size: Size) -> None:
        self.forecast = forecast
        self.order = order
        self.limits = limits
        self.admit = admit
        self.size = size
        self._nothing = Plan()
        self.depth = ANY  # a pass ends after this many different requests that had to wait
        self.eager = True  # every arrival calls for a pass, not only that of a job that could start

    def plan(self, state: State, now: float) -> Plan:
        if self.order.is_idle(state):
            return self._nothing
        draft = self._draft(state, now)
        self._walk(draft, None)
        try:
            self.size.adjust(draft)
        except Exception as error:  # jobs must go on starting, even if none can grow
            draft.plan.faults |= {job: repr(error) for job, run in state.flexible.items() if run.growable}
        return draft.plan

    def foresee(self, request: Request, user: str) -> Request:
        return self.forecast.foresee(request, user)

    def heeds(self, state: State, job: Job) -> bool:
        return self.eager or job.request.least_cpus <= state.machine.free_cpus or bool(state.flexible)

    def learn(self, effects: list[Effect], now: float) -> None:
        self.forecast.learn(effects, now)
        self.order.learn(effects, now)

    def explain(self, state: State, now: float, job: Job) -> Wait | None:
        """Judge one queued job as a pass would on reaching it, however deep it lies. Nothing changes."""
        draft = self._draft(state, now)
        self._walk(draft, job)
        self._consider(draft, job)
        wait = draft.plan.waits.get(job)
        return self.admit.estimate(draft, job) if wait and wait.kind == BUSY else wait

    def _draft(self, state: State, now: float) -> Draft:
        return Draft(state, self.forecast.ends(state, now), now, self.size.reclaims())

    def _walk(self, draft: Draft, last: Job | None) -> None:
        sieve = draft.sieve
        for job in self.order.walk(draft):
            if job.turn >= last.turn if last else draft.reach.cpus == 0:
                return
            try:
                self._consider(draft, job)
            except Exception as error:  # one job must not stop the scheduling of the others
                draft.plan.faults[job] = repr(error)
            if sieve.cpus == 0 or draft.refused >= self.depth:
                return

    def _consider(self, draft: Draft, job: Job) -> None:
        for _ in range(job.waiting):
            for limit in self.limits:
                if wait := limit.check(draft, job):
                    draft.plan.waits.setdefault(job, wait)
                    return
            if wait := self.admit.consider(draft, job, self.size):
                draft.plan.waits.setdefault(job, wait)
                draft.sieve.closed.add(job.request)
                draft.refused += wait.kind != UNAVAILABLE  # or jobs for a drained node could idle all the others
                return
            if draft.reach.cpus == 0:
                return
