"""The queue in order of priority.

Every job ages at the same rate, so age never changes the order. A lane is therefore scored when its first job
changes, and each pass scores a few more in turn, for the factors that drift. No pass sorts the queue.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.job import Job
from supple.core.queue import Lane, Sieve
from supple.core.request import Request
from supple.core.state import State
from supple.core.usage import DAY
from supple.policy.draft import Draft
from supple.policy.priority import Priority
from supple.policy.stages import Order, fault

SHORT_QUEUE: Final = 16  # lanes; all of them are scored in every pass
FEWEST_RESCORED: Final = 4
PASSES_TO_RESCORE_ALL: Final = 5000


@mypyc_attr(acyclic=True)
class Rung:
    """A lane's place: by tier, then by its first job's time of arrival less its credit, both in days."""

    __slots__ = ("cpus", "credit", "key", "lane", "tier", "turn", "user")

    def __init__(self, lane: Lane, tier: float, credit: float) -> None:
        job = lane.jobs[lane.first]
        self.lane = lane
        self.tier = tier
        self.credit = credit
        self.key = job.ready / DAY - credit
        self.turn = job.turn
        self.cpus = lane.request.least_cpus
        self.user = job.user

    def is_before(self, tier: float, key: float, turn: int) -> bool:
        if self.tier != tier:
            return self.tier > tier
        return self.key < key or (self.key == key and self.turn < turn)


class Ladder:
    def __init__(self) -> None:
        self.rungs: list[Rung] = []
        self.rung_of: dict[Request, Rung] = {}

    def put(self, rung: Rung) -> None:
        self.remove(rung.lane.request)
        self.rung_of[rung.lane.request] = rung
        self.rungs.insert(self._position(rung), rung)

    def remove(self, request: Request) -> None:
        if rung := self.rung_of.pop(request, None):
            self.rungs.pop(self._position(rung))

    def walk(self, sieve: Sieve) -> Iterator[Job]:
        rungs = self.rungs
        behind: list[tuple[float, float, int, int, Rung]] = []
        upcoming = self._next(0, sieve)
        while behind or upcoming < len(rungs):
            if behind and (
                upcoming == len(rungs) or not rungs[upcoming].is_before(-behind[0][0], behind[0][1], behind[0][2])
            ):
                _, _, _, position, rung = heappop(behind)
            else:
                rung = rungs[upcoming]
                position = rung.lane.first
                upcoming += 1
            lane = rung.lane
            yield lane.jobs[position]
            if position + 1 < len(lane.jobs) and lane.request not in sieve.closed:
                job = lane.jobs[position + 1]
                heappush(behind, (-rung.tier, job.ready / DAY - rung.credit, job.turn, position + 1, rung))
            upcoming = self._next(upcoming, sieve)

    def _next(self, position: int, sieve: Sieve) -> int:
        rungs, cpus, users = self.rungs, sieve.cpus, sieve.users
        while position < len(rungs) and (rungs[position].cpus > cpus or (users and rungs[position].user in users)):
            position += 1
        return position

    def _position(self, rung: Rung) -> int:
        low, high = 0, len(self.rungs)
        while low < high:
            middle = (low + high) >> 1
            if self.rungs[middle].is_before(rung.tier, rung.key, rung.turn):
                low = middle + 1
            else:
                high = middle
        return low


class Ranking(Order):
    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        self.by_standing = Ladder()  # without brevity
        self.by_priority = Ladder() if priority.brevity else self.by_standing
        self._turns: deque[Rung] = deque()  # to be scored again, oldest first; some are out of date
        self._faults: dict[Job, str] = {}

    def is_idle(self, state: State, now: float) -> bool:
        self._catch_up(state, now)
        urgent = bool(self.by_standing.rungs) and self.by_standing.rungs[0].tier > 0
        fits = state.queue.has_one_within(state.machine.free_cpus)
        return not (self._faults or urgent or fits or state.flexible)

    def walk(self, draft: Draft) -> Iterator[Job]:
        state = draft.state
        self._catch_up(state, draft.now)
        if len(state.queue.lanes) > 1 and state.queue.has_one_within(draft.reach.cpus):
            self._score_oldest(state, draft.now)
        if self._faults:
            draft.plan.faults |= {job: fault for job, fault in self._faults.items() if job.queued}
        return self.by_priority.walk(draft.sieve)

    def finish(self, draft: Draft) -> None:
        if self._faults:
            self._faults = {}

    def line(self, state: State, now: float, sieve: Sieve) -> Iterator[Job]:
        self._catch_up(state, now)
        return self.by_priority.walk(sieve)

    def _catch_up(self, state: State, now: float) -> None:
        queue = state.queue
        touched = queue.lane_of if queue.touched is None else queue.touched
        if touched or queue.touched is None:
            for request in touched:  # first, since a lane may have taken the place of one that has gone
                self.by_standing.remove(request)
                self.by_priority.remove(request)
            for request in touched:
                if lane := queue.lane_of.get(request):
                    self._score(state, lane, now)
            queue.touched = {}
            if len(self._turns) > 2 * len(queue.lanes) + 100:
                self._turns = deque([rung for rung in self._turns if self._is_current(rung)])

    def _score_oldest(self, state: State, now: float) -> None:
        lanes = len(state.queue.lanes)
        left = lanes if lanes <= SHORT_QUEUE else FEWEST_RESCORED + lanes // PASSES_TO_RESCORE_ALL
        while left:
            rung = self._turns.popleft()
            if self._is_current(rung):
                self._score(state, rung.lane, now)
                left -= 1

    def _is_current(self, rung: Rung) -> bool:
        return self.by_standing.rung_of.get(rung.lane.request) is rung

    def _score(self, state: State, lane: Lane, now: float) -> None:
        job, priority = lane.jobs[lane.first], self.priority
        standing = brevity = 0.0
        try:
            standing = priority.standing(state, job, now)
            brevity = priority.brevity.weight * priority.brevity.value(state, job, now) if priority.brevity else 0.0
        except Exception as error:  # a site's factor must cost only the job on which it fails
            self._faults[job] = fault(error)
        rung = Rung(lane, priority.tier(job), standing)
        self.by_standing.put(rung)
        self._turns.append(rung)
        if priority.brevity:
            self.by_priority.put(Rung(lane, rung.tier, standing + brevity))
