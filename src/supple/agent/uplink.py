"""An agent's place in the tree: its link to a parent, and the children that it relays for.

One that loses its parent lets its children go, and all of them ask the controller for a place again. So a lease is
only ever renewed along a path by which the controller has the node as up.
"""

import logging
import random
import time
from collections.abc import Mapping, Sequence
from math import inf
from typing import Protocol

import msgspec
from msgspec import Raw

from supple.agent.lease import Lease
from supple.agent.merger import Merger
from supple.core.errors import SuppleError
from supple.formats.text import printable
from supple.protocol import frames
from supple.protocol.branch import Branch
from supple.protocol.channel import ProtocolError, decoded
from supple.protocol.frames import Ticket, packed
from supple.protocol.hub import Hub, Link
from supple.protocol.orders import AnyOrder, Dismiss, Launch, News, Order, Rules

log = logging.getLogger(__name__)

ORDERS = msgspec.msgpack.Decoder(list[AnyOrder])
LAUNCHES = msgspec.msgpack.Decoder(Launch | None)
FIRST_RETRY_SECONDS = 0.05
LAST_RETRY_SECONDS = 2.0
RELAYS_TRIED = 2  # before it insists on the controller itself


class Way(Protocol):
    """How an agent reaches its parent."""

    distant: bool  # so that silence may be a broken network, and only a parent can renew the lease
    endpoint: frames.Endpoint | None

    def dial(self, relay: frames.Endpoint | None) -> Link: ...

    def admit(self, keys: list[str]) -> Sequence[Link]: ...


class Owner(Protocol):
    def greet(self, parent: str) -> list[News]: ...

    def obey(self, order: Order, launch: Launch | None, blobs: Mapping[bytes, bytes]) -> None: ...

    def detached(self, problem: str, refused: bool) -> None: ...


class Uplink:
    def __init__(self, hub: Hub, way: Way, lease: Lease, owner: Owner, lease_seconds: float) -> None:
        self.welcomed = False  # the controller has this node as up, by the present link
        self._hub, self._way, self._lease, self._owner = hub, way, lease, owner
        self._lease_seconds = lease_seconds
        # A suspended node's lease must run on. One on the controller's machine sleeps when the controller does.
        self._clock = time.CLOCK_BOOTTIME if way.distant else time.CLOCK_MONOTONIC
        self._branch = Branch(hub, lease.left)
        self._link: Link | None = None
        self._parent: frames.Endpoint | None = None  # None for the controller
        self._attached = False  # the parent has accepted it
        self._ticket: Ticket = 0
        self._blobs: dict[bytes, bytes] = {}
        self._merger = Merger()
        self._dial_at = self._dialled = self._heard = self._beat_at = 0.0
        self._retry, self._relays_failed, self._problem = FIRST_RETRY_SECONDS, 0, ""

    def tell(self, news: News) -> None:
        """Without a link it is dropped, and the next greeting makes up for it."""
        if self._link:
            self._branch.news.append((self._ticket, packed(news)))

    def hear(self, link: Link, message: list[frames.Down] | frames.Up | None, now: float) -> None:
        if link is self._link:
            self._hear_parent(link, message, now)
        elif isinstance(message, list):
            return  # from a link that has just been given up
        elif self._attached or message is None:
            self._branch.hear(link, message, now)
        else:
            self._branch.refuse(link, "that relay has lost its own parent")

    def tend(self, now: float) -> float:
        """Send what is waiting, and keep the link alive. Returns when to call again."""
        if self._link and self._way.distant and now - self._heard > self._branch.shape.silence:
            self._detach(f"it has been silent for {self._branch.shape.silence:g} s", now)
        if self._link is None and now >= self._dial_at:
            self._dial(None, now)
        if self._link is None:
            return self._dial_at
        if now >= self._beat_at:
            self._beat(self._link, now)
        check_at = self._branch.expire(now)
        self._branch.flush()
        return min(self._send_news(self._link, now), self._beat_at, check_at)

    def _dial(self, parent: frames.Endpoint | None, now: float) -> None:
        self._parent, self._heard, self._dialled = parent, now, time.clock_gettime(self._clock)
        try:
            self._link = self._way.dial(parent)
        except (OSError, SuppleError) as error:
            self._renew_alone()
            self._detach(getattr(error, "strerror", None) or str(error), now)
            return
        self._ticket, self._beat_at = random.getrandbits(63), now + min(self._branch.shape.beat_seconds, 1.0)
        knock = frames.Knock(self._way.endpoint, insist=self._relays_failed >= RELAYS_TRIED)
        hello, *rest = self._owner.greet(parent.name if parent else "")
        self._hub.send(self._link, frames.Up([(self._ticket, packed(hello))], knock=knock))
        for news in rest:
            self.tell(news)

    def _close(self) -> None:
        for child in list(self._branch.children):
            self._branch.refuse(child, "it has lost its own parent")
        if self._link:
            self._hub.close(self._link)
        self._link, self._attached, self.welcomed = None, False, False
        self._branch.news, self._branch.gone, self._blobs, self._merger = [], [], {}, Merger()

    def _detach(self, problem: str, now: float, refused: bool = False) -> None:
        self._relays_failed += bool(self._parent and not self._attached)
        whom = f"the relay {self._parent.name}" if self._parent else "the controller"
        problem = printable(f"no link to {whom}: {problem}")
        self._close()
        self._dial_at = now + self._retry * random.uniform(0.5, 1.0)
        if self._way.distant:
            self._retry = min(self._retry * 2, LAST_RETRY_SECONDS, self._branch.shape.beat_seconds)
        self._owner.detached(problem, refused and not self._parent)
        if problem != self._problem:
            log.warning("%s; trying again", problem)
        self._problem = problem

    def _hear_parent(self, link: Link, items: object, now: float) -> None:
        if not isinstance(items, list):
            self._detach(getattr(link, "problem", "the connection has closed"), now, getattr(link, "refused", False))
            return
        self._heard = now
        try:
            for item in items:
                if link is self._link:
                    self._take(item, now)
        except ProtocolError as error:
            self._detach(str(error), now)

    def _take(self, item: frames.Down, now: float) -> None:
        match item:
            case frames.Delivery():
                self._deliver(item, now)
            case frames.Blob(digest, None):
                self._blobs.pop(digest, None)
            case frames.Blob(digest, bytes(data)):
                self._blobs[digest] = data
            case frames.Renew() if self.welcomed:
                self._renew(item.until)
            case frames.Shape():
                self._attached, self._beat_at = True, min(self._beat_at, now + item.beat_seconds)
                self._branch.reshape(item)
                for child in self._way.admit(item.keys):
                    self._branch.refuse(child, "its join file has been revoked")
            case frames.Redirect():
                self._close()
                self._dial(item.relay, now)
            case frames.Refuse():
                self._detach(item.reason, now)

    def _deliver(self, delivery: frames.Delivery, now: float) -> None:
        if not all(digest in self._blobs for digest in delivery.blobs):
            raise ProtocolError("it sent a launch without its script or environment")
        own = delivery.orders.pop(self._ticket, None)
        if delivery.orders:
            self._branch.deliver(delivery, self._blobs)
            if delivery.answered and len(delivery.orders) + (own is not None) > 1:
                self._merger.expect([*delivery.orders, *([] if own is None else [self._ticket])], now)
                self._branch.flush()  # the others start while this node does
        if own is not None:
            self._obey(own, delivery.launch, now)

    def _obey(self, orders: Raw, packed_launch: Raw, now: float) -> None:
        launch = decoded(LAUNCHES, packed_launch)
        for order in decoded(ORDERS, orders):
            if isinstance(order, Dismiss):
                self._parent = None  # the reason is the controller's, whoever relays it
                self._detach(order.reason, now, refused=True)
                return
            if isinstance(order, Rules):
                self._welcome(order)
            self._owner.obey(order, launch, self._blobs)

    def _welcome(self, rules: Rules) -> None:
        if not self.welcomed:
            log.info("joined%s", f", through {printable(self._parent.name)}" if self._parent else "")
        self.welcomed, self._lease_seconds = True, rules.lease_seconds
        self._retry, self._relays_failed, self._problem = FIRST_RETRY_SECONDS, 0, ""
        self._renew(self._dialled + rules.lease_seconds)
        self._beat_at = min(self._beat_at, self._heard + rules.lease_seconds / 10)

    def _renew(self, until: float) -> None:
        """Counted from when this node asked, so an answer that was held up on its way cannot lengthen it."""
        now = time.clock_gettime(self._clock)
        self._lease.set(self._clock, min(max(until, now + self._lease.left()), now + self._lease_seconds))

    def _renew_alone(self) -> None:
        """On its own machine a controller is either connected or dead, and then starts nothing."""
        if not self._way.distant:
            self._renew(inf)

    def _beat(self, link: Link, now: float) -> None:
        self._renew_alone()
        self._beat_at = now + min(self._branch.shape.beat_seconds, self._lease_seconds / 10)
        if self._way.distant:
            self._hub.send(link, frames.Up(beat=time.clock_gettime(self._clock)))

    def _send_news(self, link: Link, now: float) -> float:
        branch = self._branch
        if not (branch.news or branch.gone):
            return inf
        if not branch.gone and (until := self._merger.hold(branch.news, now)) > now:
            return until
        frame, size = frames.Up([]), 0
        for pair in branch.news:
            if frame.news and size + len(pair[1]) > frames.BATCH_BYTES:
                self._hub.send(link, frame)
                frame, size = frames.Up([]), 0
            frame.news.append(pair)
            size += len(pair[1])
        frame.gone = branch.gone
        self._hub.send(link, frame)
        branch.news, branch.gone = [], []
        self._merger.sent()
        return inf
