"""A parent's side of the tree of agents. The controller and every relay run this same code.

A parent with room accepts whoever knocks. A full one sends it on to each of its children in turn, so the tree stays
balanced with nobody holding a map of it.
"""

from collections.abc import Callable, Mapping
from math import inf

from msgspec import Raw

from supple.protocol import frames
from supple.protocol.channel import Channel
from supple.protocol.frames import Ticket, packed
from supple.protocol.hub import Hub, Link

PIECE_BYTES = 8 << 20
KEPT_BLOBS = 64  # by each child
KEPT_BLOB_BYTES = 8 << 20


class Child:
    def __init__(self, link: Link, relay: frames.Endpoint | None, now: float) -> None:
        self.link = link
        self.relay = relay
        self.local = isinstance(link, Channel)  # the kernel tells when it has gone, so it need not beat
        self.heard = now
        self.tickets: set[Ticket] = set()
        self.blobs: dict[bytes, int] = {}  # the sizes of those that it keeps, least recently used first
        self.unsent: list[Raw] = []
        self.unsent_bytes = 0


class Branch:
    def __init__(self, hub: Hub, lease_left: Callable[[], float]) -> None:
        self.shape = frames.Shape()
        self.news: list[tuple[Ticket, Raw]] = []  # these two from below, for the owner to take
        self.gone: list[Ticket] = []
        self.children: dict[Link, Child] = {}
        self._hub = hub
        self._lease_left = lease_left
        self._routes: dict[Ticket, Child] = {}
        self._waiting: set[Child] = set()
        self._redirects = 0
        self._check_at = inf

    def reshape(self, shape: frames.Shape) -> None:
        self.shape, self._check_at = shape, 0.0
        for child in self.children.values():
            self._put(child, shape)

    def hear(self, link: Link, frame: frames.Up | None, now: float) -> None:
        """Take in a frame, or with None, the end of the link."""
        child = self.children.get(link)
        if child is None and frame and frame.knock:
            child = self._admit(link, frame.knock, now)
        if child is None:
            return
        if frame is None:
            self._drop(child)
            return
        child.heard = now
        if frame.beat is not None:
            self._put(child, frames.Renew(frame.beat + self._lease_left()))
        for pair in frame.news:
            if self._routes.setdefault(pair[0], child) is child:
                child.tickets.add(pair[0])
                self.news.append(pair)
        for ticket in child.tickets.intersection(frame.gone):
            child.tickets.remove(ticket)
            del self._routes[ticket]
            self.gone.append(ticket)

    def deliver(self, delivery: frames.Delivery, blobs: Mapping[bytes, bytes]) -> None:
        """Orders for an agent that has gone are dropped; its next Hello shows what it has missed."""
        parts: dict[Child, dict[Ticket, Raw]] = {}
        routes = self._routes
        for ticket, orders in delivery.orders.items():
            if child := routes.get(ticket):
                if child in parts:
                    parts[child][ticket] = orders
                else:
                    parts[child] = {ticket: orders}
        for child, part in parts.items():
            for digest in delivery.blobs:
                self._supply(child, digest, blobs[digest])
            for piece in _pieces(part):
                self._put(child, frames.Delivery(piece, delivery.launch, delivery.blobs, delivery.answered))
            while delivery.blobs and (len(child.blobs) > KEPT_BLOBS or sum(child.blobs.values()) > KEPT_BLOB_BYTES):
                del child.blobs[oldest := next(iter(child.blobs))]
                self._put(child, frames.Blob(oldest, None))

    def expire(self, now: float) -> float:
        """Drop the children that have fallen silent. Returns when to call again."""
        if now >= self._check_at:
            distant, silence = [child for child in self.children.values() if not child.local], self.shape.silence
            for child in distant:
                if now - child.heard > silence:
                    self.refuse(child.link, f"its parent heard nothing from it for {silence:g} s")
            self._check_at = now + self.shape.beat_seconds if distant else inf
        return self._check_at

    def refuse(self, link: Link, reason: str) -> None:
        self._hub.send(link, [frames.Refuse(reason)])
        self._hub.close(link)
        if child := self.children.get(link):
            self._drop(child)

    def flush(self) -> None:
        while self._waiting:
            self._send(self._waiting.pop())

    def _admit(self, link: Link, knock: frames.Knock, now: float) -> Child | None:
        child = Child(link, knock.relay, now)
        if not (child.local or knock.insist) and len(self.children) >= self.shape.fanout:
            distant = [other for other in self.children.values() if not other.local]
            relays = [other.relay for other in distant if other.relay]
            if relays and len(distant) >= self.shape.fanout:
                self._redirects += 1
                self._hub.send(link, [frames.Redirect(relays[self._redirects % len(relays)])])
                self._hub.close(link)
                return None
        self.children[link] = child
        self._check_at = min(self._check_at, now + self.shape.beat_seconds)
        self._put(child, self.shape)
        return child

    def _drop(self, child: Child) -> None:
        del self.children[child.link]
        self._waiting.discard(child)
        for ticket in child.tickets:
            del self._routes[ticket]
        self.gone += child.tickets

    def _supply(self, child: Child, digest: bytes, data: bytes) -> None:
        if child.blobs.pop(digest, None) is None:
            self._put(child, frames.Blob(digest, data))
        child.blobs[digest] = len(data)

    def _put(self, child: Child, item: frames.Down) -> None:
        raw = packed(item)
        if child.unsent_bytes + len(raw) > frames.BATCH_BYTES:
            self._send(child)
        child.unsent.append(raw)
        child.unsent_bytes += len(raw)
        self._waiting.add(child)

    def _send(self, child: Child) -> None:
        if child.unsent:
            self._hub.send(child.link, child.unsent)
            child.unsent, child.unsent_bytes = [], 0


def _pieces(orders: dict[Ticket, Raw]) -> list[dict[Ticket, Raw]]:
    """Each small enough for a frame, which nearly always all of them together are."""
    if len(orders) == 1 or sum(map(len, orders.values())) <= PIECE_BYTES:
        return [orders]
    pairs = list(orders.items())
    return _pieces(dict(pairs[::2])) + _pieces(dict(pairs[1::2]))
