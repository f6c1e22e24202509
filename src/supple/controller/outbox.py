"""The orders of one turn, which go out once the decisions behind them are stored."""

from collections.abc import Iterator, Mapping

from msgspec import Raw, Struct

from supple.protocol.frames import Delivery, Ticket, packed
from supple.protocol.orders import Launch, Order


class Post(Struct):
    """A launch, with each node's packed orders."""

    orders: dict[str, Raw]
    launch: Launch
    blobs: dict[bytes, bytes]


class Outbox:
    def __init__(self) -> None:
        self.posts: list[Post | dict[str, list[Order]]] = []  # in order; the others by node

    @property
    def launches(self) -> list[Launch]:
        return [post.launch for post in self.posts if isinstance(post, Post)]

    @property
    def others(self) -> list[tuple[str, Order]]:
        plain = [post for post in self.posts if isinstance(post, dict)]
        return [(node, order) for post in plain for node, orders in post.items() for order in orders]

    def add(self, node: str, order: Order) -> None:
        if not (self.posts and isinstance(last := self.posts[-1], dict)):
            self.posts.append(last := {})
        last.setdefault(node, []).append(order)

    def empty(self, tickets: Mapping[str, Ticket]) -> Iterator[tuple[Delivery, dict[bytes, bytes]]]:
        """A node that is away is left out; its next Hello shows what it has missed."""
        posts, self.posts = self.posts, []
        for post in posts:
            if isinstance(post, Post):
                orders = {tickets[name]: each for name, each in post.orders.items() if name in tickets}
                yield Delivery(orders, packed(post.launch), list(post.blobs), post.launch.announce), post.blobs
            else:
                yield Delivery({tickets[name]: packed(each) for name, each in post.items() if name in tickets}), {}
