"""Many channels in one thread. A daemon takes all that has arrived, acts on it, and then sends."""

import logging
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from supple.protocol.channel import Channel, ProtocolError, peer_user

log = logging.getLogger(__name__)

Inbox = list[tuple[Channel, Any]]  # a message, or None when the channel has closed


class Hub:
    def __init__(self, refusal: Callable[[str], object] | None = None) -> None:
        self._refusal = refusal  # makes the last message for a peer that is turned away
        self._epoll = select.epoll()
        self._channels: dict[int, Channel] = {}
        self._listeners: dict[int, tuple[socket.socket, Callable[[socket.socket], Channel]]] = {}
        self._unsent: set[Channel] = set()
        self._blocked: set[Channel] = set()

    def serve(self, listener: socket.socket, wrap: Callable[[socket.socket], Channel]) -> None:
        listener.setblocking(False)
        self._listeners[listener.fileno()] = (listener, wrap)
        self._epoll.register(listener, select.EPOLLIN)

    def add(self, channel: Channel) -> None:
        channel.socket.setblocking(False)
        self._channels[channel.socket.fileno()] = channel
        self._epoll.register(channel.socket, select.EPOLLIN)

    def close(self, channel: Channel) -> None:
        if self._channels.pop(channel.socket.fileno(), None):
            self._epoll.unregister(channel.socket)
            self._unsent.discard(channel)
            self._blocked.discard(channel)
            channel.socket.close()

    def send(self, channel: Channel, message: object) -> None:
        if channel.socket.fileno() >= 0:
            channel.put(message)
            self._unsent.add(channel)

    def flush(self) -> None:
        for channel in self._unsent:
            done = True
            with suppress(OSError):  # reading finds out, after what the peer had still sent
                done = channel.flush()
            if done == (channel in self._blocked):
                self._blocked ^= {channel}
                self._epoll.modify(channel.socket, select.EPOLLIN | (0 if done else select.EPOLLOUT))
        self._unsent.clear()

    def poll(self, seconds: float) -> Inbox:
        inbox: Inbox = []
        for descriptor, events in self._epoll.poll(max(seconds, 0.0)):
            if descriptor in self._listeners:
                self._accept(*self._listeners[descriptor])
            elif channel := self._channels.get(descriptor):
                if events & select.EPOLLOUT:
                    self._unsent.add(channel)
                if events != select.EPOLLOUT:
                    self._read(channel, inbox)
        return inbox

    def _read(self, channel: Channel, inbox: Inbox) -> None:
        try:
            inbox += [(channel, message) for message in channel.receive()]
        except BlockingIOError:
            pass
        except (OSError, ProtocolError) as error:
            if isinstance(error, ProtocolError):
                self._refuse(channel, str(error))
            self.close(channel)
            inbox.append((channel, None))

    def _accept(self, listener: socket.socket, wrap: Callable[[socket.socket], Channel]) -> None:
        try:
            channel = wrap(listener.accept()[0])
        except OSError as error:
            log.warning("could not accept a connection: %s", error)
            return
        self.add(channel)
        if (user := peer_user(channel.socket)) != os.geteuid():
            self._refuse(channel, f"this cluster belongs to user {os.geteuid()}, not to user {user}")
            self.close(channel)

    def _refuse(self, channel: Channel, reason: str) -> None:
        log.warning("refused a connection: %s", reason)
        if self._refusal:
            with suppress(OSError):
                channel.send(self._refusal(reason))
