"""What a replay produces, and the figures that sum it up."""

from collections.abc import Iterator
from struct import Struct
from typing import Final

from supple.formats.logs.job import LoggedJob

SLOWDOWN_FLOOR_SECONDS: Final = 10.0
CHANGE: Final = Struct("=di")

Sizes = list[tuple[float, int]]  # each size that a job has had, from when


class Schedule:
    """Its lists go by the position of a job in the workload."""

    def __init__(self, starts: list[float], ends: list[float], resized: dict[int, bytes]) -> None:
        self.starts = starts
        self.ends = ends
        self.resized = resized  # the sizes of the jobs that were not rigid, packed: there may be millions

    def __reduce__(self) -> tuple[object, ...]:
        return Schedule, (self.starts, self.ends, self.resized)

    def set_sizes(self, position: int, sizes: Sizes) -> None:
        self.resized[position] = b"".join([CHANGE.pack(time, size) for time, size in sizes])

    def sizes(self, position: int, job: LoggedJob) -> Sizes:
        """With size 0 at its end."""
        packed = self.resized.get(position)
        sizes: Sizes = list(CHANGE.iter_unpack(packed)) if packed else [(self.starts[position], job.size)]
        return [*sizes, (self.ends[position], 0)]

    def pieces(self, position: int, job: LoggedJob) -> Iterator[tuple[float, float, int]]:
        """From when until when it had each size."""
        sizes = self.sizes(position, job)
        for step in range(len(sizes) - 1):
            yield sizes[step][0], sizes[step + 1][0], sizes[step][1]

    def figures(self, jobs: list[LoggedJob], cpus: int) -> dict[str, float]:
        waited = longest = turnaround = slowdown = area = last = 0.0
        resizes = 0
        for position, job in enumerate(jobs):
            submit, start, end = job.submit, self.starts[position], self.ends[position]
            waited += start - submit
            longest = max(longest, start - submit)
            turnaround += end - submit
            slowdown += bounded_slowdown(end - submit, job.run)
            last = max(last, end)
            if self.resized and position in self.resized:
                before = 0
                for since, until, size in self.pieces(position, job):
                    area += (until - since) * size
                    resizes += before > 0 and size > 0  # a preempted job has size 0 until it runs again
                    before = size
            else:
                area += (end - start) * job.size
        makespan = last - jobs[0].submit
        return {
            "jobs": len(jobs),
            "mean_wait_s": waited / len(jobs),
            "max_wait_s": longest,
            "mean_turnaround_s": turnaround / len(jobs),
            "mean_bounded_slowdown": slowdown / len(jobs),
            "makespan_s": makespan,
            "utilization": area / (cpus * makespan) if makespan else 0.0,
            "resizes_per_job": resizes / len(jobs),
        }


def bounded_slowdown(turnaround: float, run: float) -> float:
    return max(1.0, turnaround / max(run, SLOWDOWN_FLOOR_SECONDS))
