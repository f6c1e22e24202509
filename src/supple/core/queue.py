"""The jobs that may start, in order of arrival.

Jobs with the same request share a lane. If one of them cannot start, neither can those behind it,
so a pass costs in proportion to the kinds of request and not to the length of the queue.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.job import Job
from supple.core.request import Request

ANY: Final = 1 << 60


@mypyc_attr(acyclic=True)
class Sieve:
    """The lanes that a walk may leave out. It narrows as the walk goes on."""

    def __init__(self) -> None:
        self.cpus = ANY  # those that need more
        self.closed: set[Request] = set()
        self.users: set[str] | None = None  # all of theirs


@mypyc_attr(acyclic=True)
class Lane:
    __slots__ = ("first", "jobs", "request", "turn")

    def __init__(self, job: Job) -> None:
        self.request = job.request
        self.jobs = [job]
        self.first = 0  # jobs before it have left; deleting each at once would move all the others
        self.turn = job.turn  # the first's


class Queue:
    def __init__(self) -> None:
        self.length = 0
        self.lanes: list[Lane] = []  # by turn
        self.lane_of: dict[Request, Lane] = {}
        self.touched: dict[Request, None] | None = None  # lanes whose first job has changed, once someone keeps track

    def update(self, job: Job) -> None:
        """Put the job in or take it out, whichever its state calls for."""
        if job.eligible != job.queued:
            job.queued = not job.queued
            if job.queued:
                self._add(job)
            else:
                self._remove(job)

    def has_one_within(self, cpus: int) -> bool:
        return cpus > 0 and self._next_lane(0, cpus) < len(self.lanes)

    def walk(self, sieve: Sieve) -> Iterator[Job]:
        """Yield jobs by turn."""
        behind: list[tuple[int, int, Lane]] = []
        upcoming = self._next_lane(0, sieve.cpus)
        while behind or upcoming < len(self.lanes):
            if behind and (upcoming == len(self.lanes) or behind[0][0] < self.lanes[upcoming].turn):
                _, position, lane = heappop(behind)
            else:
                lane = self.lanes[upcoming]
                position = lane.first
                upcoming += 1
            yield lane.jobs[position]
            if position + 1 < len(lane.jobs) and lane.request not in sieve.closed:
                heappush(behind, (lane.jobs[position + 1].turn, position + 1, lane))
            upcoming = self._next_lane(upcoming, sieve.cpus)

    def _next_lane(self, position: int, cpus: int) -> int:
        lanes = self.lanes
        while position < len(lanes) and lanes[position].request.least_cpus > cpus:
            position += 1
        return position

    def _add(self, job: Job) -> None:
        self.length += 1
        lane = self.lane_of.get(job.request)
        if lane is None:
            lane = self.lane_of[job.request] = Lane(job)
            self._list(lane)
        elif job.turn > lane.jobs[-1].turn:
            lane.jobs.append(job)
        else:
            self._unlist(lane)
            insort(lane.jobs, job, lane.first, key=_turn)
            self._list(lane)

    def _remove(self, job: Job) -> None:
        self.length -= 1
        lane = self.lane_of[job.request]
        if lane.turn != job.turn:
            del lane.jobs[bisect_left(lane.jobs, job.turn, lane.first, key=_turn)]
            return
        self._unlist(lane)
        lane.first += 1
        if lane.first == len(lane.jobs):
            del self.lane_of[job.request]
            return
        if lane.first * 2 >= len(lane.jobs):
            lane.jobs, lane.first = lane.jobs[lane.first :], 0
        self._list(lane)

    def _list(self, lane: Lane) -> None:
        lane.turn = lane.jobs[lane.first].turn
        self.lanes.insert(self._position(lane.turn), lane)
        if self.touched is not None:
            self.touched[lane.request] = None

    def _unlist(self, lane: Lane) -> None:
        self.lanes.pop(self._position(lane.turn))
        if self.touched is not None:
            self.touched[lane.request] = None

    def _position(self, turn: int) -> int:
        """Compiled, this is several times as fast as bisect with a key."""
        low, high = 0, len(self.lanes)
        while low < high:
            middle = (low + high) >> 1
            if self.lanes[middle].turn < turn:
                low = middle + 1
            else:
                high = middle
        return low


def _turn(job: Job) -> int:
    return job.turn
