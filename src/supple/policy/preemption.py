"""Where shrinking others makes too little room for a job of a class that preempts, lower jobs are requeued."""

from supple.core.events import Effect, Start
from supple.core.job import Job
from supple.core.machine import NOWHERE
from supple.core.plan import BUSY, LIMITED, PREEMPTING, Wait
from supple.core.queue import ANY
from supple.core.terms import Terms
from supple.policy.draft import Draft
from supple.policy.space import Space
from supple.policy.stages import Admit, Place, Size


class Preempting(Admit):
    def __init__(self, inner: Admit, terms: Terms, place: Place) -> None:
        self._inner = inner
        self._levels = terms.levels
        self._preempts = {name for name, service in terms.classes.items() if service.preempts}
        self._place = place
        self._owed: dict[Job, int] = {}  # how many starts room has been made for
        self._space: Space | None = None  # what will be left once the jobs that are being stopped have gone

    def consider(self, draft: Draft, job: Job, size: Size) -> Wait | None:
        """Nothing else starts meanwhile, so that it cannot take the room that is being made."""
        preempts = job.request.service in self._preempts
        if draft.preempting and not preempts:
            message = f"Nothing else starts while room is being made for job {draft.preempting.id}."
            return Wait(LIMITED, [draft.preempting], message=message)
        if self._owed.get(job, 0) > draft.tasks.get(job, 0) and (units := size.at_start(draft, job, None)):
            size.provide(draft, job, units, None)  # even against a reservation, or others were stopped in vain
            return None
        wait = Wait(BUSY, []) if draft.preempting else self._inner.consider(draft, job, size)
        if wait is None or wait.kind != BUSY or not preempts:
            return wait
        if draft.preempting is None or self._space is None:
            self._space = _without_the_ending(draft)
        draft.sieve.cpus = ANY  # a wider job of such a class may follow
        outranked = draft.blocked not in (None, draft.preempting) and self._level(draft.blocked or job) > self._level(
            job
        )
        if outranked or not self._claim(draft, job, self._space):
            return wait
        draft.claim(job)
        self._owed[job] = draft.tasks.get(job, 1)
        going = [other for other in draft.state.timeline.jobs if other.run and other.run.ending]
        going += draft.plan.requeues or ()
        return Wait(PREEMPTING, going, draft.now + max([other.request.grace for other in going], default=0.0))

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects if self._owed else ():
            job = effect.job
            if isinstance(effect, Start) and job.parent and job.parent in self._owed:
                self._owed[job.parent] -= 1
            if not job.queued:
                self._owed.pop(job, None)

    def estimate(self, draft: Draft, job: Job) -> Wait:
        return self._inner.estimate(draft, job)

    def needs_no_room(self, job: Job) -> bool:
        return job.request.service in self._preempts

    def _claim(self, draft: Draft, job: Job, space: Space) -> bool:
        """The lowest class gives first, and there the job that has the least work to lose."""
        request, victims = job.request, list[Job]()
        candidates = iter(sorted(self._candidates(draft, job), key=self._dearness))
        while space.capacity(request, request.smallest, NOWHERE, None) < request.smallest:
            victim = next(candidates, None)
            if victim is None:
                for each in victims:
                    _put_back(draft, space, each)
                return False
            victims.append(victim)
            _take_out(draft, space, victim)
        for victim in reversed(victims):
            _put_back(draft, space, victim)
            if space.capacity(request, request.smallest, NOWHERE, None) < request.smallest:
                _take_out(draft, space, victim)
                draft.plan.requeues = (draft.plan.requeues or {}) | {victim: f"preempted by job {job.id}"}
        rooms = space.rooms(request, request.smallest, NOWHERE, None)
        space.move(request, NOWHERE, self._place.choose(request, request.smallest, rooms))
        return True

    def _candidates(self, draft: Draft, job: Job) -> list[Job]:
        """What a job in another reservation gave up would be kept for that reservation."""
        level, chosen = self._level(job), draft.plan.requeues or {}
        return [
            other
            for other in draft.state.timeline.jobs
            if other.request.requeue and other.run and not other.run.ending and other not in chosen
            if self._level(other) < level and other.request.reservation in ("", job.request.reservation)
        ]

    def _dearness(self, job: Job) -> tuple[float, float, int]:
        return self._level(job), -(job.started or 0.0), -job.number

    def _level(self, job: Job) -> float:
        return self._levels.get(job.request.service, 0.0)


def _without_the_ending(draft: Draft) -> Space:
    space = draft.reach.copy()
    for job in draft.state.timeline.jobs:
        if job.run and job.run.ending:
            _take_out(draft, space, job)
    return space


def _take_out(draft: Draft, space: Space, job: Job) -> None:
    assert job.run is not None
    space.resize(job.run.allocation, draft.certain(job, job.run), 0)


def _put_back(draft: Draft, space: Space, job: Job) -> None:
    assert job.run is not None
    space.resize(job.run.allocation, 0, draft.certain(job, job.run))
