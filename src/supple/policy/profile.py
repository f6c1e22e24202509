from math import inf

from supple.core.timeline import count_up_to


class Profile:
    """How many CPUs are booked over time. Step i lasts from times[i] up to times[i + 1], and the last for ever."""

    def __init__(self) -> None:
        self.times: list[float] = [-inf]
        self.booked: list[int] = [0]

    def forget_before(self, now: float) -> None:
        if passed := self._step(now):
            del self.times[:passed], self.booked[:passed]
        self.times[0] = now

    def book(self, start: float, end: float, cpus: int) -> None:
        """A negative number takes a booking back."""
        start = max(start, self.times[0])
        if start >= end:
            return
        first = self._split(start)
        last = self._split(end) if end < inf else len(self.times)
        for step in range(first, last):
            self.booked[step] += cpus
        self._join(last)
        self._join(first)

    def earliest(self, since: float, seconds: float, most: int, known: float) -> float:
        """The first start from `since` on with at most `most` booked throughout. From `known` on there is room."""
        times, booked = self.times, self.booked
        start = since
        for step in range(self._step(since), len(times)):
            if times[step] >= min(start + seconds, known):
                break
            if booked[step] > most:
                start = times[step + 1] if step + 1 < len(times) else inf
        return min(start, known)

    def _step(self, time: float) -> int:
        return max(count_up_to(self.times, time) - 1, 0)

    def _split(self, time: float) -> int:
        step = self._step(time)
        if self.times[step] < time:
            step += 1
            self.times.insert(step, time)
            self.booked.insert(step, self.booked[step - 1])
        return step

    def _join(self, step: int) -> None:
        if 0 < step < len(self.times) and self.booked[step] == self.booked[step - 1]:
            self.times.pop(step)
            self.booked.pop(step)
