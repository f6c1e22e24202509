"""What every reader of logs produces."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

MOLDABLE: Final = "moldable"
MALLEABLE: Final = "malleable"
EVOLVING: Final = "evolving"

UNREADABLE: Final = "unreadable"
NO_SUBMIT_TIME: Final = "no submit time"
NO_SIZE: Final = "no size"
NO_RUN_TIME: Final = "no run time"
NEVER_STARTED: Final = "never started"
STILL_RUNNING: Final = "it was still running: its time so far is used"

MAX_SECONDS: Final = 1e11  # of any time in a log, so that sums keep their precision
LINES_KEPT: Final = 20


class ReadOptions(Struct, frozen=True):
    """What a log may not say of itself."""

    columns: str = ""
    date_format: str = ""
    flops: float = 0.0  # of one node, each second
    bandwidth: float = 0.0  # bytes each second
    application_model: str = ""


class Needs(Struct, frozen=True, gc=False):
    """What a job needs besides CPUs, in total. It matters only on a machine with nodes."""

    nodes: int = 0
    memory: int = 0  # MiB
    gpus: int = 0
    partition: str = ""


class Scaling(Struct):
    """How a job runs at other sizes than the logged one."""

    kind: str
    smallest: int
    largest: int
    preferred: int
    speed: Callable[[int], float]  # seconds of the logged run time that pass in one second
    asks: tuple[tuple[float, int], ...] = ()  # the share of its work after which it asks, and the size


class LoggedJob(Struct, gc=False):
    number: int
    submit: float  # on the log's clock
    run: float
    size: int
    limit: float = 0.0  # 0 if the log has none
    user: str = ""
    wait: float = -1.0  # as recorded; negative if it is not
    held: int = 0  # the processors that it was really given, where those were more
    repairs: tuple[str, ...] = ()
    name: str = ""  # its id, where that is not its number
    needs: Needs | None = None
    scaling: Scaling | None = None

    @property
    def id(self) -> str:
        return self.name or str(self.number)


class Workload(Struct):
    format: str
    jobs: list[LoggedJob] = []
    skipped: dict[str, int] = {}  # rows, by reason
    skipped_lines: dict[str, list[int]] = {}  # the first few, for rows that could not be read
    rows: int = 0
    assumptions: list[str] = []
    processors: int = 0  # as the log states it
    in_nodes: bool = False  # sizes count nodes
    epoch: float | None = None  # the Unix time at which the log's clock read 0
    zone: str = "UTC"
    zone_offset: float = 0.0  # seconds east of UTC, in case the zone is not known by name

    def skip(self, reason: str, line: int = 0) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if line and self.skipped[reason] <= LINES_KEPT:
            self.skipped_lines.setdefault(reason, []).append(line)

    def add(self, job: LoggedJob) -> None:
        if job.size <= 0:
            self.skip(NO_SIZE)
        elif not 0 < job.run < MAX_SECONDS:
            self.skip(NO_RUN_TIME)
        elif not 0 <= job.submit < MAX_SECONDS:
            self.skip(NO_SUBMIT_TIME)
        else:
            self.jobs.append(job)


def amdahl(size: int, efficiency: float, other: int) -> float:
    """The speed at another size, of a job that is this efficient at its own."""
    serial = (1 / efficiency - 1) / max(size - 1, 1)
    return other / (1 + serial * (other - 1)) * (1 + serial * (size - 1)) / size
