"""The calls that change jobs and nodes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from supple.controller.ledger import Ledger
from supple.controller.records import Entry, Mark, Process, Work, habit_of
from supple.controller.supervisor import Supervisor
from supple.core import events
from supple.core.errors import UsageError
from supple.core.job import Array, Job, Run
from supple.core.request import request_for
from supple.core.spec import DEPENDENCY_KINDS, MAX_TASK_RANGES, MAX_TASKS, RESTART, SINGLETON, WORKERS
from supple.formats.text import moment
from supple.protocol import calls

MEASURE_SECONDS = 0.2
LEAST_PROGRESS = 1e-12


class Commands:
    def __init__(self, ledger: Ledger, supervisor: Supervisor) -> None:
        self._ledger = ledger
        self._supervisor = supervisor
        self._applied = lru_cache(maxsize=256)(ledger.policy.terms.applied)

    def perform(self, call: calls.Command, now: float) -> object:
        """Returns the value for the reply."""
        ledger = self._ledger
        match call:
            case calls.Submit():
                return self._submit(call, now).id
            case calls.Cancel():
                job = ledger.find_own(call.id, now).job
                if job.ended is not None:
                    return False
                ledger.apply(events.Cancel(job), now)
            case calls.Hold():
                ledger.apply(events.Hold(ledger.find_own(call.id, now).job, call.held), now)
            case calls.Resize():
                self._resize(call, now)
            case calls.Acknowledge():
                entry, run = self._running(call.id)
                entry.work.acknowledged = max(entry.work.acknowledged, min(call.serial, run.notices))
            case calls.StartWorker():
                return self._start_worker(call, now)
            case calls.Progress():
                self._take_progress(call, now)
            case calls.Drain():
                self._drain(call, now)
        return True

    def _drain(self, call: calls.Drain, now: float) -> None:
        """All of the nodes or none, so that a typing mistake changes nothing."""
        nodes = self._ledger.state.machine.nodes
        for name in call.nodes:
            if name not in nodes:
                raise UsageError(f"there is no node {name!r}; `supple nodes` lists them")
        for name in call.nodes:
            self._ledger.apply(events.Drain(nodes[name], call.reason), now)
        self._ledger.nodes_changed = True

    def _submit(self, call: calls.Submit, now: float) -> Job:
        ledger = self._ledger
        if call.retry and (job := ledger.find_token(call.token)):
            return job
        if not call.program.command:
            raise UsageError("the job has no command")
        request = request_for(self._applied(call.request, ledger.owner))
        if request.reservation and (end := ledger.policy.terms.reservations[request.reservation].end) <= now:
            raise UsageError(f"reservation {request.reservation} ended at {moment(end)}")
        array = _array(call) if call.indices else None
        dependencies = [pair for kind, id in call.dependencies for pair in self._depend(call, kind, id, now)]
        script = ledger.add_blob(call.script) if call.script else b""
        work = Work(call.program, ledger.add_blob(call.environment), script, call.token)
        user, habit = ledger.owner, habit_of(call.program)
        event = events.Submit(request, user, call.held, array, dependencies, call.any_dependency, habit)
        return ledger.apply(event, now, work)[0].job

    def _take_progress(self, call: calls.Progress, now: float) -> None:
        """Speed is measured between reports that have no resize between them."""
        entry, run = self._running(call.id)
        work, mark = entry.work, entry.work.mark
        work.progress = call.progress
        if run.notice or run.ending:
            work.mark = None
        elif mark is None or mark.notices != run.notices or call.progress < mark.progress:
            work.mark = Mark(now, call.progress, run.notices)
        elif mark.reports and call.progress > mark.progress + LEAST_PROGRESS and now - mark.time >= MEASURE_SECONDS:
            done, work.mark = call.progress - mark.progress, Mark(now, call.progress, run.notices)
            self._ledger.apply(events.Reported(entry.job, run.target, done, now - mark.time, 1 - call.progress), now)
        else:
            mark.reports += 1

    def _depend(self, call: calls.Submit, kind: str, id: str, now: float) -> list[tuple[str, Job]]:
        if kind == SINGLETON:
            return [(SINGLETON, job) for job in self._namesakes(call.program.name)]
        if kind not in DEPENDENCY_KINDS:
            raise UsageError(f"there is no dependency of the kind {kind!r}")
        return [(kind, self._ledger.find_own(id, now).job)]

    def _namesakes(self, name: bytes) -> Iterator[Job]:
        """Back to one that itself waits for the rest. Naming them all would make a long chain cost its square."""
        for entry in reversed(self._ledger.entries.values()):
            job = entry.job
            if entry.work.program.name == name and job.parent is None and job.ended is None:
                yield job
                if any(kind == SINGLETON for kind, _ in job.dependencies or ()):
                    return

    def _resize(self, call: calls.Resize, now: float) -> None:
        entry = self._ledger.find(call.id)
        self._ledger.apply(events.Ask(entry.job, call.size, call.inside), now)
        if call.inside and (run := entry.job.run) and call.size == run.target:
            entry.work.acknowledged = run.notices  # it needs no telling of a size that it has asked for itself
            self._ledger.touch(entry)

    def _start_worker(self, call: calls.StartWorker, now: float) -> bool:
        entry, run = self._running(call.id)
        if entry.job.request.mode in (WORKERS, RESTART):
            raise UsageError(f"Supple starts the processes of a job in {entry.job.request.mode} mode; use managed")
        if not call.command:
            raise UsageError("the worker has no command")
        if entry.work.worker_tokens.get(call.rank) == call.token:
            return True
        node = run.allocation.ranks(run.target).get(call.rank)
        if node is None or run.ending:
            return False
        entry.work.worker_tokens[call.rank] = call.token
        if not any(process.command and process.rank == call.rank for process in entry.work.processes.values()):
            entry.work.exits.pop(call.rank, None)
            self._supervisor.start(entry, Process(node.name, call.rank, call.command), now)
        return True

    def _running(self, id: str) -> tuple[Entry, Run]:
        """The job's work is about to change."""
        entry = self._ledger.find(id)
        if entry.job.run is None:
            raise UsageError(f"job {id} is {entry.job.state}, not running")
        self._ledger.touch(entry)
        return entry, entry.job.run


def _array(call: calls.Submit) -> Array:
    sound = all(0 <= start < stop <= 2**32 and 0 < step <= 2**32 for start, stop, step in call.indices)
    if sound and len(call.indices) <= MAX_TASK_RANGES and call.throttle >= 0:
        array = Array([range(*span) for span in call.indices], call.throttle)
        if array.total <= MAX_TASKS and all(first[-1] < second[0] for first, second in pairwise(array.indices)):
            return array
    raise UsageError(f"an array's indices must ascend, and it may have at most {MAX_TASKS} tasks")
