"""The jobs that may start, in order of arrival.

Jobs with equal requests share a lane. If one of them cannot start, neither can those behind it,
so a pass costs in proportion to the kinds of request and not to the length of the queue.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush

from supple.core.job import Job
from supple.core.request import Request

Turn = tuple[int, int]


def _turn(job: Job) -> Turn:
    return job.turn


class Lane:
    __slots__ = ("first", "jobs")

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.first = 0  # jobs before it have left; deleting each at once would move all the others


class Queue:
    def __init__(self) -> None:
        self.members: set[Job] = set()
        self._lanes: dict[Request, Lane] = {}
        self._heads: list[tuple[Turn, Lane]] = []

    def update(self, job: Job) -> None:
        """Put the job in or take it out, whichever its state calls for."""
        if job.eligible != (job in self.members):
            if job in self.members:
                self._remove(job)
            else:
                self._add(job)

    def walk(self, closed: set[Request]) -> Iterator[Job]:
        """Yield jobs by turn. The caller adds a request to `closed` to skip the rest of its lane."""
        behind: list[tuple[Turn, int, Lane]] = []
        heads, next_head = self._heads, 0
        while behind or next_head < len(heads):
            if behind and (next_head == len(heads) or behind[0][0] < heads[next_head][0]):
                _, position, lane = heappop(behind)
            else:
                lane = heads[next_head][1]
                position = lane.first
                next_head += 1
            job = lane.jobs[position]
            yield job
            if position + 1 < len(lane.jobs) and job.request not in closed:
                heappush(behind, (lane.jobs[position + 1].turn, position + 1, lane))

    def _add(self, job: Job) -> None:
        self.members.add(job)
        lane = self._lanes.get(job.request)
        if lane is None:
            lane = self._lanes[job.request] = Lane()
        elif job.turn > lane.jobs[-1].turn:
            lane.jobs.append(job)
            return
        else:
            self._unlist(lane)
        insort(lane.jobs, job, lane.first, key=_turn)
        insort(self._heads, (lane.jobs[lane.first].turn, lane))

    def _remove(self, job: Job) -> None:
        self.members.remove(job)
        lane = self._lanes[job.request]
        if lane.jobs[lane.first] is not job:
            del lane.jobs[bisect_left(lane.jobs, job.turn, lane.first, key=_turn)]
            return
        self._unlist(lane)
        lane.first += 1
        if lane.first * 2 >= len(lane.jobs):
            del lane.jobs[: lane.first]
            lane.first = 0
        if lane.jobs:
            insort(self._heads, (lane.jobs[lane.first].turn, lane))
        else:
            del self._lanes[job.request]

    def _unlist(self, lane: Lane) -> None:
        del self._heads[bisect_left(self._heads, (lane.jobs[lane.first].turn,))]
