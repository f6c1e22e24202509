"""A schedule summed up over time and over groups of jobs, in a size that does not grow with the log."""

from typing import Final

from supple.formats.logs.job import LoggedJob
from supple.sim.schedule import Schedule, bounded_slowdown

PERCENTILES: Final = (50, 75, 90, 95, 99)


class Buckets:
    """Equal stretches of time, and the mean over each of amounts that last from one time to another."""

    def __init__(self, start: float, width: float, count: int) -> None:
        self.start = start
        self.width = width
        self._count = count
        self._parts = [0.0] * (count + 1)  # of amounts that begin or end inside a bucket
        self._steps = [0.0] * (count + 2)  # changes in the amount that lasts throughout

    def add(self, since: float, until: float, amount: float) -> None:
        self._begin(since, amount)
        self._begin(until, -amount)

    def means(self) -> list[float]:
        means, level = [], 0.0
        for bucket in range(self._count):
            level += self._steps[bucket]
            means.append(max(level + self._parts[bucket], 0.0))
        return means

    def _begin(self, time: float, amount: float) -> None:
        position = min(max((time - self.start) / self.width, 0.0), float(self._count))
        bucket = int(position)
        self._parts[bucket] += amount * (bucket + 1 - position)
        self._steps[bucket + 1] += amount


def recorded(jobs: list[LoggedJob]) -> tuple[list[LoggedJob], Schedule]:
    """The jobs whose waits the log has, and what really happened to them."""
    known = [job for job in jobs if job.wait >= 0]
    starts = [job.submit + job.wait for job in known]
    return known, Schedule(starts, [start + job.run for start, job in zip(starts, known, strict=True)], {})


def peak_cpus(jobs: list[LoggedJob]) -> int:
    """The most that the log's jobs held at once. Without recorded waits, the largest job."""
    known, schedule = recorded(jobs)
    changes: dict[float, int] = {}
    for position, job in enumerate(known):
        changes[schedule.starts[position]] = changes.get(schedule.starts[position], 0) + job.size
        changes[schedule.ends[position]] = changes.get(schedule.ends[position], 0) - job.size
    held, peak = 0, max([job.size for job in jobs])
    for time in sorted(changes):
        held += changes[time]
        peak = max(peak, held)
    return peak


def cpus_in_use(jobs: list[LoggedJob], schedule: Schedule, buckets: Buckets) -> list[float]:
    for position, job in enumerate(jobs):
        if position in schedule.resized:
            for since, until, size in schedule.pieces(position, job):
                buckets.add(since, until, float(size))
        else:
            buckets.add(schedule.starts[position], schedule.ends[position], float(job.size))
    return buckets.means()


def jobs_waiting(jobs: list[LoggedJob], schedule: Schedule, buckets: Buckets) -> list[float]:
    for position, job in enumerate(jobs):
        buckets.add(job.submit, schedule.starts[position], 1.0)
    return buckets.means()


def by_group(
    jobs: list[LoggedJob], schedule: Schedule, groups: list[int], count: int
) -> tuple[list[float], list[float]]:
    """The mean wait and the mean bounded slowdown of each group. `groups` gives each job's."""
    members, waits, slowdowns = [0] * count, [0.0] * count, [0.0] * count
    for position, job in enumerate(jobs):
        group = groups[position]
        members[group] += 1
        waits[group] += schedule.starts[position] - job.submit
        slowdowns[group] += bounded_slowdown(schedule.ends[position] - job.submit, job.run)
    return (
        [total / max(members[group], 1) for group, total in enumerate(waits)],
        [total / max(members[group], 1) for group, total in enumerate(slowdowns)],
    )


def percentiles(values: list[float]) -> list[float]:
    ordered = sorted(values)
    return [ordered[(len(ordered) * percent - 1) // 100] for percent in PERCENTILES]


def size_class(size: int) -> int:
    """1, 2, 3-4, 5-8 and so on."""
    return (size - 1).bit_length()


def size_class_name(number: int) -> str:
    return str(1 << number) if number < 2 else f"{(1 << number - 1) + 1:,}-{1 << number:,}"
