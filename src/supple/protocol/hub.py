"""Many links in one thread. A daemon takes all that has arrived, acts on it, and then sends."""

import logging
import os
import select
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from supple.protocol.channel import MAX_MESSAGE_BYTES, Channel, ProtocolError, peer_user

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2000  # of each user but the daemon's own
LARGE_BYTES = 1 << 16
MAX_BUFFERED_BYTES = 4 * MAX_MESSAGE_BYTES  # for each of them, in buffers over that size
MAX_REFUSALS_LOGGED = 30  # a minute, so that a stranger cannot fill the disk


class Distant(Protocol):
    """A link to another machine."""

    def put(self, message: object) -> None: ...

    def close(self) -> None: ...


Link = Channel | Distant
Inbox = list[tuple[Link, Any]]  # a message, or None when the link has closed
Reader = Callable[[Inbox], None]


class Hub:
    def __init__(self, refusal: Callable[[str], object] | None = None) -> None:
        self.multi_user = False
        self.epoll = select.epoll()
        self.due: set[Reader] = set()  # to be called without waiting for their descriptors
        self._refusal = refusal  # makes the last message for a peer that is turned away
        self._channels: dict[int, Channel] = {}
        self._readers: dict[int, Reader] = {}
        self._unsent: set[Channel] = set()
        self._blocked: set[Channel] = set()
        self._large: set[Channel] = set()
        self._connections = Counter[int | None]()
        self._refusals = Counter[int]()  # in this minute

    def serve(self, listener: socket.socket, wrap: Callable[[socket.socket], Channel]) -> None:
        listener.setblocking(False)
        self.watch(listener.fileno(), lambda _: self._accept(listener, wrap))

    def watch(self, descriptor: int, reader: Reader) -> None:
        self._readers[descriptor] = reader
        self.epoll.register(descriptor, select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        self.due.discard(self._readers.pop(descriptor))
        self.epoll.unregister(descriptor)

    def add(self, channel: Channel) -> None:
        channel.socket.setblocking(False)
        self._channels[channel.socket.fileno()] = channel
        self._connections[channel.user] += 1
        self.epoll.register(channel.socket, select.EPOLLIN)

    def close(self, link: Link) -> None:
        if not isinstance(link, Channel):
            link.close()
        elif self._channels.pop(link.socket.fileno(), None):
            with suppress(OSError):
                link.flush()
            self.epoll.unregister(link.socket)
            self._connections[link.user] -= 1
            self._unsent.discard(link)
            self._blocked.discard(link)
            self._large.discard(link)
            link.socket.close()

    def send(self, link: Link, message: object) -> None:
        if not isinstance(link, Channel):
            link.put(message)
        elif link.socket.fileno() >= 0:
            link.put(message)
            self._unsent.add(link)
            self._charge(link)

    def flush(self) -> None:
        for channel in self._unsent:
            done = True
            with suppress(OSError):  # reading finds out, after what the peer had still sent
                done = channel.flush()
            if done == (channel in self._blocked):
                self._blocked ^= {channel}
                self.epoll.modify(channel.socket, select.EPOLLIN | (0 if done else select.EPOLLOUT))
        self._unsent.clear()

    def poll(self, seconds: float) -> Inbox:
        inbox: Inbox = []
        for descriptor, events in self.epoll.poll(0.0 if self.due else max(seconds, 0.0)):
            if channel := self._channels.get(descriptor):
                if events & select.EPOLLOUT:
                    self._unsent.add(channel)
                if events != select.EPOLLOUT:
                    self._read(channel, inbox)
            elif reader := self._readers.get(descriptor):
                self.due.add(reader)
        if self.due:
            due, self.due = self.due, set()
            for reader in due:
                reader(inbox)
        return inbox

    def log_refusal(self, what: str, reason: str) -> None:
        minute = int(time.monotonic() // 60)
        self._refusals = Counter({minute: self._refusals[minute] + 1})
        if (count := self._refusals[minute]) <= MAX_REFUSALS_LOGGED:
            last = "; no more refusals are logged this minute" * (count == MAX_REFUSALS_LOGGED)
            log.warning("refused %s: %s%s", what, reason[:500].encode("unicode_escape").decode(), last)

    def refuse(self, channel: Channel, reason: str) -> None:
        self.log_refusal("a connection", reason)
        if self._refusal and channel.user is not None:
            channel.put(self._refusal(reason))
        self.close(channel)

    def _read(self, channel: Channel, inbox: Inbox) -> None:
        try:
            inbox += [(channel, message) for message in channel.receive()]
            self._charge(channel)
        except BlockingIOError:
            pass
        except (OSError, ProtocolError) as error:
            if isinstance(error, ProtocolError):
                self.refuse(channel, str(error))
            self.close(channel)
            inbox.append((channel, None))

    def _charge(self, channel: Channel) -> None:
        """Another user must not fill the memory with calls that never end, or answers that are never read."""
        if channel.buffered > LARGE_BYTES and channel.user is not None and channel.user != os.geteuid():
            self._large = {each for each in self._large if each.buffered > LARGE_BYTES} | {channel}
            if sum(each.buffered for each in self._large if each.user == channel.user) > MAX_BUFFERED_BYTES:
                self.log_refusal("a connection", f"user {channel.user} has over {MAX_BUFFERED_BYTES} bytes under way")
                channel.discard()

    def _accept(self, listener: socket.socket, wrap: Callable[[socket.socket], Channel]) -> None:
        try:
            channel = wrap(listener.accept()[0])
        except OSError as error:
            self.log_refusal("a connection", str(error))
            return
        user = channel.user = peer_user(channel.socket)
        self.add(channel)
        if user != os.geteuid() and not self.multi_user:
            self.refuse(channel, f"this cluster belongs to user {os.geteuid()}, not to user {user}")
        elif user != os.geteuid() and self._connections[user] > MAX_CONNECTIONS:
            self.refuse(channel, f"user {user} already has {MAX_CONNECTIONS} connections from this host")
