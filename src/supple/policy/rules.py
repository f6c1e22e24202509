"""What tells the published strategies min, pref and avg apart (Posner, Zojer, Özden and others)."""

from abc import ABC, abstractmethod

from supple.core.request import Request


class Rule(ABC):
    gradual = False  # sizes change by one step at a time, and not straight to their bound

    def start(self, request: Request) -> int:
        """The size at which a job starts if that much is free."""
        return request.smallest

    def attempts(self, request: Request) -> list[tuple[int, bool]]:
        """The sizes to try for a job that others must make room for, and whether those keep their preferred size."""
        return [(request.smallest, False)]

    def goals(self, request: Request) -> list[int]:
        """All jobs grow to their first goal before any grows to its second."""
        return [request.largest, request.largest]

    @abstractmethod
    def excess(self, request: Request, size: int) -> float:
        """The job with the most gives first, and the one with the least grows first."""


class Min(Rule):
    def excess(self, request: Request, size: int) -> float:
        return (size - request.smallest) * request.cpus


class Pref(Rule):
    def start(self, request: Request) -> int:
        return request.preferred

    def attempts(self, request: Request) -> list[tuple[int, bool]]:
        return [(request.preferred, True), (request.smallest, True), (request.smallest, False)]

    def goals(self, request: Request) -> list[int]:
        return [request.preferred, request.largest]

    def excess(self, request: Request, size: int) -> float:
        return (size - request.preferred) * request.cpus


class Avg(Rule):
    gradual = True

    def excess(self, request: Request, size: int) -> float:
        return (size - request.smallest) / max(request.largest - request.smallest, 1)
