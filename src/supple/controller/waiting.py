"""The questions that have no answer until a job changes."""

from collections.abc import Iterable

from supple.controller.access import Caller
from supple.protocol.calls import Question


class Waiting:
    def __init__(self) -> None:
        self._by_job: dict[int, dict[Caller, Question]] = {}
        self._jobs: dict[Caller, int] = {}

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, number: int, caller: Caller, question: Question) -> None:
        self._by_job.setdefault(number, {})[caller] = question
        self._jobs[caller] = number

    def remove(self, caller: Caller) -> None:
        if (number := self._jobs.pop(caller, None)) is not None:
            del self._by_job[number][caller]
            if not self._by_job[number]:
                del self._by_job[number]

    def wake(self, numbers: Iterable[int]) -> list[tuple[Caller, Question]]:
        woken = [pair for number in numbers if number in self._by_job for pair in self._by_job.pop(number).items()]
        for caller, _ in woken:
            del self._jobs[caller]
        return woken
