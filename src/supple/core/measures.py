"""What has been measured of one job: its speed at each size, and what a resize costs it."""

from typing import Final

from mypy_extensions import mypyc_attr

PRIOR_OVERHEAD: Final = 0.25  # until it shows otherwise, a job is 80% efficient at its preferred size
LEAST_OVERHEAD: Final = 0.1
FADE: Final = 0.9  # of a size's earlier reports, at each new one
SIZES_KEPT: Final = 8

SavedMeasures = tuple[dict[int, tuple[float, float]], float, float, float, float]  # part of the store's format


@mypyc_attr(acyclic=True)
class Measures:
    __slots__ = ("cost", "left", "noticed", "reports", "serial")

    def __init__(self) -> None:
        self.reports: dict[int, tuple[float, float]] = {}  # work and seconds, by size
        self.serial = -1.0  # the share of its work that more units do not speed up; negative until it is known
        self.left = -1.0  # the work that remains, in the unit of its reports; negative if it does not say
        self.cost = -1.0  # seconds for a resize; negative until it has had one
        self.noticed = -1.0  # when the resize under way began

    def saved(self) -> SavedMeasures:
        return dict(self.reports), self.serial, self.left, self.cost, self.noticed

    @staticmethod
    def restored(saved: SavedMeasures) -> "Measures":
        measures = Measures()
        measures.reports, measures.serial, measures.left, measures.cost, measures.noticed = saved
        return measures

    def add_report(self, size: int, work: float, seconds: float) -> None:
        earlier_work, earlier_seconds = self.reports.pop(size, (0.0, 0.0))
        self.reports[size] = (earlier_work * FADE + work, earlier_seconds * FADE + seconds)
        if len(self.reports) > SIZES_KEPT:
            del self.reports[next(iter(self.reports))]
        if len(self.reports) > 1:
            self.serial = _fit(self.reports)

    def end_resize(self, time: float) -> None:
        if self.noticed >= 0:
            seconds, self.noticed = max(time - self.noticed, 0.0), -1.0
            self.cost = seconds if self.cost < 0 else (self.cost + seconds) / 2


def serial_share(measures: Measures | None, preferred: int) -> float:
    others = float(max(preferred - 1, 1))
    if measures is None or measures.serial < 0:
        return PRIOR_OVERHEAD / others
    return max(measures.serial, LEAST_OVERHEAD / others)


def speedup(serial: float, size: int) -> float:
    """By Amdahl's law."""
    units = float(size)
    return units / (1.0 + serial * (units - 1.0))


def _fit(reports: dict[int, tuple[float, float]]) -> float:
    """By that law, the time for a piece of work is a line in 1 / size. This is its least-squares fit."""
    count = sum_x = sum_y = sum_xx = sum_xy = 0.0
    for size, (work, seconds) in reports.items():
        x, y = 1.0 / size, seconds / work
        count, sum_x, sum_y, sum_xx, sum_xy = count + 1.0, sum_x + x, sum_y + y, sum_xx + x * x, sum_xy + x * y
    spread = count * sum_xx - sum_x * sum_x
    parallel = max((count * sum_xy - sum_x * sum_y) / spread, 0.0) if spread > 0 else 0.0
    serial = max((sum_y - parallel * sum_x) / count, 0.0)
    return serial / (serial + parallel)
