"""The processes of one launch, from the first until none is left."""

import os
import signal
import time
from math import inf

from supple.agent import processes
from supple.agent.spawn import Child
from supple.protocol.orders import Report, Stop

FIRST_RETRY_SECONDS = 0.005
SCRIBE_SECONDS = 10.0  # to write the rest, after the others have been killed


class Program:
    def __init__(self, child: Child, report: Report, grace: float) -> None:
        self.kill_at = inf
        self._child, self._report, self._grace = child, report, grace
        self._signalled: set[int] = set()
        self._retry = FIRST_RETRY_SECONDS
        self._spare_scribe_until = inf

    def reap(self) -> bool:
        """Returns whether any process is left."""
        codes, any_left = processes.reap()
        report = self._report
        if report.exit_code is None:
            report.exit_code = codes.get(self._child.pid)
        if self._child.scribe in codes:
            status, self._child.scribe = codes[self._child.scribe], 0
            if status:
                self.fail(f"cannot write its output: {os.strerror(status) if status < 128 else 'that was killed'}")
        return any_left

    def stop(self, order: Stop) -> None:
        self._report.stopped |= self._report.exit_code is None
        self.kill_at = min(self.kill_at, time.monotonic() + order.seconds)
        if self._signalled:
            return
        if not order.alone:
            self._signalled = set(processes.descendants())
            processes.signal_groups(self._signalled, order.signal, signal.SIGCONT)
            if self._child.starting is not None:  # it may not lead a group yet
                processes.signal_all([self._child.pid], order.signal)
        elif self._report.exit_code is None:
            self._signalled = {self._child.pid}
            processes.signal_all([self._child.pid], order.signal, signal.SIGCONT)

    def fail(self, error: str) -> None:
        if not self._report.error:
            self._report.error, self._report.fatal = error, True
        self.kill_at = min(self.kill_at, time.monotonic())

    def abandon(self, reason: str) -> None:
        """Kill it for a fault of its node."""
        if self._report.exit_code is None:
            self.fail(reason)
            self._report.lost = True
        self.kill_at = min(self.kill_at, time.monotonic())

    def tend(self) -> None:
        now = time.monotonic()
        if self._report.exit_code is not None and now < self.kill_at:
            self.kill_at = min(self.kill_at, now + self._grace)
            self._stop_orphans()
        if now >= self.kill_at:
            self._spare_scribe_until = min(self._spare_scribe_until, now + SCRIBE_SECONDS)
            spared = self._child.scribe if now < self._spare_scribe_until else 0
            # Repeated, since a process may fork between our look and our signal.
            processes.signal_all([pid for pid in processes.descendants() if pid != spared], signal.SIGKILL)
            self.kill_at, self._retry = now + self._retry, min(self._retry * 1.2, 1.0)

    def _stop_orphans(self) -> None:
        """What the program has left behind. One that has had its signal may still run helpers in peace."""
        children = processes.all_children()
        orphans = [pid for pid in children.get(os.getpid(), ()) if pid not in self._signalled]
        found = processes.families(orphans, children)
        processes.signal_all(found, signal.SIGTERM, signal.SIGCONT)
        self._signalled.update(found)
