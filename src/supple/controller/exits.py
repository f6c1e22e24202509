"""What the end of one launch, or the loss of a node, means for its job."""

import logging

from supple.controller.ledger import Ledger
from supple.controller.records import ALL_WAVES, Entry, Process
from supple.core import events
from supple.core.job import PENDING, Run
from supple.core.spec import RESTART, WORKERS
from supple.formats.text import printable
from supple.protocol.orders import Report

log = logging.getLogger(__name__)

MAX_WORKER_FAILURES = 4
MAX_LOSSES = 3  # the job may be what brings its nodes down


class Exits:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def take(self, entry: Entry, run: Run, process: Process, report: Report, now: float) -> None:
        work, mode = entry.work, entry.job.request.mode
        if report.lost:
            self.lose(entry, run, process.node, report.error, now)
        fatal = report.fatal and not report.lost
        # Tasks that work together may fail as soon as the first has had its signal.
        told = report.stopped or report.lost or bool(work.program.each and process.signal and not run.ending)
        prompted = told and not fatal
        if process.command:
            work.exits[process.rank] = 1 if report.exit_code is None else report.exit_code
        elif run.ending == PENDING and (prompted or mode == WORKERS):
            return  # it runs again
        elif mode == RESTART and prompted and not run.ending:
            work.restarts += not work.processes
        elif work.program.each and not (fatal or run.ending) and (prompted or report.exit_code == 0):
            if not work.processes and work.wave == ALL_WAVES:
                self._ledger.apply(events.Exited(entry.job, 0), now)
        elif work.program.each and run.ending and report.exit_code == 0 and work.processes:
            return  # one task's success is not the job's
        elif mode != WORKERS or (prompted and run.ending) or fatal:
            self._conclude(entry, process, report, report.error, now)
        elif not prompted:
            self._worker_exited(entry, run, process, report, now)

    def lose(self, entry: Entry, run: Run, node: str, reason: str, now: float) -> None:
        """It carries on with the units before that node, or else runs again, or else fails."""
        job, work, kept = entry.job, entry.work, 0
        if run.ending or not any(each.name == node for each in run.allocation.layout(run.target)):
            return
        log.warning("job %s has lost %s: %s", job.id, node, printable(reason))
        for block in run.allocation.blocks:
            if block.node.name == node:
                break
            kept += block.units
        if job.request.mode and (size := job.request.at_most(kept)):
            self._ledger.apply(events.Shrink(job, size, f"lost node {node}"), now)
        elif (job.request.spec.restartable or work.launches == work.earlier_launches) and work.losses < MAX_LOSSES:
            work.losses += 1
            self._ledger.apply(events.Requeue(job, f"{reason} (on {node})"), now)
        else:
            self._ledger.apply(events.Exited(job, None, f"{reason} (on {node})"), now)

    def _worker_exited(self, entry: Entry, run: Run, process: Process, report: Report, now: float) -> None:
        work = entry.work
        staying = process.rank in run.allocation.ranks(run.target)
        if report.exit_code != 0:
            work.failures += staying
            if work.failures >= MAX_WORKER_FAILURES:
                error = f"its workers failed {work.failures} times, the last with exit status {report.exit_code}"
                self._conclude(entry, process, report, error, now)
            else:
                work.restarts += staying
        elif run.target > 1 or not staying or work.processes:
            # The last unit stays: a departing copy may yet hand work back, so it runs again when they have gone.
            self._ledger.apply(events.UnitDone(entry.job, process.rank), now)
        else:
            self._conclude(entry, process, report, "", now)

    def _conclude(self, entry: Entry, process: Process, report: Report, error: str, now: float) -> None:
        job, program = entry.job, entry.work.program
        if job.exit_code is None:
            if program.each and report.exit_code and not error:
                error = (
                    f"task {process.rank * (program.tasks or 1) + process.part} exited with status {report.exit_code}"
                )
            stopped = report.stopped or (report.lost and bool(job.run and job.run.ending))
            self._ledger.apply(
                events.Exited(job, report.exit_code, error and f"{error} (on {process.node})", stopped), now
            )
