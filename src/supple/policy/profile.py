from math import inf

from supple.core.job import Job
from supple.core.timeline import count_up_to
from supple.policy.draft import Draft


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

    def most_booked(self, start: float, end: float) -> int:
        first = self._step(start)
        return max(
            [self.booked[step] for step in range(first, len(self.times)) if step == first or self.times[step] < end]
        )

    def copy(self) -> "Profile":
        profile = Profile()
        profile.times, profile.booked = self.times.copy(), self.booked.copy()
        return profile

    def book_earliest(self, draft: Draft, job: Job) -> float:
        """At its smallest size. Returns its start."""
        request = job.request
        seconds = request.expected_run(request.smallest)
        start = self.earliest(draft.now, seconds, draft.state.machine.cpus - request.least_cpus, inf)
        self.book(start, start + seconds, request.least_cpus)
        return start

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


def committed(draft: Draft) -> Profile:
    """What running and admitted jobs hold that cannot be taken back, until their expected ends."""
    profile = Profile()
    held = sum([draft.returned(job) for job in draft.ends.jobs])
    profile.times[0], profile.booked[0] = draft.now, held
    for job, end in zip(draft.ends.jobs, draft.ends.sorted_times, strict=True):
        if end < inf:
            held -= draft.returned(job)
            if end > profile.times[-1]:
                profile.times.append(end)
                profile.booked.append(held)
            profile.booked[-1] = held
    for admission in draft.admitted:
        profile.book(draft.now, admission.end, admission.size * admission.job.request.cpus)
    return profile
