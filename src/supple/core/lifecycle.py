"""How jobs enter, start and end, and what that means for their arrays and dependents."""

from supple.core.allocation import Allocation
from supple.core.errors import UsageError
from supple.core.events import Accepted, Changed, Exited, Finished, Requeued, Start, Stop, Submit
from supple.core.feasibility import impossibility
from supple.core.job import CANCELLED, COMPLETED, FAILED, PENDING, RUNNING, TIMEOUT, Array, Job, Run
from supple.core.machine import Layout
from supple.core.request import Request
from supple.core.spec import SINGLETON
from supple.core.state import State


class Lifecycle:
    def __init__(self, state: State) -> None:
        self.state = state
        self._advanced: list[Job] = []  # jobs whose dependents have yet to hear of it

    def submit(self, event: Submit, request: Request, now: float) -> Job:
        state = self.state
        # A cluster with no nodes yet is waiting for some, so it cannot tell what will fit.
        if state.machine.nodes and (reason := impossibility(state.machine, request)):
            raise UsageError(f"this job can never run: {reason}")
        job = Job(state.next_number, request, now, event.user)
        job.held, job.array, job.any_dependency, job.habit = event.held, event.array, event.any_dependency, event.habit
        if event.dependencies:
            job.dependencies = set(event.dependencies)
            for kind, other in event.dependencies:
                if reason := _weigh_dependency(job, kind, other):
                    raise UsageError(f"this job can never run: {reason}")
        self._accept(job, now)
        return job

    def split(self, parent: Job, index: int, now: float) -> Job:
        assert parent.array is not None
        parent.array.take(index)
        task = Job(self.state.next_number, parent.request, parent.submitted, parent.user)
        task.make_task(parent.number, index)
        task.parent, task.held, task.any_dependency = parent, parent.held, parent.any_dependency
        task.habit, task.ready = parent.habit, parent.ready
        task.dependencies = set(parent.dependencies) if parent.dependencies else None
        self.state.queue.update(parent)
        self.state.effects.append(Changed(parent))
        self._accept(task, now)
        return task

    def hold(self, job: Job, held: bool, now: float, reason: str = "") -> None:
        waiting = [each for each in _with_tasks(job) if each.waiting]
        if not waiting:
            raise UsageError(f"job {job.id} is {job.state}; only a pending job can be held or released")
        for each in waiting:
            if each.held:
                each.ready = now
            each.held, each.reason = held, reason
            self.state.queue.update(each)
            self.state.effects.append(Changed(each))

    def start(self, job: Job, layout: Layout, now: float) -> None:
        if job.array:
            job = self.split(job, job.array.unsplit[0][0], now)
        run = job.run = Run(Allocation(job.request))
        run.allocation.grow(self.state.machine, layout)
        run.pace = job.request.pace(run.allocation.size)
        job.state, job.started, job.reason = RUNNING, now, ""
        record_size(job, run, now, "start")
        self.state.queue.update(job)
        self.state.add_run(job, run, now)
        self.state.effects.append(Start(job))
        self._advanced.append(job)
        if job.parent:
            if job.parent.started is None:
                job.parent.state, job.parent.started = RUNNING, now
                self.state.effects.append(Changed(job.parent))
            self._advanced.append(job.parent)

    def cancel(self, job: Job, now: float, reason: str) -> None:
        for each in _with_tasks(job):
            if each.run:
                self.stop(each, each.run, CANCELLED, reason, now)
            elif each.array and each.array.waiting:
                each.array.count(CANCELLED, each.array.waiting)
                each.array.waiting, each.reason = 0, reason
                self.state.queue.update(each)
                self._after_task(each, each.array, now)
            elif each.state == PENDING and not each.array:
                each.reason = reason
                self._finish(each, CANCELLED, now)

    def stop(self, job: Job, run: Run, ending: str, reason: str, now: float) -> None:
        if not run.ending:
            run.ending, job.reason = ending, reason
            self.state.retime(job, run, now)
            self.state.effects.append(Stop(job))
        elif run.ending == PENDING:  # it is already being stopped, and now is not to run again
            run.ending, job.reason = ending, reason
            self.state.effects.append(Changed(job))

    def exit(self, event: Exited, run: Run, now: float) -> None:
        job = event.job
        if run.ending == PENDING and event.stopped:
            return
        job.exit_code = event.exit_code
        if run.ending == TIMEOUT and not event.stopped:
            run.ending = ""  # it had finished by itself, and the news was slow
        if event.exit_code == 0:
            self.stop(job, run, COMPLETED, "", now)
        else:
            self.stop(job, run, FAILED, event.error or f"exit status {event.exit_code}", now)

    def end(self, job: Job, run: Run, time: float) -> None:
        run.allocation.shrink(self.state.machine, 0)
        self.state.remove_run(job)
        job.run = None
        time = max(time, job.sizes[-1][0])
        if run.ending == PENDING:
            self._requeue(job, time)
        else:
            self._finish(job, run.ending or COMPLETED, time)

    def inform_dependents(self, now: float) -> None:
        """A loop, not recursion: one failure may cancel a chain of any length."""
        if not self.state.dependents:
            self._advanced.clear()
        while self._advanced:
            other = self._advanced.pop()
            for kind, job in self.state.dependents.pop(other, ()):
                if other.meets(kind) is None:
                    self.state.dependents.setdefault(other, []).append((kind, job))
                elif job.ended is None and job.dependencies:
                    if reason := _weigh_dependency(job, kind, other):
                        self.cancel(job, now, reason)
                    else:
                        job.ready = now
                        self.state.queue.update(job)
                        self.state.effects.append(Changed(job))

    def _accept(self, job: Job, now: float) -> None:
        self.state.next_number += 1
        self.state.add(job, now)
        self.state.effects.append(Accepted(job))

    def _requeue(self, job: Job, time: float) -> None:
        """It keeps its age, and so its place."""
        job.sizes.append((time, 0, job.reason))
        job.state, job.started, job.hosts, job.measures = PENDING, None, (), None
        self.state.queue.update(job)
        self.state.effects.append(Requeued(job))

    def _finish(self, job: Job, state: str, time: float) -> None:
        if job.dependencies:
            self._hand_on_singletons(job, [pair for pair in job.dependencies if pair[0] == SINGLETON])
        job.state, job.ended, job.held, job.dependencies = state, time, False, None
        self.state.queue.update(job)
        self.state.arrays.discard(job)
        del self.state.jobs[job.number]
        self.state.effects.append(Finished(job))
        self._advanced.append(job)
        if job.parent and job.parent.array and job.index is not None:
            array = job.parent.array
            del array.active[job.index]
            array.count(state, 1)
            if job.exit_code is not None:
                job.parent.exit_code = max(job.parent.exit_code or 0, job.exit_code)
            self._after_task(job.parent, array, time)

    def _hand_on_singletons(self, job: Job, earlier: list[tuple[str, Job]]) -> None:
        """It leaves the middle of a chain, which must stay whole."""
        for kind, later in self.state.dependents.get(job, ()):
            if kind == SINGLETON and later.dependencies:
                later.dependencies.update(earlier)
                for _, other in earlier:
                    self.state.dependents.setdefault(other, []).append((SINGLETON, later))

    def _after_task(self, job: Job, array: Array, time: float) -> None:
        if array.waiting or array.active:
            self.state.effects.append(Changed(job))
            self._advanced.append(job)
            return
        state = next(state for state in (FAILED, TIMEOUT, CANCELLED, COMPLETED) if state in array.outcomes)
        if state != COMPLETED and (job.started is not None or not job.reason):
            job.reason = "tasks: " + ", ".join(f"{count} {name}" for name, count in array.outcomes.items())
        self._finish(job, state, time)


def record_size(job: Job, run: Run, now: float, cause: str) -> None:
    job.sizes.append((now, run.allocation.size, cause))
    job.hosts = tuple([node.name for node in run.allocation.held])


def _with_tasks(job: Job) -> list[Job]:
    return [job, *job.array.active.values()] if job.array else [job]


def _weigh_dependency(job: Job, kind: str, other: Job) -> str:
    """Strike the dependency off if it is decided. Return the reason if the job can now never run."""
    met = other.meets(kind)
    if met is None or not job.dependencies or (kind, other) not in job.dependencies:
        return ""
    job.dependencies.remove((kind, other))
    if met and job.any_dependency:
        job.dependencies.clear()
    if met or (job.any_dependency and job.dependencies):
        return ""
    return f"it depends on {kind}:{other.id}, but job {other.id} ended as {other.state}"
