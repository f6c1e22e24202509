"""The stages that the published malleable strategies share. They are here to be compared with.

Jobs start on free CPUs by EASY. Then each job that still waits starts if shrinking others supplies its whole
need, whatever that does to the reservation. What is left goes to the running jobs.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from supple.core.events import Effect, Finished, Resize, Start
from supple.core.job import Job, Run
from supple.core.machine import NOWHERE
from supple.core.plan import LIMITED, SHRINKING, Wait
from supple.core.queue import Sieve
from supple.core.request import Request
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.draft import Draft
from supple.policy.fairness import Fairness
from supple.policy.growth import Grower, grow, running_grower, starting_grower
from supple.policy.recall import making_room_for
from supple.policy.rules import Rule
from supple.policy.space import Fence, kept
from supple.policy.stages import Forecast, Limit, Order, Place, Size, focus, held_back


class Promises:
    """The jobs for which others are shrinking, and the size that each is to get."""

    def __init__(self) -> None:
        self.sizes: dict[Job, int] = {}


class AtPresentSize(Forecast):
    """A job is expected to reach its limit at the size that it has now."""

    def __init__(self) -> None:
        self._ends = Timeline()

    def ends(self, state: State, now: float) -> Timeline:
        return self._ends

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            job, run = effect.job, effect.job.run
            if isinstance(effect, Finished):
                self._ends.discard(job)
            elif run and isinstance(effect, (Start, Resize)):
                self._ends.set(job, now + (job.request.limit - run.clock(now)) / run.pace)


class PromisedFirst(Order):
    def __init__(self, promised: Promises) -> None:
        self._promised = promised

    def walk(self, draft: Draft) -> Iterator[Job]:
        promised = [job for job in self._promised.sizes if job.queued]
        yield from promised
        for job in draft.state.queue.walk(draft.sieve):
            if job not in promised:
                yield job


class Strategy(Size):
    def __init__(self, rule: Rule, promised: Promises, fairness: Fairness, place: Place, limits: list[Limit]) -> None:
        self._rule = rule
        self._promised = promised
        self._fairness = fairness
        self._place = place
        self._limits = limits

    def reclaims(self) -> bool:
        return False

    def at_start(self, draft: Draft, job: Job, fence: Fence | None) -> int:
        request = job.request
        wanted = self._promised.sizes.get(job) or self._rule.start(request)
        return request.at_most(draft.free.capacity(request, min(wanted, draft.ceiling // request.cpus), NOWHERE, fence))

    def provide(self, draft: Draft, job: Job, size: int, fence: Fence | None) -> None:
        layout = self._place.choose(job.request, size, draft.free.rooms(job.request, size, NOWHERE, fence))
        draft.admit(job, size, layout, fence, True)

    def adjust(self, draft: Draft) -> None:
        if any(run.notice for run in draft.state.unsettled.values()):
            return
        self._promised.sizes.clear()
        self._make_room(draft)
        if not self._promised.sizes:
            self._deal_out(draft)
        if draft.plan.grows or any(job.request.mode for job, _ in draft.plan.starts):
            draft.wake_at(draft.now)  # the steps repeat until nothing changes

    def learn(self, effects: list[Effect], now: float) -> None:
        self._fairness.learn(effects, now)

    def _make_room(self, draft: Draft) -> None:
        donors = [(job, run) for job, run in draft.state.flexible.items() if run.target > kept(job, run)]
        started, sieve = {job for job, _ in draft.plan.starts}, Sieve()
        sieve.cpus = _spare(draft, donors, False)
        for job in draft.state.queue.walk(sieve):
            wait = draft.plan.waits.get(job)
            if job in started or (wait and wait.kind == LIMITED) or held_back(draft, job, self._limits):
                continue
            if any(self._promise(draft, job, size, donors, keep) for size, keep in self._rule.attempts(job.request)):
                sieve.cpus = _spare(draft, donors, False)
            else:
                sieve.closed.add(job.request)

    def _promise(self, draft: Draft, job: Job, size: int, donors: list[tuple[Job, Run]], keep_preferred: bool) -> bool:
        request = job.request
        if _spare(draft, donors, keep_preferred) < size * request.cpus:
            return False
        sizes, space = self._shrunk(draft, donors, size * request.cpus, keep_preferred), draft.soon.copy()
        for donor, run in donors:
            if donor in sizes:
                space.resize(run.allocation, draft.target(donor, run), sizes[donor])
        if space.capacity(request, size, NOWHERE, None) < size:  # it lacks something other than CPUs
            return False
        space.move(request, NOWHERE, self._place.choose(request, size, space.rooms(request, size, NOWHERE, None)))
        draft.soon, self._promised.sizes[job] = space, size
        draft.plan.shrinks |= {donor: (left, making_room_for(job)) for donor, left in sizes.items()}
        draft.plan.waits[job] = Wait(SHRINKING, list(sizes))
        return True

    def _shrunk(self, draft: Draft, donors: list[tuple[Job, Run]], cpus: int, keep_preferred: bool) -> dict[Job, int]:
        """The new size of each job that gives."""
        rule, sizes = self._rule, dict[Job, int]()
        heap = [(-rule.excess(job.request, draft.target(job, run)), job.number, job, run) for job, run in donors]
        heapify(heap)
        while cpus > 0:
            _, _, job, run = heappop(heap)
            request, size = job.request, sizes.get(job) or draft.target(job, run)
            floor = _floor(request, keep_preferred)
            if size > floor:
                step = 1 if rule.gradual else -(-cpus // request.cpus)
                sizes[job] = left = request.at_most(max(size - step, floor))
                cpus -= (size - left) * request.cpus
                heappush(heap, (-rule.excess(request, left), job.number, job, run))
        return sizes

    def _deal_out(self, draft: Draft) -> None:
        running = [grower for job, run in draft.state.flexible.items() if (grower := running_grower(job, run))]
        growers = [starting_grower(each) for each in draft.admitted if each.job.request.malleable] + running
        for turn in (0, 1):
            if draft.free.cpus:
                for grower, size in self._grown(growers, draft.free.cpus, turn).items():
                    focus(draft, grower.job, self._limits)
                    if not grower.job.request.malleable:
                        size = grower.size + self._fairness.grant(draft, grower, size - grower.size)
                    grow(draft, grower, size, self._place)

    def _grown(self, growers: list[Grower], cpus: int, turn: int) -> dict[Grower, int]:
        """The new size of each job that gets some of the CPUs."""
        rule, sizes = self._rule, dict[Grower, int]()
        heap = [(rule.excess(each.job.request, each.size), place, each) for place, each in enumerate(growers)]
        heapify(heap)
        while heap and cpus > 0:
            _, place, grower = heappop(heap)
            request, size = grower.job.request, sizes.get(grower) or grower.size
            goal = min(rule.goals(request)[turn], grower.ceiling)
            step = min(1 if rule.gradual else goal - size, goal - size, cpus // request.cpus)
            if step > 0:
                sizes[grower], cpus = size + step, cpus - step * request.cpus
                heappush(heap, (rule.excess(request, size + step), place, grower))
        return sizes


def _floor(request: Request, keep_preferred: bool) -> int:
    return request.preferred if keep_preferred else request.smallest


def _spare(draft: Draft, donors: list[tuple[Job, Run]], keep_preferred: bool) -> int:
    return sum(
        max(draft.target(job, run) - _floor(job.request, keep_preferred), 0) * job.request.cpus for job, run in donors
    )
