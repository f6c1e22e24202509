"""The orders of one turn, which go out once the decisions behind them are stored."""

from collections.abc import Iterator, Mapping

from msgspec import Raw

from supple.protocol.frames import NOTHING, Delivery, Ticket, packed
from supple.protocol.orders import Launch, Order


class Post:
    """Orders by node, and the launch that they refer to, if any."""

    def __init__(self, orders: dict[str, list[Order]], launch: Launch | None, blobs: dict[bytes, bytes]) -> None:
        self.orders = orders
        self.launch = launch
        self.blobs = blobs

    def delivery(self, tickets: Mapping[str, Ticket]) -> Delivery:
        """A node that is away is left out; its next Hello shows what it has missed."""
        orders: dict[Ticket, Raw] = {
            tickets[name]: packed(each) for name, each in self.orders.items() if name in tickets
        }
        if self.launch is None:
            return Delivery(orders, NOTHING)
        return Delivery(orders, packed(self.launch), list(self.blobs), answered=self.launch.announce)


class Outbox:
    def __init__(self) -> None:
        self.posts: list[Post] = []

    def add(self, node: str, order: Order) -> None:
        if not self.posts or self.posts[-1].launch:
            self.posts.append(Post({}, None, {}))
        self.posts[-1].orders.setdefault(node, []).append(order)

    def __iter__(self) -> Iterator[tuple[str, Order]]:
        return ((node, order) for post in self.posts for node, orders in post.orders.items() for order in orders)
