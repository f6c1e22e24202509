"""Holds back the reports of a job's many tasks until all have spoken, or for a moment.

Each turn that takes in a report stores the whole job, so taking them as they come would cost the square of its size.
One that is held while its link breaks is dropped, and comes again with the next Hello.
"""

from math import inf

from supple.controller.ledger import Ledger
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
        batch = self._batches.get(number)
        if batch is None:
            entry = ledger.entries.get(number)
            run = entry.job.run if entry else None
            if not (entry and run and len(entry.work.processes) > 1 and (entry.work.program.each or run.ending)):
                return False
            batch = self._batches[number] = Batch(now + GATHER_SECONDS)
        batch.letters.append(letter)
        (batch.ended if report.ended else batch.started).add(serial)
        if report.ended and not report.stopped and report.exit_code != 0:
            batch.due = now  # the others are to be stopped
        return True

    def release(self, ledger: Ledger, now: float) -> list[Letter]:
        letters: list[Letter] = []
        for number, batch in list(self._batches.items()):
            launches = len(entry.work.processes) if (entry := ledger.entries.get(number)) else 0
            if now >= batch.due or max(len(batch.started), len(batch.ended)) >= launches:
                letters += self._batches.pop(number).letters
        return letters
