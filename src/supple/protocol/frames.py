"""What passes between a parent and a child in the tree of agents.

An agent draws a random ticket for each link that it makes, and is addressed by it. So a relay needs to know nothing
of nodes, and whatever is still under way on an older link can be told from the new.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

Ticket = int
NOTHING = Raw(b"\xc0")
BATCH_BYTES = 1 << 20  # a frame is closed once it holds this much
MISSED_BEATS = 3


class Endpoint(Struct, array_like=True):
    name: str
    host: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    key: str  # the public key of whoever listens there


class Knock(Struct, array_like=True):
    relay: Endpoint | None  # where it takes children of its own
    insist: bool  # it could not reach the relays that it was sent to


class Up(Struct, tag=True, omit_defaults=True):
    news: list[tuple[Ticket, Raw]] = []  # each one of News, which only the controller reads
    gone: list[Ticket] = []
    knock: Knock | None = None  # in the first frame
    beat: float | None = None  # the child's clock


class Down(Struct, tag=True, array_like=True, gc=False):
    pass


class Shape(Down):
    """Accepts a child, and tells it how to treat its own."""

    fanout: Annotated[int, Meta(ge=1)] = 32
    beat_seconds: Annotated[float, Meta(gt=0, le=60)] = 5.0
    keys: list[str] = []  # the public keys of the join files that are valid

    @property
    def silence(self) -> float:
        """After this long without a word, a link is taken for broken."""
        return max(MISSED_BEATS * self.beat_seconds, 1.0)


class Redirect(Down):
    relay: Endpoint


class Refuse(Down):
    reason: str


class Renew(Down):
    """Answers a beat. The child's lease lasts until this time on its own clock."""

    until: float


class Blob(Down):
    """A script or an environment, which the child keeps until it comes again without data."""

    digest: bytes
    data: bytes | None


class Delivery(Down):
    orders: dict[Ticket, Raw]  # each a list of orders
    launch: Raw = NOTHING  # the Launch that they refer to
    blobs: list[bytes] = []  # the digests that it refers to
    answered: bool = False  # each agent will soon report, so a relay does well to wait for them all


UPS = msgspec.msgpack.Decoder(Up)
DOWNS = msgspec.msgpack.Decoder(list[Shape | Redirect | Refuse | Renew | Blob | Delivery])
_encode = msgspec.msgpack.Encoder().encode


def packed(value: object) -> Raw:
    return Raw(_encode(value))
