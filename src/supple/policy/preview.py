"""Estimates when a pending job will start, by running the policy ahead on a copy of the state.

No job arrives, every job succeeds, and each runs for as long as its kind usually does, or else to its limit.
"""

from math import inf
from typing import Final

from supple.core import events
from supple.core.allocation import Allocation, Block
from supple.core.bill import Bill
from supple.core.core import Core
from supple.core.job import Array, Job, Notice, Run
from supple.core.machine import Node
from supple.core.measures import Measures
from supple.core.queue import Sieve
from supple.core.state import State
from supple.core.timeline import Timeline
from supple.policy.history import History, Odometer, reported_seconds, speed
from supple.policy.policy import Policy
from supple.policy.presets import build

MOST_COPIED: Final = 2000  # pending jobs
MOST_EFFORT: Final = 200_000  # the controller does nothing else meanwhile
PASS_EFFORT: Final = 50


class Estimate:
    def __init__(self, time: float, rough: bool) -> None:
        self.time = time  # infinite if it depends on jobs of which nothing is known
        self.rough = rough  # the job lies too deep to run ahead to, so this divides the work before it by the CPUs


def estimate_start(policy: Policy, state: State, job: Job, now: float) -> Estimate:
    """`job` may be a stand-in for a task that has no record yet."""
    record = state.jobs[job.number]
    chosen = _relevant(policy, state, record, now)
    if chosen is None:
        return _by_work(policy, state, record, job.index, now)
    twin = build(policy.terms, policy.experience.copy())
    ahead = _copy(twin, state, chosen, now)
    twin.resume(ahead, now)
    return Preview(twin, ahead, now).until_start(ahead.jobs[job.number], job.index)


class Preview:
    def __init__(self, policy: Policy, state: State, now: float) -> None:
        self._policy = policy
        self._state = state
        self._core = Core(state, policy)
        self._now = now
        self._agenda = Timeline()  # the jobs that end before their limits
        self._work: dict[Job, float] = {}  # all that each running job will do

    def until_start(self, job: Job, index: int | None) -> Estimate:
        state, effort = self._state, 0
        for running in list(state.timeline.jobs):
            self._obey(running)
        while effort < MOST_EFFORT:
            while self._agenda.first <= self._now:
                self._end(self._agenda.jobs[0])
            for effect in self._core.handle(events.Schedule(), self._now):
                started = effect.job
                if (
                    isinstance(effect, events.Start)
                    and job in (started, started.parent)
                    and index in (None, started.index)
                ):
                    return Estimate(self._now, False)
                self._obey(started)
            effort += PASS_EFFORT + len(state.flexible) + len(self._core.plan.waits) + state.running // 10
            if job.ended is not None or (self._agenda.first == state.expiries.first == inf and self._is_at_rest()):
                return Estimate(inf, False)
            self._now = min(self._agenda.first, self._core.next_pass(self._now))
        return _by_work(self._policy, state, job, index, self._now)

    def _is_at_rest(self) -> bool:
        """Elastic jobs are reviewed for ever, which starts nothing."""
        plan = self._core.plan
        timed = [wait for wait in plan.waits.values() if self._now < wait.until < inf]
        return self._core.next_pass(self._now) > self._now and (
            plan.wake == inf or bool(self._state.flexible and not timed)
        )

    def _obey(self, job: Job) -> None:
        if job.run and job.run.ending:
            self._end(job)
        elif job.run:
            if job.run.notice:
                self._core.handle(events.Settled(job), self._now)
            self._core.handle(events.Began(job, self._now), self._now)
            done = Odometer().read(job, self._now)
            if job not in self._work:
                self._work[job] = done + _seconds_left(self._policy.experience.history, job, self._now)
            left = max(self._work[job] - done, 0.0)
            if left < inf:
                self._agenda.set(job, self._now + left / speed(job, job.run.allocation.size))

    def _end(self, job: Job) -> None:
        self._agenda.discard(job)
        self._work.pop(job, None)
        self._core.handle(events.Ended(job, self._now), self._now)


def _seconds_left(history: History, job: Job, now: float) -> float:
    """At its preferred size. Infinite if only its limit is known."""
    if job.run and (reported := reported_seconds(job)) >= 0:
        return reported
    done = Odometer().read(job, now) if job.run else 0.0
    longer = [seconds for seconds in history.usual(job) if seconds > done]
    return longer[len(longer) // 2] - done if longer else inf


def _by_work(policy: Policy, state: State, job: Job, index: int | None, now: float) -> Estimate:
    history, work = policy.experience.history, 0.0
    for other in state.timeline.jobs:
        if other.run:
            left = min(_seconds_left(history, other, now), state.timeline.times[other] - now)
            work += left * other.run.allocation.size * other.request.cpus
    each: dict[object, float] = {}
    for other in policy.order.line(state, now, Sieve()):
        request = other.request
        if request not in each:
            each[request] = min(_seconds_left(history, other, now), request.limit) * request.preferred * request.cpus
        if count := _tasks_before(other, index) if other is job else other.waiting:
            work += each[request] * count
        if other is job:
            break
    return Estimate(now + work / max(state.machine.cpus, 1), True)


def _tasks_before(job: Job, index: int | None) -> int:
    if job.array is None or index is None:
        return 0
    return sum([len(range(part.start, min(part.stop, index), part.step)) for part in job.array.unsplit])


def _relevant(policy: Policy, state: State, job: Job, now: float) -> list[Job] | None:
    """The jobs to copy, or None if too many come before this one."""
    if len(state.jobs) - state.running <= MOST_COPIED:
        return list(state.jobs.values())
    found = list(state.timeline.jobs)
    for position, other in enumerate(policy.order.line(state, now, Sieve())):
        if position == MOST_COPIED:
            break
        found.append(other)
    if job.queued and job not in found:
        return None
    chosen, most = {job, *found}, state.running + 2 * MOST_COPIED
    found = list(chosen)
    while found and len(chosen) <= most:
        other = found.pop()
        related = {earlier for _, earlier in other.dependencies or ()} | ({other.parent} if other.parent else set())
        related |= set(other.array.active.values()) if other.array else set()
        found += related - chosen
        chosen |= related
    return None if found else sorted(chosen, key=_number)


def _number(job: Job) -> int:
    return job.number


def _copy(policy: Policy, state: State, jobs: list[Job], now: float) -> State:
    twin = policy.new_state()
    twin.next_number = state.next_number
    for name, node in state.machine.nodes.items():
        twin.machine.nodes[name] = other = Node(name, node.total.cpus, node.total.memory, node.gpus, node.network)
        other.up, other.drained = node.up, node.drained
        other.equip_like(node)
    twin.machine.refresh()
    copies = {job: _copy_job(job, twin) for job in jobs}
    for job, other_job in copies.items():
        other_job.parent = copies[job.parent] if job.parent else None
        other_job.dependencies = {(kind, copies[earlier]) for kind, earlier in job.dependencies or ()} or None
        twin.add(other_job, now)
    twin.machine.open = {twin.machine.nodes[node.name]: None for node in state.machine.open}
    if state.usage and twin.usage:
        for (account, user), holder in state.usage.holders.items():
            twin.usage.add(twin.usage.holder(account, user), holder.totals)
        for job in twin.timeline.jobs:
            twin.usage.resume(job, now)
    return twin


def _copy_job(job: Job, state: State) -> Job:
    twin = Job(job.number, job.request, job.submitted, job.user)
    twin.habit, twin.ready, twin.state, twin.started = job.habit, job.ready, job.state, job.started
    twin.held, twin.any_dependency, twin.sizes = job.held, job.any_dependency, list(job.sizes)
    if job.index is not None:
        twin.make_task(job.array_number, job.index)
    if array := job.array:
        twin.array = Array(array.indices, array.throttle)
        twin.array.unsplit, twin.array.waiting, twin.array.outcomes = (
            list(array.unsplit),
            array.waiting,
            dict(array.outcomes),
        )
    twin.measures = Measures.restored(job.measures.saved()) if job.measures else None
    twin.bill = Bill.restored(job.bill.saved()) if job.bill else None
    twin.run = _copy_run(job.run, state) if job.run else None
    return twin


def _copy_run(run: Run, state: State) -> Run:
    twin, machine = Run(Allocation(run.allocation.request)), state.machine
    shared = dict(run.allocation.node_gpus)
    for block in run.allocation.blocks:
        node = machine.nodes[block.node.name]
        twin.allocation.add(machine, Block(node, block.rank, block.units, block.gpus), shared.pop(block.node, []))
    twin.notice = Notice(run.notice.size, run.notice.cause, inf) if run.notice else None
    twin.asked, twin.growable, twin.ending = run.asked, run.growable, run.ending
    twin.pace, twin.clock_used, twin.clock_since = run.pace, run.clock_used, run.clock_since
    return twin
