"""Makes each running job's processes match the core's decisions, by the rules of the job's mode."""

import logging
import signal
import sqlite3
from math import inf

from supple.controller.launch import Launches
from supple.controller.ledger import Ledger
from supple.controller.records import Entry, Process
from supple.controller.store import Damaged
from supple.core import events
from supple.core.job import PENDING, TIMEOUT, Run
from supple.core.spec import MANAGED, RESTART, WORKERS
from supple.protocol.orders import Key, Order, Report, Stop

log = logging.getLogger(__name__)

MAX_WORKER_FAILURES = 4


class Supervisor:
    def __init__(self, ledger: Ledger, launches: Launches) -> None:
        self.orders: list[tuple[str, Order]] = []  # for nodes, once the decisions behind them are stored
        self._ledger = ledger
        self._launches = launches

    def supervise(self, now: float) -> None:
        waiting = self._ledger.to_supervise
        while waiting:
            batch = list(waiting.values())
            waiting.clear()
            for entry in batch:
                if run := entry.job.run:
                    self._supervise(entry, run, now)

    def observe(self, report: Report, now: float) -> bool:
        """Take in what an agent has seen. False means that no job is known to have this launch."""
        entry = self._ledger.entries.get(report.key[0])
        run = entry.job.run if entry else None
        if entry is None or run is None or report.key[1] not in entry.work.processes:
            return False
        self._ledger.touch(entry)
        entry.work.opened |= report.started > 0
        process = entry.work.processes[report.key[1]]
        if report.ended:
            del entry.work.processes[report.key[1]]
            entry.work.last_exit = max(entry.work.last_exit, report.ended)
            self._exited(entry, run, process, report, now)
        elif report.started and not process.command:
            self._ledger.apply(events.Began(entry.job, report.started), now)
        return True

    def launches_on(self, node: str) -> dict[Key, Process]:
        entries = self._ledger.entries
        return {
            (job.number, serial): process
            for job in self._ledger.state.timeline.times
            for serial, process in entries[job.number].work.processes.items()
            if process.node == node
        }

    def departs(self, key: Key) -> bool:
        """Whether the launch is on a unit that its job is giving up."""
        entry = self._ledger.entries[key[0]]
        run = entry.job.run
        return run is not None and entry.work.processes[key[1]].rank not in run.allocation.ranks(run.target)

    def order_launch(self, key: Key, now: float) -> None:
        entry = self._ledger.entries[key[0]]
        assert entry.job.run is not None
        try:
            launch = self._launches.build(self._ledger, entry, entry.job.run, key[1])
        except Exception as error:  # it would fail again in every turn, and hold up all other jobs
            if not isinstance(error, Damaged | sqlite3.DatabaseError):
                log.exception("could not build a launch of job %s", entry.job.id)
            self.observe(Report(key, ended=now, error=str(error), fatal=True), now)
        else:
            self.orders.append((entry.work.processes[key[1]].node, launch))

    def order_stop(self, key: Key, process: Process, now: float) -> None:
        self.orders.append((process.node, Stop(key, process.signal, max(process.deadline - now, 0.0), process.alone)))

    def start(self, entry: Entry, process: Process, now: float) -> None:
        work = entry.work
        work.launches += 1
        work.processes[work.launches] = process
        self._ledger.changed[entry.job.number] = entry
        self.order_launch((entry.job.number, work.launches), now)

    def _supervise(self, entry: Entry, run: Run, now: float) -> None:
        job, work = entry.job, entry.work
        if run.ending:
            self._stop(entry, list(work.processes), run.ending in (TIMEOUT, PENDING), now + job.request.grace, now)
            if not work.processes:
                self._ledger.apply(events.Ended(job, work.last_exit or now), now)
        elif job.request.mode == WORKERS:
            self._supervise_workers(entry, run, now)
        elif job.request.mode == RESTART:
            if self._vacate(entry, run, list(work.processes), now) and not work.processes:
                self.start(entry, Process(job.hosts[0]), now)
        else:
            self._supervise_single(entry, run, now)

    def _supervise_workers(self, entry: Entry, run: Run, now: float) -> None:
        work, staying = entry.work, run.allocation.ranks(run.target)
        departing = [serial for serial, process in work.processes.items() if process.rank not in staying]
        if not self._vacate(entry, run, departing, now):
            return
        running = {process.rank for process in work.processes.values()}
        for rank, node in staying.items():
            # The first copy empties the output file, so the others wait until it has.
            if rank not in running and (work.opened or not work.processes) and not run.ending:
                self.start(entry, Process(node.name, rank), now)

    def _supervise_single(self, entry: Entry, run: Run, now: float) -> None:
        """The command runs once. Its departing workers are stopped when it has agreed, or failed to."""
        job, work = entry.job, entry.work
        if work.launches == work.earlier_launches:
            self.start(entry, Process(job.hosts[0]), now)
        if run.notice is None:
            return
        shrinking = run.notice.size < run.allocation.size
        if not (shrinking and job.request.mode == MANAGED and work.acknowledged < run.notices):
            departing = [serial for serial, process in work.processes.items() if process.rank >= run.target]
            self._vacate(entry, run, departing, now)

    def _vacate(self, entry: Entry, run: Run, departing: list[int], now: float) -> bool:
        """Stop these launches if a notice calls for it. True once no notice is left."""
        if run.notice and departing:
            deadline = now if run.notice.deadline == inf else run.notice.deadline
            self._stop(entry, departing, True, deadline, now)
        elif run.notice:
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

    def _exited(self, entry: Entry, run: Run, process: Process, report: Report, now: float) -> None:
        mode, prompted = entry.job.request.mode, report.stopped and not report.fatal
        if process.command:
            entry.work.exits[process.rank] = 1 if report.exit_code is None else report.exit_code
        elif run.ending == PENDING and (prompted or mode == WORKERS):
            return  # it was preempted, and runs again
        elif mode == RESTART and prompted and not run.ending:
            entry.work.restarts += 1
        elif mode != WORKERS or (prompted and run.ending) or report.fatal:
            self._conclude(entry, process, report, now)
        elif not prompted:
            self._worker_exited(entry, run, process, report, now)

    def _worker_exited(self, entry: Entry, run: Run, process: Process, report: Report, now: float) -> None:
        work = entry.work
        staying = process.rank in run.allocation.ranks(run.target)
        if report.exit_code != 0:
            work.failures += staying
            if work.failures >= MAX_WORKER_FAILURES:
                report.error = f"its workers failed {work.failures} times, the last with exit status {report.exit_code}"
                self._conclude(entry, process, report, now)
            else:
                work.restarts += staying
        elif run.target > 1 or not staying or work.processes:
            # The last unit stays: a departing copy may yet hand work back, so it runs again when they have gone.
            self._ledger.apply(events.UnitDone(entry.job, process.rank), now)
        else:
            self._conclude(entry, process, report, now)

    def _conclude(self, entry: Entry, process: Process, report: Report, now: float) -> None:
        if entry.job.exit_code is None:
            error = f"{report.error} (on {process.node})" if report.error else ""
            self._ledger.apply(events.Exited(entry.job, report.exit_code, error, report.stopped), now)
