"""The core's state joined to the store: it loads the one from the other, and writes back what has changed."""

import os
import re
import sqlite3
from collections import deque
from contextlib import suppress
from functools import lru_cache
from math import inf

from supple.controller.records import (
    Entry,
    FaultRecord,
    JobRecord,
    NodeRecord,
    Work,
    to_entry,
    to_record,
    to_run,
    to_totals,
    to_usage_record,
)
from supple.controller.store import Changes, Damaged, Store, digest
from supple.core import events
from supple.core.core import Core
from supple.core.errors import UsageError
from supple.core.job import CANCELLED, PENDING, RUNNING, Job, Run
from supple.core.machine import Node
from supple.core.terms import Terms
from supple.core.usage import Usage
from supple.policy.presets import build

_ID = re.compile(r"([0-9]{1,18})(?:_([0-9]{1,18}))?")
MIN_BLOBS_BETWEEN_SWEEPS = 64
SWEEP_SECONDS = 60.0
JOBS_RELEARNED = 5000
MAILED = {events.Start: RUNNING, events.Requeued: PENDING, events.Finished: ""}


class Ledger:
    def __init__(self, store: Store, terms: Terms, owner: str, now: float) -> None:
        self.store = store
        self.owner = owner
        self.policy = build(terms)
        if self.policy.experience not in self.policy.listeners:  # `why` estimates by it under any policy
            self.policy.listeners.append(self.policy.experience)
        self.state = self.policy.new_state()
        self.usage = self.state.usage = Usage(terms)
        self.core = Core(self.state, self.policy)
        self.entries: dict[int, Entry] = {}  # the core's jobs, and those that have ended since the last commit
        self.nodes: dict[str, NodeRecord] = {}
        self.faults = {(fault.entity, fault.checked): fault.reason for fault in store.faults()}
        self.has_joined = False  # some node is another machine
        self.changed: dict[int, Entry] = {}
        self.nodes_changed = False  # or the faults
        self.to_mail: deque[tuple[Entry, str]] = deque()  # with the state that it has entered
        self.to_supervise: dict[int, Entry] = {}  # running jobs whose processes may have to change
        self._stored_blob = lru_cache(maxsize=16)(store.blob)
        self._new_blobs: dict[bytes, bytes] = {}
        self._last_digests: dict[bytes, bytes] = {}  # of blobs known to be stored, by content
        self._blobs_since_sweep = 0
        self._sweep_at = now + SWEEP_SECONDS
        self._load(now)

    def apply(self, event: events.Event, now: float, work: Work | None = None) -> list[events.Effect]:
        effects = self.core.handle(event, now)
        for effect in effects:
            job, kind = effect.job, type(effect)
            if kind is events.Accepted:
                self.entries[job.number] = Entry(job, work or self._task_work(job))
            entry = self.changed[job.number] = self.entries[job.number]
            if kind is events.Requeued:
                entry.work, entry.shared = _afresh(entry.work), None
            elif kind is events.Start:
                entry.work.secret = os.urandom(12).hex()
            if entry.work.program.mail_types and kind in MAILED:
                self._note_mail(entry, MAILED[kind] or job.state)
            if job.run and kind is not events.Changed:
                self.to_supervise[job.number] = entry
                if kind is events.Overdue:
                    entry.work.acknowledged = job.run.notices
        return effects

    def entry(self, record: JobRecord) -> Entry:
        return to_entry(record, self.owner)

    def running(self) -> list[tuple[Entry, Run]]:
        return [(self.entries[job.number], job.run) for job in self.state.timeline.times if job.run]

    def touch(self, entry: Entry) -> None:
        """Call after changing a running job's work."""
        self.changed[entry.job.number] = self.to_supervise[entry.job.number] = entry

    def find(self, id: str) -> Entry:
        """Any job that ever was. For a task that has no record yet, a stand-in under its array's number."""
        match = _ID.fullmatch(id.strip())
        if not match:
            raise UsageError(f"{id[:80]!r} is not a job id; ids look like 12, or 12_3 for a task of an array")
        entry = self._by_number(int(match[1]))
        if entry and match[2]:
            entry = self._task(entry, int(match[2]))
        if entry is None:
            raise UsageError(f"there is no job {id}; `supple queue --all` lists them")
        return entry

    def find_own(self, id: str, now: float) -> Entry:
        """Like `find`, but a waiting task gets a record of its own, so that it can be changed."""
        entry = self.find(id)
        job = entry.job
        if job.parent and job.index is not None and job.number == job.parent.number and job.ended is None:
            self.apply(events.Split(job.parent, job.index), now)
            return self.find(id)
        return entry

    def find_token(self, token: bytes, user: str) -> Job | None:
        for entry in reversed(self.entries.values()):
            if entry.work.token == token and entry.job.user == user:
                return entry.job
        record = self.store.ended_with_token(token)
        return self.entry(record).job if record and record.user in (user, "") else None

    def add_blob(self, data: bytes) -> bytes:
        key = self._last_digests.get(data)
        if key is None:
            if len(self._last_digests) >= 16:
                self._last_digests.clear()
            key = self._last_digests[data] = digest(data)
            self._new_blobs[key] = data
        return key

    def blob(self, key: bytes) -> bytes:
        return self._new_blobs[key] if key in self._new_blobs else self._stored_blob(key)

    def commit(self) -> dict[int, Entry]:
        """Write what has changed, and return those jobs."""
        changed, state = self.changed, self.state
        state.machine.refresh()
        if changed or self.nodes_changed or self._new_blobs:
            nodes = list(self.nodes.values()) if self.nodes_changed else None
            faults = [FaultRecord(*key, reason) for key, reason in self.faults.items()] if self.nodes_changed else []
            jobs = [to_record(entry) for entry in changed.values()]
            usage = [to_usage_record(holder) for holder in self.usage.changed]
            self.store.commit(Changes(state.next_number, len(state.jobs), jobs, self._new_blobs, nodes, usage, faults))
            self.usage.changed.clear()
            self._blobs_since_sweep += len(self._new_blobs)
            self.changed, self._new_blobs, self.nodes_changed = {}, {}, False
            for number, entry in changed.items():
                if entry.job.ended is not None:
                    del self.entries[number]
                    self._sweep_at = min(self._sweep_at, entry.job.ended + SWEEP_SECONDS)
        return changed

    def sweep_due(self, now: float) -> bool:
        return now >= self._sweep_at or self._blobs_since_sweep > max(MIN_BLOBS_BETWEEN_SWEEPS, len(self.entries) // 4)

    def sweep_blobs(self) -> None:
        self._blobs_since_sweep, self._sweep_at = 0, inf
        self._last_digests.clear()
        works = [entry.work for entry in self.entries.values()]
        self.store.keep_only_blobs({work.environment for work in works} | {work.script for work in works})

    def _load(self, now: float) -> None:
        state = self.state
        state.next_number = self.store.next_number()
        for stored in self.store.nodes():
            state.machine.put(node := Node(stored.name, stored.cpus, stored.memory, stored.gpus))
            node.drained, self.nodes[stored.name] = stored.drained, stored
            self.has_joined |= stored.joined
        dependent = []
        for record in self.store.active():
            entry = self.entries[record.number] = self.entry(record)
            entry.job.request = self.policy.foresee(entry.job.request, entry.job.user, entry.job.habit)
            if record.run:
                entry.job.run = to_run(record.run, entry.job.request, state.machine)
            if record.task and record.task[0] in self.entries:
                entry.job.parent = self.entries[record.task[0]].job
            if record.dependencies:
                dependent.append((entry.job, record.dependencies))
        for job, dependencies in dependent:
            job.dependencies = {(kind, self.entries[number].job) for kind, number in dependencies}
        for entry in self.entries.values():
            state.add(entry.job, now)
            if entry.job.bill or entry.job.run:
                self.usage.resume(entry.job, now)
        for totals in self.store.usage():
            self.usage.add(self.usage.holder(totals.account, totals.user), to_totals(totals))
        self._relearn()
        self.policy.resume(state, now)

    def _relearn(self) -> None:
        with suppress(Damaged, sqlite3.DatabaseError):  # damaged history must not keep the cluster down
            for record in sorted(self.store.ended_last(JOBS_RELEARNED), key=lambda record: record.ended or 0.0):
                self.policy.experience.add(self.entry(record).job)

    def _task_work(self, task: Job) -> Work:
        work = self.entries[task.array_number].work
        inherited = Work(work.program, work.environment, work.script, locked=work.locked)
        inherited.run_as, inherited.checkpoints = work.run_as, work.checkpoints
        return inherited

    def _note_mail(self, entry: Entry, state: str) -> None:
        """Unless its user asks for more, an array is one job."""
        job = entry.job
        if "ARRAY_TASKS" in entry.work.program.mail_types or job.index is None:
            self.to_mail.append((entry, state))
        elif state == RUNNING and not (array := self.entries[job.array_number]).work.mailed:
            array.work.mailed = True
            self.to_mail.append((array, state))

    def _by_number(self, number: int) -> Entry | None:
        if entry := self.entries.get(number):
            return entry
        record = self.store.ended_job(number)
        return self.entry(record) if record else None

    def _task(self, entry: Entry, index: int) -> Entry | None:
        parent, array = entry.job, entry.job.array
        if array is None:
            return None
        if index in array.active:
            return self.entries[array.active[index].number]
        if array.waits(index):
            return Entry(_stand_in(parent, index), entry.work)
        for other in self.changed.values():
            if other.job.parent is parent and other.job.index == index:
                return other
        record = self.store.ended_task(parent.number, index)
        return self.entry(record) if record else None


def _afresh(work: Work) -> Work:
    """For a job that is to run again. Its output is appended to, and its launches keep their numbering."""
    return Work(
        work.program,
        work.environment,
        work.script,
        work.token,
        launches=work.launches,
        earlier_launches=work.launches,
        opened=work.opened,
        restarts=work.restarts + 1,
        run_as=work.run_as,
        checkpoints=work.checkpoints,
        losses=work.losses,
        stay=work.stay,
        untaken=work.untaken,
    )


def _stand_in(parent: Job, index: int) -> Job:
    task = Job(parent.number, parent.request, parent.submitted, parent.user)
    task.habit, task.ready = parent.habit, parent.ready
    task.make_task(parent.number, index)
    task.parent, task.held, task.dependencies, task.reason = (
        parent,
        parent.held,
        parent.dependencies,
        parent.reason,
    )
    if not parent.waiting:
        task.state, task.ended = CANCELLED, parent.ended or parent.submitted
    return task
