"""The one entry point through which state changes."""

from supple.core import events
from supple.core.errors import UsageError
from supple.core.events import Effect, Event
from supple.core.job import PENDING, TIMEOUT, Job, Run
from supple.core.lifecycle import Lifecycle
from supple.core.machine import Layout, Node
from supple.core.plan import Plan, Planner, grow_problem, requeue_problem, shrink_problem, start_problem
from supple.core.resizing import Resizing, must_settle_first
from supple.core.state import State


class Core:
    def __init__(self, state: State, planner: Planner) -> None:
        self.state = state
        self.planner = planner
        self.plan = Plan()  # the last one, with its reasons
        self._stale = True  # something has happened since that plan was made
        self._lifecycle = Lifecycle(state)
        self._resizing = Resizing(state)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Apply an event and return its effects. One that is refused raises UsageError and changes nothing."""
        if self.state.machine.stale and not isinstance(event, events.NodeEvent):
            self.state.machine.refresh()
        if isinstance(event, events.Schedule):
            self._schedule(now)
        elif isinstance(event, events.Submit):
            job = self._lifecycle.submit(event, self.planner.foresee(event.request, event.user, event.habit), now)
            self._stale = self._stale or self.planner.heeds(self.state, job)
        elif isinstance(event, events.Began):
            self._resizing.begin(event.job, _run(event.job), event.time, now)
        elif isinstance(event, events.Settled):
            self._stale |= self._resizing.settle(event.job, _run(event.job), now)
        elif isinstance(event, events.Reported):
            self._stale |= self._resizing.take_report(event)
        else:
            self._apply(event, now)
            self._stale = True
        self._lifecycle.inform_dependents(now)
        effects, self.state.effects = self.state.effects, []
        if usage := self.state.usage:
            for effect in effects:
                usage.meter(effect.job, now)
                if isinstance(effect, events.Finished):
                    usage.close(effect.job, now)
        self.planner.learn(effects, now)
        return effects

    def next_pass(self, now: float) -> float:
        """When the driver must send Schedule, at the latest."""
        if self._stale:
            return now
        return min(self.plan.wake, min(self.state.expiries.first, self._resizing.next_deadline))

    def _apply(self, event: Event, now: float) -> None:
        lifecycle, resizing = self._lifecycle, self._resizing
        if isinstance(event, events.Exited):
            lifecycle.exit(event, _run(event.job), now)
        elif isinstance(event, events.Ended):
            lifecycle.end(event.job, _run(event.job), event.time)
        elif isinstance(event, events.UnitDone):
            resizing.retire_unit(event.job, _run(event.job), event.rank, now)
        elif isinstance(event, events.Shrink):
            resizing.shrink(event.job, _run(event.job), event.size, event.cause, now)
        elif isinstance(event, events.Ask):
            resizing.ask(event, now)
        elif isinstance(event, events.Split):
            lifecycle.split(event.job, event.index, now)
        elif isinstance(event, events.Hold):
            lifecycle.hold(event.job, event.held, now)
        elif isinstance(event, events.Cancel):
            lifecycle.cancel(event.job, now, event.reason)
        elif isinstance(event, events.Requeue):
            if not _run(event.job).ending:
                lifecycle.stop(event.job, _run(event.job), PENDING, event.reason, now)
        else:
            self._change_node(event)

    def _change_node(self, event: Event) -> None:
        nodes = self.state.machine.nodes
        if isinstance(event, events.NodeUp):
            self.state.machine.put(_joined(nodes.get(event.name), event))
        elif isinstance(event, events.Equip):
            _equip(event.node, event)
        elif isinstance(event, events.NodeDown):
            event.node.up = False
            if event.remove and not event.node.busy:
                del nodes[event.node.name]
        elif isinstance(event, events.Drain):
            event.node.drained = event.reason
        else:
            raise TypeError(f"unknown event {event!r}")
        self.state.machine.stale = True

    def _schedule(self, now: float) -> None:
        state = self.state
        while state.expiries.first <= now:
            job = state.expiries.jobs[0]
            self._lifecycle.stop(job, _run(job), TIMEOUT, "reached its time limit", now)
        self._resizing.force_overdue(now)
        self.plan = self.planner.plan(state, now)
        self._stale = False
        self._commit(self.plan, now)
        self._resizing.answer_requests(self.plan)

    def _commit(self, plan: Plan, now: float) -> None:
        """Check each step against the real state, so that one bad step costs only its own job."""
        if plan.requeues:
            self._requeue(plan, plan.requeues, now)
        for job, (size, cause) in plan.shrinks.items():
            if problem := shrink_problem(job, size):
                plan.faults[job] = problem
            elif not must_settle_first(job, _run(job)):
                self._resizing.shrink(job, _run(job), size, cause, now)
        if self.state.machine.mixed:
            self._give_by_type(plan, now)
        else:
            self._give(plan, plan.starts, plan.grows, now)
        for job, problem in plan.faults.items():
            self._set_aside(job, f"the scheduler could not plan it: {problem}", now)

    def _give_by_type(self, plan: Plan, now: float) -> None:
        """Jobs that name a type of GPU choose first. What the others take is known only to the next pass."""
        for typed in (True, False):
            starts = [(job, layout) for job, layout in plan.starts if bool(job.request.gpu_type) == typed]
            grows = {job: layout for job, layout in plan.grows.items() if bool(job.request.gpu_type) == typed}
            self._give(plan, starts, grows, now)
        for job, layout in [*plan.starts, *plan.grows.items()]:
            if job.request.gpus_for(1) and not job.request.gpu_type and job not in plan.faults:
                self._stale |= any(node.mixed for node in layout)

    def _give(self, plan: Plan, starts: list[tuple[Job, Layout]], grows: dict[Job, Layout], now: float) -> None:
        for job, layout in starts:
            if problem := start_problem(self.state, job, layout):
                plan.faults[job] = problem
            else:
                self._lifecycle.start(job, layout, now)
                if dependents := self.state.dependents:  # a start can release some
                    self._stale |= job in dependents or job.parent in dependents
        for job, layout in grows.items():
            if problem := grow_problem(job, layout):
                plan.faults[job] = problem
            else:
                self._resizing.grow(job, _run(job), layout, now)

    def _requeue(self, plan: Plan, causes: dict[Job, str], now: float) -> None:
        for job, cause in causes.items():
            if problem := requeue_problem(job):
                plan.faults[job] = problem
            else:
                self._lifecycle.stop(job, _run(job), PENDING, cause, now)
                plan.shrinks.pop(job, None)

    def _set_aside(self, job: Job, reason: str, now: float) -> None:
        if job.waiting and not job.held:
            self._lifecycle.hold(job, True, now, reason)
            self._stale = True
        elif job.run and not job.run.ending:
            job.run.growable, job.reason = False, reason
            self.state.effects.append(events.Changed(job))


def _run(job: Job) -> Run:
    assert job.run is not None, f"job {job.id} is {job.state}; its sizes were {job.sizes[-5:]}"
    return job.run


def _joined(known: Node | None, event: events.NodeUp) -> Node:
    node = Node(event.name, event.cpus, event.memory, event.gpus)
    if known and known.busy:
        if (known.total.cpus, known.gpus) != (event.cpus, event.gpus):
            raise UsageError(f"node {event.name} has running jobs, so its CPUs and GPUs cannot change")
        node = known
    elif known:
        node.drained = known.drained
        node.equip_like(known)
    node.up = True
    return node


def _equip(node: Node, event: events.Equip) -> None:
    if len(event.gpu_types) not in (0, len(node.gpus)):
        raise UsageError(f"node {node.name} has {len(node.gpus)} GPUs, so it cannot have {len(event.gpu_types)} types")
    node.features, node.all_features, node.outages = event.features, event.all_features, event.outages
    node.near_cpus, node.fault = event.near_cpus, event.fault
    node.set_gpu_types([name.lower() for name in event.gpu_types] or [""] * len(node.gpus))
