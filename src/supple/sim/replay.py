"""Drives the core with a virtual clock, playing the part of users and of their programs.

Events come one at a time, each followed by its own pass. Within one instant, submissions come before
ends, and ends come in the order of their starts. A job that ends at its limit was known to be going,
so it is gone before any of them.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from supple.core import events
from supple.core.core import Core
from supple.core.errors import SuppleError, UsageError
from supple.core.job import PENDING, Job
from supple.core.timeline import Timeline
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import RIGID, Scaling
from supple.formats.site import Site
from supple.policy.policy import Policy
from supple.sim.elasticity import Elasticity
from supple.sim.requests import Requests
from supple.sim.scenario import build_machine
from supple.sim.schedule import Schedule, Sizes

TICK_JOBS: Final = 256
SIZES_REPORTED: Final = 4
PASS: Final = events.Schedule()


class Progress:
    """How far a job has come that may run at other sizes than the logged one."""

    def __init__(self, scaling: Scaling, work: float) -> None:
        self.scaling = scaling
        self.work = work  # in seconds at the logged size
        self.done = 0.0
        self.since = inf  # when it last began to work
        self.speed = 0.0
        self.asks = list(reversed(scaling.asks))
        self.sizes: Sizes = []

    def change(self, size: int, now: float, pause: float) -> None:
        self.done += self.speed * max(now - self.since, 0.0)
        self.since, self.speed = now + pause, self.scaling.speed(size)
        self.sizes.append((now, size))

    def lose_all(self, now: float) -> None:
        self.done, self.since, self.speed = 0.0, inf, 0.0
        self.asks = list(reversed(self.scaling.asks))
        self.sizes.append((now, 0))

    def next_step(self, now: float) -> float:
        """When it next asks for a size, or else ends."""
        left = self.work * (self.asks[-1][0] if self.asks else 1.0) - self.done
        return max(self.since + left / self.speed, now) if left > 0 else now


def _unchanged(size: int) -> float:
    return 1.0


class Replay:
    def __init__(self, jobs: list[LoggedJob], site: Site, policy: Policy, elasticity: Elasticity | None) -> None:
        """The jobs are in order of submission. Without `elasticity`, each asks for its logged size alone."""
        self._jobs = jobs
        self._policy = policy
        self._elasticity = elasticity
        self._requests = Requests(site)
        self._terms = policy.terms if policy.terms.restricts else None
        self._pooled = site.pooled
        self._state = policy.new_state()
        self._state.machine = build_machine(site)
        self._core = Core(self._state, policy)
        self._agenda = Timeline()  # running jobs, by when they next do something
        self._progress: dict[Job, Progress] = {}
        self._schedule = Schedule([0.0] * len(jobs), [0.0] * len(jobs), {})
        self._arrived = self._ended = 0
        self._next_arrival = jobs[0].submit if jobs else inf
        self._tick: Callable[[int], object] | None = None

    def run(self, tick: Callable[[int], object] | None = None) -> Schedule:
        """Now and then, `tick` is told how many more jobs have ended."""
        self._tick = tick
        now = self._next_arrival
        while now < inf:
            self._play(now)
            now = min(min(self._next_arrival, self._agenda.first), self._core.next_pass(now))
        if self._state.jobs:
            job = next(iter(self._state.jobs.values()))
            raise SuppleError(f"job {self._logged(job).id} never started: {job.reason or 'the policy left it waiting'}")
        return self._schedule

    def _play(self, now: float) -> None:
        due = self._take_due(now) if self._agenda.first == now else None
        while self._next_arrival == now:
            self._submit(now)
        if due:
            for job in due:
                if job.run and job not in self._progress:
                    self._end(job, now)
                self._send(PASS, now)
        if self._core.next_pass(now) <= now:
            self._send(PASS, now)

    def _take_due(self, now: float) -> list[Job]:
        due = []
        while self._agenda.first == now:
            due.append(job := self._agenda.jobs[0])
            self._agenda.discard(job)
            progress = self._progress.get(job) if self._progress else None
            if progress and progress.asks:
                self._send(events.Ask(job, progress.asks.pop()[1], inside=True), now)
                self._agenda.set(job, progress.next_step(now))
            elif progress or self._logged(job).run == job.request.limit:
                self._end(job, now)
        return due

    def _submit(self, now: float) -> None:
        logged = self._jobs[self._arrived]
        self._arrived += 1
        self._next_arrival = self._jobs[self._arrived].submit if self._arrived < len(self._jobs) else inf
        scaling = self._scaling(logged, self._elasticity) if self._elasticity else None
        request = self._requests.flexible(logged, scaling) if scaling else self._requests.rigid(logged)
        if self._terms:
            try:
                request = self._requests.under(self._terms, request, logged.user)
            except UsageError:  # only as it was logged is it known to be allowed
                scaling, request = None, self._requests.under(self._terms, self._requests.rigid(logged), logged.user)
            if request.requeue and not scaling:
                scaling = Scaling(RIGID, logged.size, logged.size, logged.size, _unchanged)
        job = self._core.handle(events.Submit(request, logged.user), now)[0].job
        if scaling:
            self._progress[job] = Progress(scaling, logged.run)
        if self._policy.heeds(self._state, job):
            self._send(PASS, now)

    def _scaling(self, logged: LoggedJob, elasticity: Elasticity) -> Scaling | None:
        if not (logged.scaling or elasticity.applies) or (not self._pooled and logged.needs and logged.needs.gpus):
            return None
        scaling = elasticity.scaling(logged, self._state.machine.cpus)
        return scaling if scaling and self._state.machine.usable_for(self._requests.flexible(logged, scaling)) else None

    def _send(self, event: events.Event, now: float) -> None:
        for effect in self._core.handle(event, now):
            job = effect.job
            if isinstance(effect, events.Start):
                self._start(job, now)
            elif isinstance(effect, events.Resize) and self._elasticity and job.run:
                self._report(job, now)
                self._core.handle(events.Settled(job), now)
                self._run_on(job, now, self._elasticity.pause)
            elif isinstance(effect, events.Stop):
                self._agenda.discard(job)
                if job.run and job.run.ending == PENDING:
                    self._core.handle(events.Ended(job, now), now)
                    self._progress[job].lose_all(now)
                else:  # at its limit, which is when its work is done
                    self._end(job, now)

    def _report(self, job: Job, now: float) -> None:
        """As it leaves a size, it says how fast it was there. It never says how much is left."""
        progress = self._progress[job]
        if self._policy.personal and now > progress.since and len(progress.sizes) <= SIZES_REPORTED:
            seconds = now - progress.since
            self._core.handle(events.Reported(job, progress.sizes[-1][1], progress.speed * seconds, seconds), now)

    def _start(self, job: Job, now: float) -> None:
        if len(job.sizes) == 1:
            self._schedule.starts[job.number - 1] = now
        if self._progress and job in self._progress:
            self._run_on(job, now, 0.0)
        else:
            self._agenda.set(job, now + self._logged(job).run)

    def _run_on(self, job: Job, now: float, pause: float) -> None:
        progress = self._progress[job]
        progress.change(job.sizes[-1][1], now, pause)
        self._agenda.set(job, progress.next_step(now))
        self._core.handle(events.Began(job, now + pause), now)

    def _end(self, job: Job, now: float) -> None:
        self._core.handle(events.Ended(job, now), now)
        self._schedule.ends[job.number - 1] = now
        if self._progress and job in self._progress:
            self._schedule.set_sizes(job.number - 1, self._progress.pop(job).sizes)
        self._ended += 1
        if self._tick and self._ended % TICK_JOBS == 0:
            self._tick(TICK_JOBS)

    def _logged(self, job: Job) -> LoggedJob:
        return self._jobs[job.number - 1]
