"""Makes each running job's processes match the core's decisions, by the rules of the job's mode."""

import logging
import signal
import sqlite3
from collections.abc import Collection
from math import inf

from supple.controller import outputs
from supple.controller.exits import Exits
from supple.controller.launch import Launches, shares
from supple.controller.ledger import Ledger
from supple.controller.outbox import Outbox
from supple.controller.records import ALL_WAVES, Entry, Process
from supple.controller.stays import Stays
from supple.core import events
from supple.core.errors import SuppleError
from supple.core.job import PENDING, TIMEOUT, Run
from supple.core.spec import MANAGED, RESTART, WORKERS
from supple.protocol.orders import PROLOG, Key, Report, Stop
from supple.protocol.settings import Hooks

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, ledger: Ledger, launches: Launches, hooks: Hooks) -> None:
        self.outbox = Outbox()
        self.stays = Stays(ledger, self.outbox, hooks)
        self._ledger = ledger
        self._launches = launches
        self._exits = Exits(ledger)

    def supervise(self, now: float) -> None:
        waiting = self._ledger.to_supervise
        while waiting:
            batch = list(waiting.values())
            waiting.clear()
            for entry in batch:
                if run := entry.job.run:
                    self._supervise(entry, run, now)

    def observe(self, report: Report, now: float, node: str | None = None) -> bool:
        """Take in what an agent has seen. False means that no job is known to have this launch on that node."""
        entry = self._ledger.entries.get(report.key[0])
        if report.key[1] < 0:
            return bool(entry and entry.job.run and self._observe_hook(entry, entry.job.run, report, node, now))
        process = entry.work.processes.get(report.key[1]) if entry else None
        if entry is None or process is None or node not in (None, process.node) or (run := entry.job.run) is None:
            return False
        work = entry.work
        self._ledger.touch(entry)
        work.opened |= report.started > 0
        if report.ended:
            del work.processes[report.key[1]]
            work.last_exit = max(work.last_exit, min(report.ended, now))
            if report.untaken:
                reader = self._ledger.entries[entry.job.array_number or entry.job.number]
                reader.work.untaken += ((report.key, report.untaken),)
                self._ledger.changed[reader.job.number] = reader
            self._exits.take(entry, run, process, report, now)
        elif report.started and work.program.each:
            process.started = True
        elif report.started and not process.command:
            self._ledger.apply(events.Began(entry.job, min(max(report.started, entry.job.started or 0), now)), now)
        return True

    def give_up(self, nodes: set[str], reason: str, now: float) -> None:
        """Their leases have run out, so whatever may be run again has been killed there."""
        for entry, run in self._ledger.running():
            if lost := next((node for node in run.allocation.held if node.name in nodes), None):
                self._exits.lose(entry, run, lost.name, reason, now)
        for entry, serial, _ in self.launches_on(nodes):
            self.observe(Report((entry.job.number, serial), ended=now, error=reason, fatal=True, lost=True), now)

    def launches_on(self, nodes: Collection[str]) -> list[tuple[Entry, int, Process]]:
        return [
            (entry, serial, process)
            for entry, _ in self._ledger.running()
            for serial, process in entry.work.processes.items()
            if process.node in nodes
        ]

    def departs(self, key: Key) -> bool:
        """Whether the launch is on a unit that its job is giving up."""
        entry = self._ledger.entries[key[0]]
        run = entry.job.run
        return bool(run and run.notice and entry.work.processes[key[1]].rank not in run.allocation.ranks(run.target))

    def order_launch(self, entry: Entry, serials: list[int], now: float) -> None:
        run, processes = entry.job.run, entry.work.processes
        assert run is not None
        common = [serial for serial in serials if not processes[serial].command]
        for group in [common] * bool(common) + [[serial] for serial in serials if processes[serial].command]:
            try:
                self.outbox.posts.append(self._launches.build(self._ledger, entry, run, group))
            except Exception as error:  # it would fail again in every turn, and hold up all other jobs
                if not isinstance(error, SuppleError | sqlite3.DatabaseError):
                    log.exception("could not build a launch of job %s", entry.job.id)
                for serial in group:
                    self.observe(Report((entry.job.number, serial), ended=now, error=str(error), fatal=True), now)

    def order_stop(self, key: Key, process: Process, now: float) -> None:
        self.outbox.add(process.node, Stop(key, process.signal, max(process.deadline - now, 0.0), process.alone))

    def start(self, entry: Entry, processes: list[Process], now: float) -> None:
        work = entry.work
        serials = list(range(work.launches + 1, work.launches + 1 + len(processes)))
        work.processes.update(zip(serials, processes, strict=True))
        work.launches += len(processes)
        self._ledger.changed[entry.job.number] = entry
        self.order_launch(entry, serials, now)

    def _observe_hook(self, entry: Entry, run: Run, report: Report, node: str | None, now: float) -> bool:
        work = entry.work
        hooks = work.stay.hooks if work.stay else {}
        where, name = hooks.get(report.key[1], ("", ""))
        if not where or node not in (None, where):
            return False
        if report.ended:
            del hooks[report.key[1]]
            work.last_exit = max(work.last_exit, min(report.ended, now))
            self._ledger.touch(entry)
            if report.error and name == PROLOG:
                self._exits.lose(entry, run, where, report.error, now)
        return True

    def _supervise(self, entry: Entry, run: Run, now: float) -> None:
        job, work = entry.job, entry.work
        if run.ending:
            self._stop(entry, list(work.processes), run.ending in (TIMEOUT, PENDING), now + job.request.grace, now)
            if not work.processes and self.stays.leave(entry, run, 0):
                self._ledger.apply(events.Ended(job, work.last_exit or now), now)
            return
        unready = self.stays.prepare(entry, run)
        if job.request.mode == WORKERS:
            self._supervise_workers(entry, run, unready, now)
        elif job.request.mode == RESTART:
            work.wave = 0 if run.notice else work.wave
            if (
                self._vacate(entry, run, list(work.processes), now)
                and not unready
                and (work.program.each or not work.processes)
            ):
                self._run_command(entry, run, now)
        else:
            self._supervise_single(entry, run, unready, now)
        if len(job.sizes) > 1:
            self._reshare(entry, run)

    def _supervise_workers(self, entry: Entry, run: Run, unready: Collection[str], now: float) -> None:
        work, staying = entry.work, run.allocation.ranks(run.target)
        departing = [serial for serial, process in work.processes.items() if process.rank not in staying]
        if not self._vacate(entry, run, departing, now):
            return
        running = {process.rank for process in work.processes.values()}
        new = [Process(node.name, rank, fresh=not work.opened) for rank, node in staying.items() if rank not in running]
        if not work.opened:  # the first copy empties the output file, so the others wait until it has
            new = [] if work.processes or unready else new[:1]
        if new := [process for process in new if process.node not in unready]:
            self.start(entry, new, now)

    def _supervise_single(self, entry: Entry, run: Run, unready: Collection[str], now: float) -> None:
        """The command runs once. Its departing workers are stopped when it has agreed, or failed to."""
        job, work = entry.job, entry.work
        if (work.launches == work.earlier_launches or work.program.each) and not unready:
            self._run_command(entry, run, now)
        if run.notice is None:
            return
        shrinking = run.notice.size < run.allocation.size
        if not (shrinking and job.request.mode == MANAGED and work.acknowledged < run.notices):
            departing = [serial for serial, process in work.processes.items() if process.rank >= run.target]
            self._vacate(entry, run, departing, now)

    def _run_command(self, entry: Entry, run: Run, now: float) -> None:
        job, work = entry.job, entry.work
        if not work.program.each:
            self.start(entry, [Process(job.hosts[0], fresh=not work.opened)], now)
        elif run.clock_since == inf and all(each.started or each.command for each in work.processes.values()):
            if wave := _next_wave(entry, run):
                self.start(entry, wave, now)
            elif work.processes:
                self._ledger.apply(events.Began(job, now), now)
            else:
                self._ledger.apply(events.Exited(job, 0), now)

    def _reshare(self, entry: Entry, run: Run) -> None:
        """Tell the nodes on which it runs, and now holds more or less."""
        before, held = entry.shared, run.allocation.held
        if before != held:
            entry.shared = dict(held)
            changed = {node.name for node, units in held.items() if before is None or before.get(node) != units}
            if nodes := changed.intersection([process.node for process in entry.work.processes.values()]):
                for name, share in shares(entry.job, run).items():
                    if name in nodes:
                        self.outbox.add(name, share)

    def _vacate(self, entry: Entry, run: Run, departing: list[int], now: float) -> bool:
        """Stop these launches if a notice calls for it. True once no notice is left."""
        if run.notice and departing:
            deadline = now if run.notice.deadline == inf else run.notice.deadline
            self._stop(entry, departing, True, deadline, now)
        elif self.stays.leave(entry, run, run.target) and run.notice:
            self._ledger.apply(events.Settled(entry.job), now)
        return run.notice is None

    def _stop(self, entry: Entry, serials: list[int], own_signal: bool, deadline: float, now: float) -> None:
        program = entry.work.program
        for serial in serials:
            process = entry.work.processes[serial]
            if deadline < process.deadline:
                if not process.signal:
                    process.signal = program.signal if own_signal else int(signal.SIGTERM)
                    process.alone = own_signal and program.signal_alone
                process.deadline = deadline
                self._ledger.changed[entry.job.number] = entry
                self.order_stop((entry.job.number, serial), process, now)


def _next_wave(entry: Entry, run: Run) -> list[Process]:
    """The task that empties the job's file starts first, then those that empty each node's, then all others."""
    work = entry.work
    if work.wave == ALL_WAVES:
        return []
    fresh, parts = bool(work.wave or not work.opened), range(work.program.tasks or 1)
    ranks = run.allocation.ranks(run.target)
    tasks = [Process(node.name, rank, part=part, fresh=fresh) for rank, node in ranks.items() for part in parts]
    scopes = outputs.shared_scopes(entry) if fresh else set()
    first = tasks[:1] if outputs.JOB in scopes else []
    leaders = list({task.node: task for task in reversed(tasks)}.values())[::-1] if outputs.NODE in scopes else first
    early = {id(task) for task in leaders}
    waves = [
        first,
        [task for task in leaders if task not in first],
        [task for task in tasks if id(task) not in early] if early else tasks,
    ]
    while work.wave < ALL_WAVES:
        work.wave += 1
        if waves[work.wave - 1]:
            return waves[work.wave - 1]
    return []
