"""After a launch on many nodes, lets a relay send their reports up together."""

from msgspec import Raw

from supple.protocol.frames import Ticket

MERGE_SECONDS = 0.4  # the longest that a report waits for the others


class Merger:
    def __init__(self) -> None:
        self._asked: set[Ticket] = set()
        self._silent: set[Ticket] = set()
        self._until = 0.0
        self._seen = 0

    def expect(self, tickets: list[Ticket], now: float) -> None:
        if now >= self._until or not self._silent:
            self._asked, self._silent, self._until = set(), set(), now + MERGE_SECONDS
        self._asked.update(tickets)
        self._silent.update(tickets)

    def hold(self, news: list[tuple[Ticket, Raw]], now: float) -> float:
        """Until when the news that has piled up may wait. That of any other node does not."""
        if not self._silent or now >= self._until:
            return now
        fresh, self._seen = {ticket for ticket, _ in news[self._seen :]}, len(news)
        self._silent -= fresh
        return self._until if self._silent and fresh <= self._asked else now

    def sent(self) -> None:
        self._seen = 0
