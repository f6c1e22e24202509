from bisect import bisect_left, insort
from math import inf

from supple.core.job import Job


class Timeline:
    """Jobs in order of a time that each has. Intervals are half-open: at that time, the job is gone."""

    def __init__(self) -> None:
        self.entries: list[tuple[float, int, Job]] = []
        self.times: dict[Job, float] = {}

    @property
    def first(self) -> float:
        return self.entries[0][0] if self.entries else inf

    def set(self, job: Job, time: float) -> None:
        self.discard(job)
        self.times[job] = time
        insort(self.entries, (time, job.number, job))

    def discard(self, job: Job) -> None:
        time = self.times.pop(job, None)
        if time is not None:
            del self.entries[bisect_left(self.entries, (time, job.number))]
