"""Holds back the reports of a job's many tasks until all have spoken, or for a moment.

Each turn that takes in a report stores the whole job, so taking them as they come would cost the square of its size.
One that is held while its link breaks is dropped, and comes again with the next Hello.
"""

from math import inf

from supple.controller.ledger import Ledger
from supple.controller.records import Entry
from supple.controller.switchboard import Letter
from supple.protocol.orders import Report

GATHER_SECONDS = 0.5


class Batch:
    def __init__(self, due: float) -> None:
        self.due = due
        self.letters: list[Letter] = []
        self.started: set[int] = set()
        self.ended: set[int] = set()


class Gathering:
    def __init__(self) -> None:
        self._batches: dict[int, Batch] = {}  # by job

    @property
    def due(self) -> float:
        return min([batch.due for batch in self._batches.values()], default=inf)

    def holds(self, ledger: Ledger, letter: Letter, report: Report, now: float) -> bool:
        number, serial = report.key
        batch, entry = self._batches.get(number), ledger.entries.get(number)
        if not (entry and (run := entry.job.run)):
            return False
        together = bool(entry.work.program.each or run.ending or (serial < 0 and not entry.work.processes))
        if batch is None:
            if _launches(entry) <= 1 or not (together or (report.started and not report.ended and entry.work.opened)):
                return False
            batch = self._batches[number] = Batch(now + GATHER_SECONDS)
        batch.letters.append(letter)
        (batch.ended if report.ended else batch.started).add(serial)
        if report.ended and not (together and (report.stopped or report.exit_code == 0)):
            batch.due = now  # something is to be done about it
        return True

    def release(self, ledger: Ledger, now: float) -> list[Letter]:
        letters: list[Letter] = []
        for number, batch in list(self._batches.items()):
            launches = _launches(entry) if (entry := ledger.entries.get(number)) else 0
            if now >= batch.due or max(len(batch.started), len(batch.ended)) >= launches:
                letters += self._batches.pop(number).letters
        return letters


def _launches(entry: Entry) -> int:
    return len(entry.work.processes) + (len(entry.work.stay.hooks) if entry.work.stay else 0)
