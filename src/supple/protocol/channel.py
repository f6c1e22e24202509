"""Messages on a Unix socket: a version byte, a length and MessagePack.

Keepers and jobs that began under an earlier release still speak this, so its version is not that of the network.
"""

import os
import socket
import struct
from contextlib import suppress
from typing import Any

import msgspec

from supple.core.errors import SuppleError, UsageError

VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
HEADER = struct.Struct(">BI")
UNREADABLE = "a message could not be read"
CREDENTIALS = struct.Struct("iII")

_encode = msgspec.msgpack.Encoder().encode


class ProtocolError(SuppleError):
    pass


class Channel:
    def __init__(self, sock: socket.socket, decoder: "msgspec.msgpack.Decoder[Any]") -> None:
        self.socket = sock
        self.user: int | None = None  # at the other end, if it called us
        self._decoder = decoder
        self._discarded = False
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def unsent(self) -> int:
        return len(self._outgoing)

    @property
    def buffered(self) -> int:
        return len(self._incoming) + len(self._outgoing)

    def put(self, message: object) -> None:
        body = _encode(message)
        if len(body) > MAX_MESSAGE_BYTES:
            raise UsageError(f"the message takes {len(body)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
        self._outgoing += HEADER.pack(VERSION, len(body))
        self._outgoing += body

    def flush(self) -> bool:
        """Send what has been put. False means that a non-blocking socket took only part of it."""
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return False
        return True

    def discard(self) -> None:
        """Drop what is under way. The next read finds the end."""
        self._discarded = True
        self._incoming.clear()
        self._outgoing.clear()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: object) -> None:
        self.put(message)
        self.flush()

    def receive(self) -> list[Any]:
        """Read once and return the messages that are now whole. Raises ConnectionError at the end."""
        data = self.socket.recv(1 << 16)
        if not data or self._discarded:
            raise ConnectionResetError
        buffer = self._incoming
        buffer += data
        messages = []
        while len(buffer) >= HEADER.size:
            version, length = HEADER.unpack_from(buffer)
            if version != VERSION:
                raise ProtocolError(
                    f"the other side speaks protocol {version} and this one {VERSION}; "
                    "run `supple down` with the release that started the cluster"
                )
            if length > MAX_MESSAGE_BYTES:
                raise ProtocolError(f"a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}")
            end = HEADER.size + length
            if len(buffer) < end:
                break
            messages.append(decoded(self._decoder, buffer[HEADER.size : end]))
            del buffer[:end]
        return messages


def decoded(decoder: "msgspec.msgpack.Decoder[Any]", data: Any) -> Any:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError, OverflowError) as error:
        raise ProtocolError(f"{UNREADABLE}: {error}") from error


def peer_user(sock: socket.socket) -> int:
    """The user at the other end, according to the kernel."""
    return int(CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))[1])


def dial(path: str) -> socket.socket:
    """Connect, but only to a process of this user or of root: what we send may hold secrets."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(path)
        if (user := peer_user(sock)) not in (os.geteuid(), 0):
            raise PermissionError(f"{path} is served by user {user}")
    except BaseException:
        sock.close()
        raise
    return sock


def listen(path: str) -> socket.socket:
    if os.path.lexists(path):
        os.unlink(path)
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(path)
    sock.listen(socket.SOMAXCONN)
    return sock
