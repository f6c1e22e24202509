"""Passes the calls of clients on an agent's host to the controller, with the kernel's word for who they are."""

import itertools
import os
import time
from collections.abc import Callable
from math import inf

import msgspec
from msgspec import Raw

from supple.protocol.channel import Channel, listen
from supple.protocol.daemon import user_name
from supple.protocol.hub import Hub
from supple.protocol.orders import Answer, Hangup, News, Request

CALLS = msgspec.msgpack.Decoder(Raw)
HOLD_SECONDS = 5.0  # calls wait while the agent looks for a new parent, but no longer than this


class Clients:
    def __init__(self, hub: Hub, tell: Callable[[News], None]) -> None:
        self._hub, self._tell = hub, tell
        self._hold_until: float | None = time.monotonic() + HOLD_SECONDS  # None while it has a link
        self._serials = itertools.count()
        self._numbers: dict[Channel, int] = {}  # of those that the controller knows
        self._asking: dict[int, Channel] = {}
        self._held: dict[Channel, Raw] = {}

    def listen(self, path: str) -> None:
        self._hub.serve(listen(path), lambda sock: Channel(sock, CALLS))

    def hear(self, channel: Channel, call: Raw | None) -> None:
        if call is None or channel.socket.fileno() < 0:
            self._drop(channel)
        elif channel in self._held or self._numbers.get(channel) in self._asking:
            self._hub.refuse(channel, "it made a call before the last was answered")
            self._drop(channel)
        elif self._hold_until is None:
            self._pass_on(channel, call)
        else:
            self._held[channel] = call

    def answer(self, answer: Answer) -> None:
        if channel := self._asking.pop(answer.client, None):
            self._hub.send(channel, answer.reply)

    def attach(self) -> None:
        held, self._held, self._hold_until = self._held, {}, None
        for channel, call in held.items():
            self._pass_on(channel, call)

    def detach(self, now: float) -> None:
        """To a client this is the same as the controller's death, which it knows how to outlast."""
        self._hold_until = self._hold_until or now + HOLD_SECONDS
        for channel in list(self._numbers):
            self._drop(channel)

    def tend(self, now: float) -> float:
        """Returns when to call again."""
        if self._held and self._hold_until and now < self._hold_until:
            return self._hold_until
        for channel in list(self._held):
            self._drop(channel)
        return inf

    def _pass_on(self, channel: Channel, call: Raw) -> None:
        assert channel.user is not None
        number = self._numbers.setdefault(channel, next(self._serials))
        self._asking[number] = channel
        self._tell(Request(number, "" if channel.user == os.geteuid() else user_name(channel.user), bytes(call)))

    def _drop(self, channel: Channel) -> None:
        self._hub.close(channel)
        self._held.pop(channel, None)
        if (number := self._numbers.pop(channel, None)) is not None:
            self._asking.pop(number, None)
            self._tell(Hangup(number))
