"""The site's rules that can keep a job back however much is free."""

from math import inf

from supple.core import terms
from supple.core.events import Effect
from supple.core.job import Job
from supple.core.machine import NOWHERE, Node, Resources, best_rooms, room, size_of
from supple.core.plan import LIMITED, Wait
from supple.core.queue import ANY
from supple.core.request import Request
from supple.policy.draft import Draft
from supple.policy.space import kept
from supple.policy.stages import Limit


class Holding:
    """What one user's jobs hold for good, and the most that they may."""

    def __init__(self, limits: terms.Limits) -> None:
        self.jobs: list[Job] = []
        self.cpus = 0
        self.gpus = 0
        self.max_jobs: int = limits.max_jobs or ANY
        self.max_cpus: int = limits.max_cpus or ANY
        self.max_gpus: int = ANY if limits.max_gpus is None else limits.max_gpus


class UserLimits(Limit):
    def __init__(self, site: terms.Terms) -> None:
        self._site = site
        self._limits: dict[str, terms.Limits] = {}
        self._draft: Draft | None = None  # that for which the holdings are
        self._holdings: dict[str, Holding] = {}
        self._counted = 0  # of its admissions

    def narrow(self, draft: Draft, job: Job) -> None:
        holding, request = self._holding(draft, job.user), job.request
        cpus, gpus = holding.max_cpus - holding.cpus, holding.max_gpus - holding.gpus
        for other, layout in draft.plan.grows.items():
            if other.user == job.user and not other.request.malleable:
                cpus -= size_of(layout) * other.request.cpus
                gpus -= _most_gpus(other.request, size_of(layout))
        if gpus < _most_gpus(request, request.largest):
            cpus = min(cpus, gpus // (request.gpus + request.node_gpus or 1) * request.cpus)
        draft.ceiling = min(draft.ceiling, max(cpus, 0))

    def check(self, draft: Draft, job: Job) -> Wait | None:
        holding, request = self._holding(draft, job.user), job.request
        if len(holding.jobs) >= holding.max_jobs or holding.cpus >= holding.max_cpus:
            draft.sieve.users = {job.user, *(draft.sieve.users or ())}
        for noun, held, needed, most in (
            ("running jobs", len(holding.jobs), 1, holding.max_jobs),
            ("CPUs", holding.cpus, request.least_cpus, holding.max_cpus),
            ("GPUs", holding.gpus, _most_gpus(request, request.smallest), holding.max_gpus),
        ):
            if needed and held + needed > most:
                message = f"User {job.user} may have {most} {noun} and has {held}; this job needs {needed}."
                return Wait(LIMITED, holding.jobs if needed <= most else [], message=message)
        return None

    def _holding(self, draft: Draft, user: str) -> Holding:
        if draft is not self._draft:
            self._draft, self._holdings, self._counted = draft, {}, 0
            for job in draft.state.timeline.jobs:
                if job.run:
                    size = kept(job, job.run) if job.request.malleable else job.run.allocation.size
                    self._add(job, size, job.run.allocation.gpu_count(size))
        for admission in draft.admitted[self._counted :]:
            self._add(admission.job, admission.size, _most_gpus(admission.job.request, admission.size))
        self._counted = len(draft.admitted)
        return self._of(user)

    def _add(self, job: Job, size: int, gpus: int) -> None:
        holding = self._of(job.user)
        holding.jobs.append(job)
        holding.cpus += size * job.request.cpus
        holding.gpus += gpus

    def _of(self, user: str) -> Holding:
        if user not in self._holdings:
            if user not in self._limits:
                self._limits[user] = self._site.limits_of(user)
            self._holdings[user] = Holding(self._limits[user])
        return self._holdings[user]


def _most_gpus(request: Request, units: int) -> int:
    """However they come to be spread over nodes."""
    return units * request.gpus + min(units, request.max_nodes) * request.node_gpus


class Window:
    def __init__(self, name: str, reservation: terms.Reservation) -> None:
        self.name = name
        self.start: float = reservation.start
        self.end: float = reservation.end
        self.nodes: list[str] = reservation.nodes
        self.cpus: int = reservation.cpus or ANY


class Windows(Limit):
    """Advance reservations. A job that could still be running when one begins is kept off its CPUs."""

    def __init__(self, reservations: dict[str, terms.Reservation]) -> None:
        self._windows = {name: Window(name, reservation) for name, reservation in reservations.items()}

    def narrow(self, draft: Draft, job: Job) -> None:
        nodes = draft.state.machine.nodes
        for window in self._in_the_way(draft, job):
            draft.wake_at(window.end)
            inside = _held_inside(draft, window)
            for node in [nodes[name] for name in window.nodes if name in nodes] if window.nodes else nodes.values():
                unused = max(min(window.cpus, node.total.cpus) - inside.get(node, 0), 0)
                draft.withheld[node] = draft.withheld.get(node, 0) + unused

    def check(self, draft: Draft, job: Job) -> Wait | None:
        own = self._windows.get(job.request.reservation)
        if own and draft.now < own.start:
            draft.wake_at(own.start)
            return Wait(LIMITED, [], own.start, message=f"Its reservation, {own.name}, has not begun.")
        windows = self._in_the_way(draft, job)
        if not windows or not draft.state.machine.usable_for(job.request) or _fits_beside(draft, job, windows):
            return None
        first = min(windows, key=_start)
        gap = max(first.start - draft.now, 0.0) * job.request.slowest_pace(job.request.smallest)
        return Wait(
            LIMITED, [], first.end, gap, f"It could run into reservation {first.name}, and does not fit beside it."
        )

    def remark(self, draft: Draft, job: Job) -> str:
        names = [window.name for window in self._in_the_way(draft, job)]
        return f"It is kept off what is reserved for {', '.join(names)}, which it could run into." if names else ""

    def _in_the_way(self, draft: Draft, job: Job) -> list[Window]:
        request = job.request
        end = draft.state.timeline.times.get(job, draft.now + request.expected_run(request.smallest))
        return [
            window
            for window in self._windows.values()
            if draft.now < window.end and window.start < end and window.name != request.reservation
        ]


def _held_inside(draft: Draft, window: Window) -> dict[Node, int]:
    """By the reservation's own jobs. Once it has begun, that part needs no keeping while they run."""
    held: dict[Node, int] = {}
    for job in draft.state.timeline.jobs if draft.now >= window.start else ():
        if job.run and job.request.reservation == window.name:
            for node, units in job.run.allocation.layout(kept(job, job.run)).items():
                held[node] = held.get(node, 0) + units * job.request.cpus
    return held


def _fits_beside(draft: Draft, job: Job, windows: list[Window]) -> bool:
    """If no other job ran."""
    rooms, taken = {}, dict[str, int]()
    for window in windows:
        for name in window.nodes or draft.state.machine.nodes:
            taken[name] = taken.get(name, 0) + window.cpus
    for name, node in draft.state.machine.nodes.items():
        left = Resources(node.total.cpus - taken.get(name, 0), node.total.memory, node.total.gpus)
        if node.usable and (units := room(job.request, node, left, 0)):
            rooms[node] = units
    return size_of(best_rooms(job.request, rooms, NOWHERE)) >= job.request.smallest


def _start(window: Window) -> float:
    return window.start


class Exclusion(Limit):
    """While a job of an exclusive class waits, no other starts."""

    def __init__(self, classes: set[str]) -> None:
        self._classes = classes
        self._waiting: dict[Job, None] = {}

    def check(self, draft: Draft, job: Job) -> Wait | None:
        if job.request.service in self._classes:
            return None
        for other in self._waiting:
            if draft.state.machine.usable_for(other.request):
                return Wait(LIMITED, [other], inf, 0.0, f"Nothing else starts while job {other.id} waits.")
        return None

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            if effect.job.request.service in self._classes and effect.job.queued:
                self._waiting[effect.job] = None
            else:
                self._waiting.pop(effect.job, None)
