"""A Gantt chart in which each job is one band, as thick as its size.

The bands are stacked with the longest at the bottom, where the others disturb them least. The smallest
jobs have none, and together make up the grey between the bands and the CPUs in use.
"""

from itertools import pairwise
from math import ceil, floor

from supple.formats.logs.job import LoggedJob
from supple.formats.text import listed, printable, rough_duration
from supple.report.axes import WIDTH, Chart, TimeAxis, ValueAxis
from supple.sim.schedule import Schedule
from supple.sim.series import Buckets, cpus_in_use

WHOLE_UP_TO_JOBS = 300
WINDOW_JOBS = 80  # a window is as long as it takes for so many to arrive, on average
MOST_STARTS = 160  # in a window that is chosen
MOST_BANDS = 400
MOST_CHARACTERS = 200_000
SHADES = 6

Piece = tuple[int, int, int]  # from and up to a column of the chart, and a size


def busy_window(jobs: list[LoggedJob], schedules: list[Schedule], start: float, end: float) -> tuple[float, float]:
    """A stretch with about the usual number of starts and a well-filled machine; of those, an eventful one."""
    if len(jobs) <= WHOLE_UP_TO_JOBS:
        return start, end
    count = len(jobs) // WINDOW_JOBS
    width = (end - start) / count
    used, starts, moved = cpus_in_use(jobs, schedules[0], Buckets(start, width, count)), [0] * count, [0] * count
    visible = max(job.size for job in jobs) // 10 + 1
    for job, time in enumerate(schedules[0].starts):
        starts[window := min(int((time - start) / width), count - 1)] += 1
        moved[window] += min(jobs[job].size, visible)
    elastic = next((each for each in schedules if each.resized), schedules[0])
    for job in elastic.resized:
        for (_, before), (time, size) in pairwise(elastic.sizes(job, jobs[job])[:-1]):
            moved[min(int((time - start) / width), count - 1)] += abs(size - before)
    usual = [each for each in range(count) if WINDOW_JOBS / 2 <= starts[each] <= MOST_STARTS] or range(count)
    fullest = sorted(usual, key=used.__getitem__, reverse=True)[: len(usual) // 5 + 1]
    best = max(fullest, key=moved.__getitem__)
    return start + best * width, start + (best + 1) * width


def gantt_chart(axis: TimeAxis, jobs: list[LoggedJob], schedule: Schedule, cpus: int) -> Chart:
    values = ValueAxis(cpus, 300, lambda value: "" if value % 1 else f"{value:,.0f}", exact=True)
    pieces = _pieces(axis, jobs, schedule)
    by_area = sorted(pieces, key=lambda job: -sum((last - first) * size for first, last, size in pieces[job]))
    count = min(len(by_area), MOST_BANDS)
    while True:
        level = [0] * WIDTH
        order = sorted(by_area[:count], key=lambda job: pieces[job][0][0] - pieces[job][-1][1])
        paths = [_band(pieces[job], level, values) for job in order]
        if sum(map(len, paths)) <= MOST_CHARACTERS:
            break
        count //= 2
    bands = [
        {
            "path": path,
            "class": f"{'elastic' if job in schedule.resized else 'rigid'}{place % SHADES}",
            "title": _title(jobs[job], job, schedule),
        }
        for place, (job, path) in enumerate(zip(order, paths, strict=True))
    ]
    rest = _band(_summed([piece for job in by_area[count:] for piece in pieces[job]]), level, values)
    return {"height": values.height, "x": axis.ticks(), "y": values.ticks(), "jobs": bands, "rest": rest}


def _pieces(axis: TimeAxis, jobs: list[LoggedJob], schedule: Schedule) -> dict[int, list[Piece]]:
    """A column shows the machine at the moment in its middle, so the bands never add up to more than it has."""

    def column(time: float) -> int:
        return min(max(ceil((time - axis.start) / (axis.end - axis.start) * WIDTH - 0.5), 0), WIDTH)

    found: dict[int, list[Piece]] = {}
    for job, (start, end) in enumerate(zip(schedule.starts, schedule.ends, strict=True)):
        if start < axis.end and end > axis.start:
            for since, until, size in schedule.pieces(job, jobs[job]):
                if column(since) < column(until):
                    found.setdefault(job, []).append((column(since), column(until), size))
    return found


def _summed(pieces: list[Piece]) -> list[Piece]:
    changes, total, summed = [0] * (WIDTH + 1), 0, []
    for first, last, size in pieces:
        changes[first] += size
        changes[last] -= size
    for column in range(WIDTH if pieces else 0):
        total += changes[column]
        summed.append((column, column + 1, total))
    return summed


def _band(pieces: list[Piece], level: list[int], values: ValueAxis) -> str:
    """Lay it on top of `level`, which rises by it."""
    if not pieces:
        return ""
    first, last = pieces[0][0], pieces[-1][1]
    below = level[first:last]
    for start, stop, size in pieces:
        level[start:stop] = [height + size for height in level[start:stop]]
    top = _edge(range(first, last + 1), level[first:last], values)
    return f"M{first} {_y(below[0], values):g}{top}{_edge(range(last, first - 1, -1), below[::-1], values)}z"


def _edge(xs: range, heights: list[int], values: ValueAxis) -> str:
    ys = [_y(height, values) for height in heights]
    steps = "".join(f"H{x}V{y:g}" for x, (before, y) in zip(xs[1:], pairwise(ys), strict=False) if y != before)
    return f"V{ys[0]:g}{steps}H{xs[-1]}"


def _y(height: int, values: ValueAxis) -> float:
    return floor(values.y(height) * 2) / 2


def _title(job: LoggedJob, position: int, schedule: Schedule) -> str:
    sizes = [str(size) for _, size in schedule.sizes(position, job)[:-1]]
    start, end = schedule.starts[position], schedule.ends[position]
    owner = f" of user {job.user[:40]}" if job.user else ""
    times = f"Waited {rough_duration(start - job.submit)}, ran {rough_duration(end - start)}."
    return printable(f"Job {job.id[:40]}{owner}: size {listed(sizes, 12)}. {times}")
