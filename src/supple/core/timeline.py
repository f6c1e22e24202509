from bisect import bisect_left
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
        position = count_up_to(self.sorted_times, time)
        self.sorted_times.insert(position, time)
        self.jobs.insert(position, job)

    def discard(self, job: Job) -> None:
        time = self.times.get(job) if self.jobs else None
        if time is not None:
            del self.times[job]
            position = 0 if self.jobs[0] is job else count_up_to(self.sorted_times, time) - 1
            if self.jobs[position] is not job:  # several have that time
                position = self.jobs.index(job, bisect_left(self.sorted_times, time))
            self.sorted_times.pop(position)
            self.jobs.pop(position)


def count_up_to(times: list[float], time: float) -> int:
    """As bisect_right, which is several times as slow as this when this is compiled."""
    low, high = 0, len(times)
    while low < high:
        middle = (low + high) >> 1
        if times[middle] <= time:
            low = middle + 1
        else:
            high = middle
    return low
