"""One pass over the queue, through a policy's stages."""

from typing import Final

from supple.core.events import Accepted, Effect, Start
from supple.core.job import Job
from supple.core.plan import BUSY, LIMITED, PREEMPTING, SHRINKING, THROTTLED, UNAVAILABLE, Plan, Planner, Wait
from supple.core.queue import ANY
from supple.core.request import Request
from supple.core.state import State
from supple.core.terms import Terms
from supple.core.usage import Usage
from supple.policy.draft import Draft
from supple.policy.experience import Experience
from supple.policy.fairness import Fairness
from supple.policy.stages import Admit, Forecast, Limit, Order, Size, Stage, fault, held_back

MOST_KINDS: Final = 50_000


class Policy(Planner):
    def __init__(self, forecast: Forecast, order: Order, limits: list[Limit], admit: Admit, size: Size) -> None:
        self.forecast = forecast
        self.order = order
        self.limits = limits
        self.admit = admit
        self.size = size
        self.terms = Terms()
        self.experience = Experience()
        self.fairness: Fairness | None = None
        self.problems: dict[str, str] = {}  # of the site's own stages, by name
        self.listeners: list[Stage] = []  # the stages that are told what happens
        self.depth = ANY  # a pass ends after this many different requests that had to wait
        self.eager = True  # every arrival calls for a pass, not only that of a job that could start
        self.personal = False  # it tells users apart, so their jobs cannot share a lane
        self._nothing = Plan()
        self._kinds: dict[tuple[Request, str, int], Request] = {}

    def new_state(self) -> State:
        state = State()
        if self.personal:
            state.usage = Usage(self.terms)
        return state

    def resume(self, state: State, now: float) -> None:
        """Tell the stages of the jobs that were there before them."""
        self.learn([Accepted(job) for job in state.jobs.values()], now)
        for job in state.timeline.jobs:
            self.learn([Start(job)], now if job.started is None else job.started)

    def plan(self, state: State, now: float) -> Plan:
        if self.order.is_idle(state, now):
            return self._nothing
        draft = self._draft(state, now)
        self._walk(draft, None)
        self.order.finish(draft)
        draft.plan.limited_users = draft.sieve.users
        if len(self.limits) > 1 and _frees_others(draft.plan):
            draft.wake_at(now)
        try:
            self.size.adjust(draft)
        except Exception as error:  # jobs must go on starting, even if none can grow
            draft.plan.faults |= {job: fault(error) for job, run in state.flexible.items() if run.growable}
        return draft.plan

    def foresee(self, request: Request, user: str, habit: int) -> Request:
        if self.personal:
            own = self._kinds.get((request, user, habit))
            if own is None:
                if len(self._kinds) > MOST_KINDS:
                    self._kinds.clear()
                own = self._kinds[request, user, habit] = Request(request.spec)
            request = own
        return self.forecast.foresee(request, user)

    def heeds(self, state: State, job: Job) -> bool:
        return self.eager or job.request.least_cpus <= state.machine.free_cpus or bool(state.flexible)

    def learn(self, effects: list[Effect], now: float) -> None:
        for stage in self.listeners:
            stage.learn(effects, now)

    def explain(self, state: State, now: float, job: Job) -> Wait | None:
        """Judge one queued job as a pass would on reaching it, however deep it lies. Nothing changes."""
        draft = self._draft(state, now)
        self._walk(draft, job)
        self._consider(draft, job)
        wait = draft.plan.waits.get(job)
        if wait and wait.kind == BUSY:
            wait = self.admit.estimate(draft, job)
        if wait and wait.kind == SHRINKING:
            self.size.adjust(draft)
        elif wait and not wait.message:
            wait.message = " ".join([limit.remark(draft, job) for limit in self.limits]).strip()
        return wait

    def _draft(self, state: State, now: float) -> Draft:
        return Draft(state, self.forecast.ends(state, now), now, self.size.reclaims())

    def _walk(self, draft: Draft, last: Job | None) -> None:
        sieve = draft.sieve
        for job in self.order.walk(draft):
            if job is last or (last is None and draft.reach.cpus == 0 and not self.admit.needs_no_room(job)):
                return
            try:
                if not (draft.plan.faults and job in draft.plan.faults):
                    self._consider(draft, job)
            except Exception as error:  # one job must not stop the scheduling of the others
                draft.plan.faults[job] = fault(error)
            if sieve.cpus == 0 or draft.refused >= self.depth or draft.is_spent:
                return

    def _consider(self, draft: Draft, job: Job) -> None:
        for _ in range(job.waiting):
            if wait := held_back(draft, job, self.limits):
                draft.plan.waits.setdefault(job, wait)
                if wait.kind != THROTTLED:  # that is its array's; every other limit holds for the whole lane
                    draft.sieve.closed.add(job.request)
                return
            if wait := self.admit.consider(draft, job, self.size):
                draft.plan.waits.setdefault(job, wait)
                if wait.kind == PREEMPTING:
                    continue
                if not self.admit.looks_on(draft):
                    draft.sieve.closed.add(job.request)
                draft.refused += wait.kind != UNAVAILABLE  # or jobs for a drained node could idle all the others
                return
            if draft.reach.cpus == 0 and not self.admit.needs_no_room(job):
                return


def _frees_others(plan: Plan) -> bool:
    """Whether it starts a job behind which a limit has kept others waiting."""
    starting = {job for job, _ in plan.starts}
    return any(
        wait.kind == LIMITED and len(wait.jobs) == 1 and wait.jobs[0] in starting for wait in plan.waits.values()
    )
