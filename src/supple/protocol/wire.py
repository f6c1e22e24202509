"""Links between machines: ZeroMQ over TCP, authenticated and encrypted by CURVE.

A message is a version byte and MessagePack. No link reconnects by itself, so that all that arrives on one arrives
in order and with no gaps.
"""

import itertools
import logging
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

from supple.protocol.channel import MAX_MESSAGE_BYTES, ProtocolError, decoded
from supple.protocol.frames import DOWNS, UPS, Endpoint, Refuse
from supple.protocol.hub import Hub, Inbox
from supple.protocol.keys import KeyPair

log = logging.getLogger(__name__)

VERSION = 2
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + (2 << 20)  # a client's largest call, and what may go with it
MAX_READ_BYTES = 2 * MAX_FRAME_BYTES  # beyond this ZeroMQ hangs up unread
MOST_IN_TURN = 1000
CONNECT_MILLISECONDS = 4000  # TCP has then tried three times
EVENT = struct.Struct("=Hi")

# As plain numbers, since the enums cost more than the calls.
EVENTS, POLLIN, NOBLOCK, MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
BAD_HANDSHAKES = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL

_encode = msgspec.msgpack.Encoder().encode
_serials = itertools.count()


def new_key_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(public.decode(), secret.decode())


def resolved(host: str, port: int) -> str:
    """An address of that host; IPv4 if it has one, since that is what a wildcard listens on."""
    return str(min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])[4][0])


def unpacked(data: bytes, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    if len(data) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a message of {len(data)} bytes is over the limit of {MAX_FRAME_BYTES}")
    if data and data[0] != VERSION:
        raise ProtocolError(
            f"the other side speaks protocol {data[0]} and this one {VERSION}; install the same release on both"
        )
    return decoded(decoder, memoryview(data)[1:])


class Wire:
    """A process's ZeroMQ context, and the one authenticator that a context can have."""

    def __init__(self, hub: Hub) -> None:
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 32_000)
        self.listeners: dict[bytes, Listener] = {}
        gate = self.context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self._gate = Watched(hub, gate, self._authenticate)

    def _authenticate(self, _: Inbox) -> None:
        for request in self._gate.messages():
            version, serial, domain, address, _identity, _mechanism, credential = (part.bytes for part in request)
            listener, key = self.listeners[domain], z85.encode(credential)
            status = b"200" if listener.knows(key.decode(), address.decode()) else b"400"
            self._gate.socket.send_multipart([version, serial, status, b"", key, b""])


class Watched:
    """A ZeroMQ socket in a hub. Its descriptor signals only changes, and any use of the socket may swallow one."""

    def __init__(self, hub: Hub, sock: "zmq.Socket[bytes]", read: Callable[[Inbox], None]) -> None:
        self.socket = sock
        self._hub, self._read = hub, read
        hub.watch(sock.fileno(), read)
        hub.due.add(read)

    def messages(self) -> Iterator[list[zmq.Frame]]:
        sock = self.socket
        for _ in range(MOST_IN_TURN):
            if not sock.get(EVENTS) & POLLIN:  # type: ignore[operator]
                return
            parts = [sock.recv(NOBLOCK, copy=False)]
            while parts[-1].more:
                parts.append(sock.recv(NOBLOCK, copy=False))
            yield parts
        self._hub.due.add(self._read)

    def send(self, message: object, route: bytes = b"") -> None:
        try:
            if route:
                self.socket.send(route, MORE)
            self.socket.send(bytes((VERSION,)) + _encode(message), NOBLOCK)
        except zmq.Again:  # the link has broken, which the monitor tells
            return
        if self.socket.get(EVENTS) & POLLIN:  # type: ignore[operator]
            self._hub.due.add(self._read)

    def close(self) -> None:
        self._hub.unwatch(self.socket.fileno())
        self.socket.close(linger=0)


def _socket(wire: Wire, kind: int, address: str, pair: KeyPair) -> "zmq.Socket[bytes]":
    sock = wire.context.socket(kind)
    sock.curve_publickey, sock.curve_secretkey = pair.public.encode(), pair.secret.encode()
    sock.ipv6, sock.maxmsgsize, sock.tcp_keepalive, sock.backlog = ":" in address, MAX_READ_BYTES, 1, socket.SOMAXCONN
    sock.sndhwm = 0  # nothing is dropped; a peer that stops reading is given up instead
    return sock


def _monitor(wire: Wire, sock: "zmq.Socket[bytes]", events: int) -> "zmq.Socket[bytes]":
    address = f"inproc://monitor-{next(_serials)}"
    sock.monitor(address, events)
    monitor = wire.context.socket(zmq.PAIR)
    monitor.rcvhwm = 0  # or a burst of events would block ZeroMQ's thread
    monitor.connect(address)
    return monitor


def _url(address: str, port: int) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


class Peer:
    """One child's link, as its parent has it."""

    def __init__(self, router: Watched, route: bytes, first: zmq.Frame) -> None:
        self.route = route
        self.address, self.key = str(first.get("Peer-Address")), str(first.get("User-Id"))
        self.open = True
        self._router = router

    def put(self, message: object) -> None:
        if self.open:
            self._router.send(message, self.route)

    def close(self) -> None:
        """ZeroMQ cannot hang up on one peer, so what it sends from now on is ignored."""
        self.open = False


class Listener:
    def __init__(self, wire: Wire, hub: Hub, address: str, port: int, pair: KeyPair) -> None:
        self._hub = hub
        self._keys: set[str] = set()
        self._peers: dict[bytes, Peer] = {}
        self._by_descriptor: dict[int, Peer] = {}
        sock = _socket(wire, zmq.ROUTER, address, pair)
        domain = sock.zap_domain = b"%d" % next(_serials)
        sock.curve_server = True
        try:
            sock.bind(_url(address, port))
        except zmq.ZMQError as error:
            sock.close()
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        wire.listeners[domain] = self
        self.port = int(sock.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._monitor = Watched(hub, _monitor(wire, sock, zmq.EVENT_DISCONNECTED), self._read_events)
        self._router = Watched(hub, sock, self._read)

    def admit(self, keys: list[str]) -> list[Peer]:
        """Returns the peers that came with another key, for the caller to drop."""
        self._keys = set(keys)
        return [peer for peer in self._peers.values() if peer.open and peer.key not in self._keys]

    def knows(self, key: str, address: str) -> bool:
        if key not in self._keys:
            self._hub.log_refusal(f"an agent at {address}", "its key is not that of a valid join file")
        return key in self._keys

    def close(self) -> None:
        self._router.socket.disable_monitor()
        self._monitor.close()
        self._router.close()

    def _read(self, inbox: Inbox) -> None:
        for route, frame, *more in self._router.messages():
            peer = self._peers.get(route.bytes) or self._meet(route.bytes, frame, inbox)
            try:
                if peer.open:
                    inbox.append((peer, unpacked(b"" if more else frame.bytes, UPS)))
            except ProtocolError as error:
                self._hub.log_refusal(f"an agent at {peer.address}", str(error))
                peer.put([Refuse(str(error))])
                peer.close()
                inbox.append((peer, None))

    def _meet(self, route: bytes, first: zmq.Frame, inbox: Inbox) -> Peer:
        peer, descriptor = Peer(self._router, route, first), first.get(zmq.SRCFD)
        assert isinstance(descriptor, int)
        self._part(descriptor, inbox)
        self._peers[route] = self._by_descriptor[descriptor] = peer
        peer.open = self.knows(peer.key, peer.address)  # it may have connected before its key was revoked
        return peer

    def _part(self, descriptor: int, inbox: Inbox) -> None:
        if peer := self._by_descriptor.pop(descriptor, None):
            del self._peers[peer.route]
            if peer.open:
                # Descriptors are reused, so on rare occasions this is a newer link. Its agent then joins again.
                peer.put([Refuse("its link was taken for closed")])
                peer.close()
                inbox.append((peer, None))
                log.info("the link from %s has closed", peer.address)

    def _read_events(self, inbox: Inbox) -> None:
        self._read(inbox)  # a link's last words come before its end
        for event, _ in self._monitor.messages():
            descriptor = EVENT.unpack(event.bytes)[1]
            if descriptor not in self._by_descriptor:  # ZeroMQ tells neither who it was, nor always why
                self._hub.log_refusal("a connection", "it did not finish a handshake with this cluster's keys")
            self._part(descriptor, inbox)


class Dialer:
    """A child's link to its parent. `problem` says why it has closed."""

    def __init__(self, wire: Wire, hub: Hub, parent: Endpoint, pair: KeyPair) -> None:
        self.problem = ""
        self.refused = False  # trying again cannot help
        address = resolved(parent.host, parent.port)
        sock = _socket(wire, zmq.DEALER, address, pair)
        sock.curve_serverkey, sock.reconnect_ivl, sock.connect_timeout = parent.key.encode(), -1, CONNECT_MILLISECONDS
        ends = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | BAD_HANDSHAKES
        self._monitor = Watched(hub, _monitor(wire, sock, ends), self._read_events)
        self._dealer = Watched(hub, sock, self._read)
        sock.connect(_url(address, parent.port))

    def put(self, message: object) -> None:
        self._dealer.send(message)

    def close(self) -> None:
        with suppress(zmq.ZMQError):
            self._dealer.socket.disable_monitor()
        self._monitor.close()
        self._dealer.close()

    def _read(self, inbox: Inbox) -> None:
        for frame, *more in self._dealer.messages():
            try:
                inbox.append((self, unpacked(b"" if more else frame.bytes, DOWNS)))
            except ProtocolError as error:
                self._end(inbox, str(error), refused=True)

    def _read_events(self, inbox: Inbox) -> None:
        self._read(inbox)
        for event, _ in self._monitor.messages():
            kind = EVENT.unpack(event.bytes)[0]
            if kind == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._end(inbox, "the key is not valid; copy the cluster's present join file here", refused=True)
            elif kind & BAD_HANDSHAKES:
                self._end(inbox, "the handshake failed, as it does with the join file of another cluster")
            else:
                self._end(inbox, "nothing answers there" if kind == zmq.EVENT_CLOSED else "the connection has closed")

    def _end(self, inbox: Inbox, problem: str, refused: bool = False) -> None:
        if not self.problem:
            self.problem, self.refused = problem, refused
            inbox.append((self, None))
