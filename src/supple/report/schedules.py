"""A schedule as CSV."""

import csv
from typing import TextIO

from supple.formats.logs.job import LoggedJob
from supple.formats.text import printable
from supple.sim.schedule import Schedule


def write_schedule(file: TextIO, jobs: list[LoggedJob], schedule: Schedule) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("job_id", "time", "size"))
    uses: dict[str, int] = {}
    for position, job in enumerate(jobs):
        id = _as_text(job.name) if job.name else job.id
        uses[id] = uses.get(id, 0) + 1
        id = id if uses[id] == 1 else f"{id}#{uses[id]}"
        writer.writerows([(id, time if time % 1 else int(time), size) for time, size in schedule.sizes(position, job)])


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{printable(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)
