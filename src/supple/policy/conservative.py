"""Conservative backfilling: every job books a start when it arrives, and a booking only ever moves earlier.

Bookings count CPUs, and an array books for one task. A job that is due and lacks anything else
waits under the admit stage's reservation.
"""

from collections.abc import Iterator
from math import inf

from supple.core.events import Accepted, Effect, Finished, Start
from supple.core.job import Job
from supple.core.request import Request
from supple.core.state import State
from supple.policy.draft import Draft
from supple.policy.profile import Profile
from supple.policy.stages import Order


class Booking:
    __slots__ = ("cpus", "job", "moves_before", "seconds", "serial", "start")

    def __init__(self, job: Job, size: int) -> None:
        self.job = job
        self.cpus = size * job.request.cpus
        self.seconds = job.request.expected_run(size)
        self.start = inf
        self.serial = 0  # jobs that are due together start in the order in which they got that time
        self.moves_before = 0  # in the sweep under way


class Bookings(Order):
    def __init__(self) -> None:
        self._profile = Profile()
        self._unbooked: list[Job] = []
        self._waiting: list[Booking] = []  # in order of arrival
        self._running: dict[Job, Booking] = {}
        self._due: list[Booking] = []
        self._next_start = inf
        self._sweeps_owed = 0  # one for each job that has ended
        self._serial = 0
        self._booked_for = 0  # the machine's CPUs; 0 if a job may have been held or cancelled since

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            job = effect.job
            if isinstance(effect, Accepted):
                self._unbooked.append(job)
            elif isinstance(effect, Start):
                self._running[job] = Booking(job, job.sizes[-1][1])
                self._move(self._running[job], now)
            elif isinstance(effect, Finished) and job in self._running:
                self._move(self._running.pop(job), inf)
                self._sweeps_owed += 1
            elif not (job.queued or job.run):
                self._booked_for = 0

    def is_idle(self, state: State, now: float) -> bool:
        return False

    def walk(self, draft: Draft) -> Iterator[Job]:
        now, cpus = draft.now, draft.state.machine.cpus
        self._profile.forget_before(now)
        self._due = self._still_queued(self._due)
        if cpus != self._booked_for:
            self._waiting, self._booked_for = self._still_queued(self._waiting), cpus
            self._sweeps_owed += bool(self._waiting)
        if not self._book_arrivals(now, cpus) and self._sweeps_owed:
            self._sweeps_owed -= 1
            self._sweep(now, cpus)
        if self._next_start <= now:
            self._collect_due(now)
        draft.wake_at(now if self._sweeps_owed else self._next_start)
        return self._due_first(draft)

    def _due_first(self, draft: Draft) -> Iterator[Job]:
        yield from [booking.job for booking in self._due if booking.job.queued]
        if self._due and not (draft.admitted or draft.state.running):  # a limit keeps them back, perhaps for another
            yield from [booking.job for booking in self._waiting if booking.job.queued]

    def _still_queued(self, bookings: list[Booking]) -> list[Booking]:
        """The others have started, or been held or cancelled, and give their time back."""
        for booking in bookings:
            if not booking.job.queued:
                self._move(booking, inf)
                self._unbooked.append(booking.job)
        return [booking for booking in bookings if booking.job.queued]

    def _book_arrivals(self, now: float, cpus: int) -> bool:
        arrivals = [job for job in self._unbooked if job.queued]
        self._unbooked = [job for job in self._unbooked if job.waiting and not job.queued]
        for job in arrivals:
            self._waiting.append(booking := Booking(job, job.request.smallest))
            self._advance(booking, now, cpus)
        return bool(arrivals)

    def _sweep(self, now: float, cpus: int) -> None:
        """No job can start before the last of its kind, unless room has come free there since."""
        freed: list[float] = []  # from when each move has left room
        last: dict[Request, Booking] = {}
        for booking in self._waiting:
            old = booking.start
            if old <= now:
                continue
            since = now
            if other := last.get(booking.job.request):
                bound = min(other.start, old)
                for move in range(other.moves_before, len(freed)):
                    bound = min(bound, freed[move])
                since = bound if bound == other.start else max(bound - booking.seconds, now)
            self._advance(booking, since, cpus)
            if booking.start < old:
                freed.append(max(old, booking.start + booking.seconds))
            last[booking.job.request], booking.moves_before = booking, len(freed)

    def _advance(self, booking: Booking, since: float, cpus: int) -> None:
        """To its earliest start, with all other bookings staying where they are."""
        start = self._profile.earliest(since, booking.seconds, cpus - booking.cpus, booking.start)
        if start < booking.start:
            self._move(booking, start)
            self._serial += 1
            booking.serial = self._serial
            self._next_start = min(self._next_start, start)

    def _collect_due(self, now: float) -> None:
        self._due += sorted([booking for booking in self._waiting if booking.start <= now], key=_serial)
        self._waiting = [booking for booking in self._waiting if booking.start > now]
        self._next_start = inf
        for booking in self._waiting:
            self._next_start = min(self._next_start, booking.start)

    def _move(self, booking: Booking, start: float) -> None:
        old, end, cpus = booking.start, start + booking.seconds, booking.cpus
        self._profile.book(max(old, end) if start < old else old, old + booking.seconds, -cpus)
        self._profile.book(start, min(old, end) if start < old else end, cpus)  # where the two overlap, it stays
        booking.start = start


def _serial(booking: Booking) -> int:
    return booking.serial
