"""The calls that change jobs and nodes."""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from supple.controller.access import Caller, is_administrator
from supple.controller.inventory import Inventory
from supple.controller.ledger import Ledger
from supple.controller.mail import recipients
from supple.controller.records import Entry, Mark, Process, Work, habit_of
from supple.controller.supervisor import Supervisor
from supple.core import events
from supple.core.errors import StoreError, SuppleError, UsageError
from supple.core.job import Array, Job, Run
from supple.core.request import request_for
from supple.core.spec import DEPENDENCY_KINDS, MAX_TASK_RANGES, MAX_TASKS, RESTART, SINGLETON, WORKERS
from supple.formats.text import moment
from supple.protocol import calls
from supple.protocol.bounds import MAX_COMMAND_BYTES, check_submission
from supple.protocol.settings import Settings

MEASURE_SECONDS = 0.2
LEAST_PROGRESS = 1e-12
MAX_REASON = 1000
OWN_CHECKPOINTS = "~/.local/state/supple-checkpoints"


class Commands:
    def __init__(self, ledger: Ledger, supervisor: Supervisor, inventory: Inventory, settings: Settings) -> None:
        self._ledger = ledger
        self._inventory = inventory
        self._settings = settings
        self._supervisor = supervisor
        self._applied = lru_cache(maxsize=256)(ledger.policy.terms.applied)

    def perform(self, call: calls.Command, caller: Caller | None, now: float) -> object:
        """Returns the value for the reply."""
        ledger = self._ledger
        user = (caller.user if caller else "") or ledger.owner
        match call:
            case calls.Submit():
                return self._submit(call, user, now).id
            case calls.Cancel():
                job = ledger.find_own(call.id, now).job
                if job.ended is not None:
                    return False
                by = "on request" if user == job.user else f"by {user}"
                ledger.apply(events.Cancel(job, f"cancelled {by}"), now)
            case calls.Hold():
                self._hold(call, user, bool(caller and is_administrator(caller, self._settings)), now)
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
                self._inventory.drain(call.nodes, call.reason and call.reason[:MAX_REASON], now)
            case calls.Remove():
                self._inventory.forget(call.nodes, now)
        return True

    def _hold(self, call: calls.Hold, user: str, administrator: bool, now: float) -> None:
        ledger = self._ledger
        entry = ledger.find_own(call.id, now)
        tasks = entry.job.array.active.values() if entry.job.array else ()
        entries = [entry, *(ledger.entries[task.number] for task in tasks)]
        if not administrator and any(each.work.locked for each in entries):
            raise SuppleError(f"an administrator has held job {entry.job.id}, and only one can release it")
        for effect in ledger.apply(events.Hold(entry.job, call.held), now):
            ledger.entries[effect.job.number].work.locked = call.held and user != entry.job.user

    def _submit(self, call: calls.Submit, user: str, now: float) -> Job:
        ledger, settings = self._ledger, self._settings
        if call.retry and (job := ledger.find_token(call.token, user)):
            return job
        check_submission(call)
        if call.program.mail_types and settings.hooks.mail:
            recipients(call.program, user)
        request = request_for(self._applied(call.request, user))
        if request.reservation and (end := ledger.policy.terms.reservations[request.reservation].end) <= now:
            raise UsageError(f"reservation {request.reservation} ended at {moment(end)}")
        array = _array(call) if call.indices else None
        dependencies = [pair for kind, id in call.dependencies for pair in self._depend(call, user, kind, id, now)]
        script = ledger.add_blob(call.script) if call.script else b""
        work = Work(call.program, ledger.add_blob(call.environment), script, call.token)
        work.run_as, habit = user if settings.multi_user else "", habit_of(call.program)
        if base := settings.checkpoints or (OWN_CHECKPOINTS if settings.multi_user else ""):
            # A name that nobody can guess, so that nobody can lay a trap there, nor another cluster use it.
            work.checkpoints = os.fsencode(f"{base.replace('%u', user)}/{os.urandom(6).hex()}-")
        event = events.Submit(request, user, call.held, array, dependencies, call.any_dependency, habit)
        return ledger.apply(event, now, work)[0].job

    def _take_progress(self, call: calls.Progress, now: float) -> None:
        """Speed is measured between reports that have no resize between them."""
        if not 0 <= call.progress <= 1:
            raise UsageError(f"progress lies between 0 and 1, not at {call.progress}")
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

    def _depend(self, call: calls.Submit, user: str, kind: str, id: str, now: float) -> list[tuple[str, Job]]:
        if kind == SINGLETON:
            return [(SINGLETON, job) for job in self._namesakes(call.program.name, user)]
        if kind not in DEPENDENCY_KINDS:
            raise UsageError(f"there is no dependency of the kind {kind!r}")
        if (other := self._ledger.find(id).job).user != user and other.index is not None and other.waiting:
            raise UsageError(f"task {id} is another user's and has not started; depend on its whole array")
        return [(kind, self._ledger.find_own(id, now).job)]

    def _namesakes(self, name: bytes, user: str) -> Iterator[Job]:
        """Back to one that itself waits for the rest. Naming them all would make a long chain cost its square."""
        for entry in reversed(self._ledger.entries.values()):
            job = entry.job
            if (entry.work.program.name, job.user) == (name, user) and job.parent is None and job.ended is None:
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
        if not call.command or len(b"\0".join(call.command)) > MAX_COMMAND_BYTES:
            raise UsageError(f"a worker needs a command, of at most {MAX_COMMAND_BYTES} bytes")
        if entry.work.worker_tokens.get(call.rank) == call.token:
            return True
        node = run.allocation.ranks(run.target).get(call.rank)
        if node is None or run.ending:
            return False
        if node.name in self._supervisor.stays.prepare(entry, run):
            raise StoreError(f"the prolog has yet to end on {node.name}")
        entry.work.worker_tokens[call.rank] = call.token
        if not any(process.command and process.rank == call.rank for process in entry.work.processes.values()):
            entry.work.exits.pop(call.rank, None)
            self._supervisor.start(entry, [Process(node.name, call.rank, call.command)], now)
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
