"""The site's rules that can keep a job back however much is free."""

from math import inf

from supple.core import terms
from supple.core.events import Effect
from supple.core.job import Job
from supple.core.machine import NOWHERE, Node, best_rooms, room, size_of
from supple.core.plan import LIMITED, Wait
from supple.core.queue import ANY
from supple.core.request import Request
from supple.policy.draft import Draft
from supple.policy.space import kept
from supple.policy.stages import Limit, focus, held_back


class Holding:
    """What one user's jobs hold for good, and the most that they may."""

    def __init__(self, limits: terms.Limits) -> None:
        self.jobs: list[Job] = []
        self.cpus = 0
        self.gpus = 0
        self.first: dict[str, Job] = {}  # by noun, its oldest job that waits for its others to give some back
        self.max_jobs: int = limits.max_jobs or ANY
        self.max_cpus: int = limits.max_cpus or ANY
        self.max_gpus: int = ANY if limits.max_gpus is None else limits.max_gpus


class UserLimits(Limit):
    def __init__(self, site: terms.Terms) -> None:
        self._site = site
        self._pressing = {name for name, service in site.classes.items() if service.preempts or service.exclusive}
        self._limits: dict[str, terms.Limits] = {}
        self._draft: Draft | None = None  # that for which the holdings are
        self._holdings: dict[str, Holding] = {}
        self._counted = 0  # of its admissions
        self._claims = 0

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
            first = holding.first.get(noun)
            if needed and held + needed > most:
                if needed <= most and (first is None or job.turn < first.turn):
                    holding.first[noun] = job
                message = (
                    f"The limit on {noun} for user {job.user} is {most}, with {held} in use; this job needs {needed}."
                )
                return Wait(LIMITED, holding.jobs if needed <= most else [], message=message)
            # Small jobs could otherwise keep the user at the limit for ever.
            if needed and first and first.turn < job.turn and request.service not in self._pressing:
                return Wait(LIMITED, [first], message=f"Job {first.id} comes first under the user's limit on {noun}.")
        return None

    def _holding(self, draft: Draft, user: str) -> Holding:
        if draft is not self._draft:
            self._draft, self._holdings, self._counted, self._claims = draft, {}, 0, 0
            for job in draft.state.timeline.jobs:
                if job.run:
                    size = kept(job, job.run) if job.request.malleable else job.run.allocation.size
                    self._add(job, size, job.run.allocation.gpu_count(size))
        for admission in draft.admitted[self._counted :]:
            self._add(admission.job, admission.size, _most_gpus(admission.job.request, admission.size))
        for job in draft.claimed[self._claims :]:
            self._add(job, job.request.smallest, _most_gpus(job.request, job.request.smallest))
        self._counted, self._claims = len(draft.admitted), len(draft.claimed)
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
        windows = self._in_the_way(draft, job)
        for window in windows:
            draft.wake_at(window.end)
        for node, cpus in _peak(draft, windows, [_held_inside(draft, window) for window in windows]).items():
            draft.withheld[node] = draft.withheld.get(node, 0) + cpus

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
        windows = self._in_the_way(draft, job)
        if not windows:
            return ""
        first = min(windows, key=_start)
        gap = int((first.start - draft.now) * job.request.slowest_pace(job.request.smallest))
        advice = f"; with a time limit under {gap // 60}:{gap % 60:02} it would end before that" if gap > 0 else ""
        return f"It is kept off the CPUs of reservation {first.name}, which it could run into{advice}."

    def _in_the_way(self, draft: Draft, job: Job) -> list[Window]:
        request = job.request
        end = draft.state.timeline.times.get(job, draft.now + request.limit / request.slowest_pace(request.smallest))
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


def _peak(draft: Draft, windows: list[Window], inside: list[dict[Node, int]]) -> dict[Node, int]:
    """The most CPUs of each node that the windows keep unused at any one time."""
    nodes, peak = draft.state.machine.nodes, dict[Node, int]()
    for moment in {window.start for window in windows}:
        unused: dict[Node, int] = {}
        for window, held in zip(windows, inside, strict=True):
            for name in (window.nodes or nodes) if window.start <= moment < window.end else ():
                if node := nodes.get(name):
                    unused[node] = unused.get(node, 0) + max(min(window.cpus, node.total.cpus) - held.get(node, 0), 0)
        peak |= {node: max(cpus, peak.get(node, 0)) for node, cpus in unused.items()}
    return peak


def _fits_beside(draft: Draft, job: Job, windows: list[Window]) -> bool:
    """If no other job ran."""
    rooms, taken = {}, _peak(draft, windows, [{} for _ in windows])
    for node in draft.state.machine.nodes.values():
        left = node.total.without_cpus(taken.get(node, 0))
        if node.usable and (units := room(job.request, node, left, 0)):
            rooms[node] = units
    return size_of(best_rooms(job.request, rooms, NOWHERE)) >= job.request.smallest


def _start(window: Window) -> float:
    return window.start


class Exclusion(Limit):
    """While a job of an exclusive class waits only for room, no other starts outside a reservation."""

    def __init__(self, classes: set[str], others: list[Limit]) -> None:
        self._classes = classes
        self._others = others
        self._waiting: dict[Job, None] = {}

    def check(self, draft: Draft, job: Job) -> Wait | None:
        if not self._waiting or job.request.service in self._classes or job.request.reservation:
            return None
        for other in self._waiting:
            if draft.state.machine.usable_for(other.request) and held_back(draft, other, self._others) is None:
                return Wait(LIMITED, [other], inf, 0.0, f"Nothing else starts while job {other.id} waits.")
        focus(draft, job, self._others)
        return None

    def learn(self, effects: list[Effect], now: float) -> None:
        for effect in effects:
            if effect.job.request.service in self._classes and effect.job.queued:
                self._waiting[effect.job] = None
            else:
                self._waiting.pop(effect.job, None)
