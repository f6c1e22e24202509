"""The agents that are connected, and since when the others have been silent. This outlives a reload of the ledger."""

import time
from collections.abc import Callable
from math import inf

from supple.protocol.frames import Ticket
from supple.protocol.orders import Hello

CLOCKS_AGREE_SECONDS = 10.0  # a smaller difference may be only the time that a Hello was under way


class Presence:
    def __init__(self, ticket: Ticket, hello: Hello, now: float) -> None:
        self.ticket, self.hello, self.name, self.health = ticket, hello, hello.name, hello.health
        self.enforces: list[str] = []
        behind = now - hello.clock
        self.behind = behind if hello.joined and abs(behind) > CLOCKS_AGREE_SECONDS else 0.0  # its clock, in seconds


class Links:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.agents: dict[Ticket, Presence] = {}  # with those that only pass on calls
        self.nodes: dict[str, Presence] = {}
        self.tickets: dict[str, Ticket] = {}
        self._clock = clock  # not the time of day, since a jump of that must not end a lease
        self._silent_since: dict[str, float] = {}  # longest first
        self._attempts: dict[str, tuple[str, float]] = {}

    def is_stale(self, ticket: Ticket, hello: Hello) -> bool:
        """A link has one Hello, which comes again only after a turn that failed."""
        if ticket in self.agents:
            return self.agents[ticket].hello is not hello
        identity, attempt = self._attempts.get(hello.name, ("", 0.0))
        return identity == hello.identity and hello.attempt < attempt

    def add(self, ticket: Ticket, hello: Hello, now: float) -> None:
        presence = self.agents[ticket] = Presence(ticket, hello, now)
        if hello.hardware.cpus:
            if (old := self.tickets.get(hello.name, ticket)) != ticket:
                del self.agents[old]
            self.nodes[hello.name], self.tickets[hello.name] = presence, ticket
            self._attempts[hello.name] = hello.identity, hello.attempt
            self._silent_since.pop(hello.name, None)

    def remove(self, ticket: Ticket) -> str | None:
        """Returns the node that has gone with it, if any."""
        presence = self.agents.pop(ticket, None)
        if presence is None or self.tickets.get(presence.name) != ticket:
            return None
        del self.nodes[presence.name], self.tickets[presence.name]
        self.await_node(presence.name)
        return presence.name

    def await_node(self, name: str) -> None:
        self._silent_since.setdefault(name, self._clock())

    def silence(self, name: str) -> float | None:
        """Of a node whose lease has yet to run out."""
        return self._clock() - self._silent_since[name] if name in self._silent_since else None

    def longest_silence(self) -> float:
        return self._clock() - next(iter(self._silent_since.values()), inf)

    def take_silent(self, seconds: float) -> list[str]:
        names = []
        while self.longest_silence() >= seconds:
            names.append(next(iter(self._silent_since)))
            del self._silent_since[names[-1]]
        return names
