"""What every reader of logs produces."""

from typing import Final

from msgspec import Struct

from supple.formats.logs.job import LoggedJob

UNREADABLE: Final = "unreadable"
NEVER_STARTED: Final = "never started"

LINES_KEPT: Final = 20


class ReadOptions(Struct, frozen=True):
    """What a log may not say of itself."""

    columns: str = ""
    date_format: str = ""
    flops: float = 0.0  # of one node, each second
    bandwidth: float = 0.0  # bytes each second
    application_model: str = ""


class Workload(Struct):
    format: str
    jobs: list[LoggedJob] = []
    skipped: dict[str, int] = {}  # rows, by reason
    skipped_lines: dict[str, list[int]] = {}  # the first few, for rows that could not be read
    rows: int = 0
    assumptions: list[str] = []
    processors: int = 0  # as the log states it
    in_nodes: bool = False  # sizes count nodes
    pause: float = 10.0  # the seconds that a resize costs, unless the user says otherwise
    epoch: float | None = None  # the Unix time at which the log's clock read 0
    zone: str = "UTC"
    zone_offset: float = 0.0  # seconds east of UTC, in case the zone is not known by name

    def skip(self, reason: str, line: int = 0) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if line and self.skipped[reason] <= LINES_KEPT:
            self.skipped_lines.setdefault(reason, []).append(line)

    def add(self, job: LoggedJob) -> None:
        if job.flaw:
            self.skip(job.flaw)
        else:
            self.jobs.append(job)
