"""Where values fall on a chart, and which of them get a label."""

from collections.abc import Callable
from datetime import datetime, tzinfo
from math import ceil, floor, log10
from typing import Any

from supple.formats.text import rough_duration

WIDTH = 860  # of the plot, in the units of the drawing
LAST_DATE = 2e11  # datetime ends with the year 9999
TIME_STEPS = [1, 5, 15, 60, 300, 900, *(3600 * hours for hours in (1, 3, 6, 12))]
TIME_STEPS += [86400 * days for days in (1, 2, 7, 14, 30, 61, 91, 182, 365)]

Ticks = list[tuple[float, str]]  # a place and its label
Chart = dict[str, Any]  # for the template to draw


class TimeAxis:
    def __init__(self, start: float, end: float, epoch: float | None, zone: tzinfo) -> None:
        self.start, self.end = start, max(end, start + 1e-3)
        self._epoch, self._zone = epoch, zone

    def x(self, time: float) -> float:
        return round((time - self.start) / (self.end - self.start) * WIDTH, 1)

    def ticks(self) -> Ticks:
        span = self.end - self.start
        step = next((step for step in TIME_STEPS if step * 8 >= span), span / 8)
        offset = 0.0
        if self._epoch is not None:  # so that they fall on the hour, or at midnight
            local = datetime.fromtimestamp(self._epoch + self.start, self._zone).utcoffset()
            offset = self._epoch + (local.total_seconds() if local else 0.0)
        numbers = range(ceil((self.start + offset) / step), floor((self.end + offset) / step) + 1)
        form = "%H:%M:%S" if step < 60 else "%d %b %H:%M" if step < 86400 else "%d %b %Y"
        noon = 7200 * (step >= 86400)  # summer time must not turn midnight into the day before
        return [(self.x(time), self.name(time, form, noon)) for time in (number * step - offset for number in numbers)]

    def name(self, time: float, form: str = "%d %b %Y %H:%M", shift: float = 0.0) -> str:
        if self._epoch is None or self._epoch + time > LAST_DATE:
            return rough_duration(time)
        return datetime.fromtimestamp(self._epoch + time + shift, self._zone).strftime(form)


class ValueAxis:
    def __init__(self, highest: float, height: int, show: Callable[[float], str], exact: bool = False) -> None:
        """With `exact` it ends at `highest`, and otherwise at the next round number."""
        highest = highest or 1.0
        unit = 10.0 ** floor(log10(highest / 5))
        self._step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= highest * 0.999)
        self._top = highest if exact else ceil(highest / self._step - 1e-6) * self._step
        self.height, self._show = height, show

    def y(self, value: float) -> float:
        return round((1 - value / self._top) * self.height, 1)

    def ticks(self) -> Ticks:
        values = [number * self._step for number in range(floor(self._top / self._step + 1e-6) + 1)]
        return [(self.y(value), self._show(value)) for value in values]


def line_chart(
    axis: TimeAxis, lines: list[tuple[str, list[float]]], show: Callable[[float], str], top: float = 0.0
) -> Chart:
    """Each line has a colour, and a value for each of so many equal stretches of the axis."""
    values = ValueAxis(max(top, *(max(line) for _, line in lines)), 170, show)
    drawn = []
    for colour, line in lines:
        width = (axis.end - axis.start) / len(line)
        points = (
            f"{axis.x(axis.start + (step + 0.5) * width):g},{values.y(value):g}" for step, value in enumerate(line)
        )
        drawn.append((colour, " ".join(points)))
    return {"height": values.height, "x": axis.ticks(), "y": values.ticks(), "lines": drawn}
