from bisect import bisect_left, bisect_right
from math import inf

from supple.core.job import Job


class Timeline:
    """Jobs in order of a time that each has, and then of when they got it.

    Intervals are half-open: at that time, the job is gone.
    """

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.sorted_times: list[float] = []
        self.times: dict[Job, float] = {}

    @property
    def first(self) -> float:
        return self.sorted_times[0] if self.jobs else inf

    def set(self, job: Job, time: float) -> None:
        self.discard(job)
        self.times[job] = time
        position = bisect_right(self.sorted_times, time)
        self.sorted_times.insert(position, time)
        self.jobs.insert(position, job)

    def discard(self, job: Job) -> None:
        if self.jobs and job in self.times:
            time = self.times.pop(job)
            position = 0 if self.jobs[0] is job else bisect_left(self.sorted_times, time)
            while self.jobs[position] is not job:
                position += 1
            self.sorted_times.pop(position)
            self.jobs.pop(position)
