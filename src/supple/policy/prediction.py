"""The two stages of EASY++ (Tsafrir, Etsion and Feitelson, 2007)."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Final

from supple.core.events import Effect, Finished, Start
from supple.core.job import Job
from supple.core.queue import Lane
from supple.core.request import Request
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.draft import Draft
from supple.policy.stages import Forecast, Order

EXTENSIONS: Final = [60.0 * minutes for minutes in (1, 5, 15, 30, 60, 120, 300, 600, 1200, 3000, 6000)]
MOST_REQUESTS: Final = 10_000


class LastTwo(Forecast):
    """A job is expected to run for the mean of its user's last two. If it outlives that, for ever more."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[float, float]] = {}  # negative until there are two
        self._requests: dict[tuple[Request, float], Request] = {}  # so that like jobs share a lane
        self._ends = Timeline()

    def foresee(self, request: Request, user: str) -> Request:
        before, last = self._runs.get(user, (-1.0, -1.0))
        estimate = max((before + last) // 2, 1.0)
        if before < 0 or estimate >= request.limit:
            return request
        known = self._requests.get((request, estimate))
        if known is None:
            if len(self._requests) > MOST_REQUESTS:
                self._requests.clear()
            known = self._requests[request, estimate] = Request(request.spec)
            known.estimate = estimate
        return known

    def ends(self, state: State, now: float) -> Timeline:
        while self._ends.first < now:
            job = self._ends.jobs[0]
            first = job.sizes[0][0] + job.request.estimate
            latest = max(state.timeline.times[job], now)
            ends = [first + more for more in EXTENSIONS if now <= first + more < latest]
            self._ends.set(job, ends[0] if ends else latest)
        return self._ends

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            job = effect.job
            if isinstance(effect, Start):
                self._ends.set(job, now + job.request.expected_run(job.sizes[0][1]))
            elif isinstance(effect, Finished) and job.sizes:
                self._ends.discard(job)
                self._runs[job.user] = (self._runs.get(job.user, (-1.0, -1.0))[1], now - job.sizes[0][0])


class ShortestBehindFirst(Order):
    """In order of arrival until a job has to wait, and then by estimate."""

    def walk(self, draft: Draft) -> Iterator[Job]:
        queue, sieve = draft.state.queue, draft.sieve
        for job in queue.walk(sieve):
            yield job
            if draft.blocked:
                break
        if draft.blocked is None:
            return
        lanes = _fitting(queue.lanes, sieve.cpus)
        while lanes:
            estimate, turn, position, lane = heappop(lanes)
            if lane.request.least_cpus > sieve.cpus:
                continue
            if turn > draft.blocked.turn:
                yield lane.jobs[position]
            if position + 1 < len(lane.jobs) and lane.request not in sieve.closed:
                heappush(lanes, (estimate, lane.jobs[position + 1].turn, position + 1, lane))


def _fitting(lanes: list[Lane], cpus: int) -> list[tuple[float, int, int, Lane]]:
    heap = [(lane.request.estimate, lane.turn, lane.first, lane) for lane in lanes if lane.request.least_cpus <= cpus]
    heapify(heap)
    return heap
