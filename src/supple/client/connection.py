"""Calls to the controller, from any thread, across its restarts."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TypeVar

import msgspec

from supple.core.errors import ClosingError, StoreError, SuppleError, UsageError
from supple.protocol import calls
from supple.protocol.channel import UNREADABLE, Channel, dial
from supple.protocol.home import Address, Home

T = TypeVar("T")

REDIAL_SECONDS = 0.05
TICK_SECONDS = 0.05
STORE_RETRY_SECONDS = 1.0
_REPLIES = msgspec.msgpack.Decoder(calls.Reply)
_ERRORS = {error.exit_status: error for error in (SuppleError, UsageError, ClosingError, StoreError)}


class NoController(SuppleError):
    def __init__(self, home: Home, crashed: bool) -> None:
        if crashed and (agents := [address for address in home.entrances() if address.relays]):
            super().__init__(_agent_trouble(agents))
        elif not home.is_startable:
            super().__init__(f"the controller of {home.path} is not running; ask its administrator to start it")
        elif crashed:
            super().__init__(f"the controller of {home.path} has died; `supple up` restarts it, and no job is lost")
        else:
            super().__init__(f"no cluster is up in {home.path}; `supple up` starts one")
        self.crashed = crashed


class Connection:
    def __init__(self, home: Home, direct: bool = False) -> None:
        self.home = home
        self._direct = direct  # never by way of an agent
        self._idle: list[Channel] = []  # a call takes one for itself, since its answer may be long in coming
        self._pid = os.getpid()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    def call(self, call: calls.Call, kind: type[T], deadline: float = inf, tick: Callable[[], None] | None = None) -> T:
        """Raises NoController if none answers; the call may then have been carried out or not."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.close()
        channel = self._take()
        try:
            reply = self._exchange(channel, call, deadline, tick)
        except BaseException:
            channel.socket.close()
            raise
        self._idle.append(channel)
        if reply.status:
            message = os.fsdecode(msgspec.msgpack.decode(reply.value))
            hint = "; after an upgrade, `supple up` restarts the daemons" * message.startswith(UNREADABLE)
            raise _ERRORS[reply.status](message + hint)
        return msgspec.msgpack.decode(reply.value, type=kind)

    def call_patiently(
        self, call: calls.Call, kind: type[T], deadline: float = inf, tick: Callable[[], None] | None = None
    ) -> T:
        """Wait out a dead controller or a full disk, as jobs do."""
        while True:
            try:
                return self.call(call, kind, deadline, tick)
            except NoController as error:
                if not error.crashed:
                    raise
            except StoreError:
                time.sleep(STORE_RETRY_SECONDS)
            _pass_time(deadline, tick)
            time.sleep(REDIAL_SECONDS)

    def _take(self) -> Channel:
        with suppress(IndexError):
            while _readable(channel := self._idle.pop(), 0.0):  # nothing is due, so it has been closed
                channel.socket.close()
            return channel
        addresses = self._addresses()
        for address in addresses:
            try:
                return Channel(dial(address.socket), _REPLIES)
            except (FileNotFoundError, ConnectionError):
                continue
            except PermissionError as error:
                advice = "set SUPPLE_HOME to a directory of your own"
                raise SuppleError(f"the cluster in {self.home.path} is not yours ({error}); {advice}") from None
        raise NoController(self.home, crashed=bool(addresses))

    def _addresses(self) -> list[Address]:
        return list(filter(None, [self.home.address()])) if self._direct else self.home.entrances()

    def _exchange(
        self, channel: Channel, call: calls.Call, deadline: float, tick: Callable[[], None] | None
    ) -> calls.Reply:
        with suppress(ConnectionError):  # reading finds out, after any reason that was given
            channel.send(call)
        while True:
            while (tick or deadline < inf) and not _readable(channel, min(deadline - time.monotonic(), TICK_SECONDS)):
                _pass_time(deadline, tick)
            try:
                replies: list[calls.Reply] = channel.receive()
            except ConnectionError:
                raise NoController(self.home, crashed=bool(self._addresses())) from None
            if replies:
                return replies[0]


def _agent_trouble(agents: list[Address]) -> str:
    for address in agents:
        with suppress(OSError), open(address.problem_file) as file:
            if problem := file.read():
                return f"this machine's agent has {problem}"
    return "this machine's agent has stopped; `supple agent` starts it again"


def _pass_time(deadline: float, tick: Callable[[], None] | None) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError
    if tick:
        tick()


def _readable(channel: Channel, seconds: float) -> bool:
    poll = select.poll()
    poll.register(channel.socket, select.POLLIN)
    return bool(poll.poll(max(seconds, 0.0) * 1000))
