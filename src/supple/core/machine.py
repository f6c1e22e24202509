"""Nodes, what is free on them, and how much of a request fits there."""

from collections.abc import Iterable
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.request import Request


@mypyc_attr(acyclic=True)
class Resources:
    """An amount on one node. Never changed in place, so that plans can share it."""

    __slots__ = ("cpus", "gpus", "memory")

    def __init__(self, cpus: int, memory: int, gpus: int) -> None:
        self.cpus = cpus
        self.memory = memory
        self.gpus = gpus

    def after(self, request: Request, held: int, units: int) -> "Resources":
        """What is left when a job that holds `held` units on this node holds `units` instead."""
        return Resources(
            self.cpus + held * request.cpus - units * request.cpus,
            self.memory + request.memory_for(held) - request.memory_for(units),
            self.gpus + request.gpus_for(held) - request.gpus_for(units),
        )

    def within(self, other: "Resources") -> "Resources":
        return Resources(min(self.cpus, other.cpus), min(self.memory, other.memory), min(self.gpus, other.gpus))

    @property
    def overdrawn(self) -> bool:
        return self.cpus < 0 or self.memory < 0 or self.gpus < 0


class Node:
    __slots__ = ("drained", "free", "free_gpus", "gpus", "name", "network", "position", "total", "up")

    def __init__(self, name: str, cpus: int, memory: int, gpus: list[str], network: int = 0) -> None:
        self.name = name
        self.network = network  # no job spans two
        self.position = 0  # among the machine's
        self.total = self.free = Resources(cpus, memory, len(gpus))
        self.gpus = gpus
        self.free_gpus = list(gpus)
        self.up = False
        self.drained: str | None = None  # the operator's reason

    @property
    def usable(self) -> bool:
        return self.up and self.drained is None

    @property
    def busy(self) -> bool:
        return self.free.cpus < self.total.cpus


Layout = dict[Node, int]  # units on each node, in rank order
NOWHERE: Final[Layout] = {}


def size_of(layout: Layout) -> int:
    return sum(units for units in layout.values())


def room(request: Request, node: Node, free: Resources, held: int) -> int:
    """How many more units fit into `free`, for a job that holds `held` on this node."""
    if request.names_nodes and ((request.only and node.name not in request.only) or node.name in request.exclude):
        return 0
    units = min(free.cpus // request.cpus, request.units_per_node - held)
    if request.memory or request.node_memory:
        units = _bounded(units, free.memory - (0 if held else request.node_memory), request.memory)
    if request.gpus or request.node_gpus:
        units = _bounded(units, free.gpus - (0 if held else request.node_gpus), request.gpus)
    return max(units, 0)


def _bounded(units: int, available: int, per_unit: int) -> int:
    if available < 0:
        return 0
    return min(units, available // per_unit) if per_unit else units


def best_rooms(request: Request, rooms: Layout, held: Layout) -> Layout:
    """The nodes that a job may use together: its own first, then the roomiest."""
    networks = {node.network for node in held or rooms}
    if len(networks) == 1 and not held:
        return _roomiest(request, rooms, held)
    parts = [{node: units for node, units in rooms.items() if node.network == network} for network in sorted(networks)]
    return max([_roomiest(request, part, held) for part in parts], key=size_of, default={})


def _roomiest(request: Request, rooms: Layout, held: Layout) -> Layout:
    chosen = {node: rooms[node] for node in held if node in rooms}
    others = sorted((node for node in rooms if node not in held), key=rooms.__getitem__, reverse=True)
    if not held and len(others) < request.min_nodes:
        return {}
    for node in others[: max(request.max_nodes - len(held), 0)]:
        chosen[node] = rooms[node]
    return chosen


def units_when_empty(request: Request, nodes: Iterable[Node]) -> int:
    rooms = {node: units for node in nodes if (units := room(request, node, node.total, 0))}
    return size_of(best_rooms(request, rooms, {}))


def _natural(name: str) -> tuple[str, int, str]:
    return name.rstrip("0123456789"), len(name), name


class Machine:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.open: dict[Node, None] = {}  # usable nodes with a free CPU, as an ordered set
        self.free_cpus = 0  # on those
        self.free_gpus = 0  # on all usable nodes
        self.cpus = 0
        self.memory = 0
        self.version = 0  # changes whenever a node may have left service
        self.pooled = False  # they are on one network, so a plain job needs only a count of CPUs
        self._when_empty: dict[object, int] = {}  # the units that the usable nodes hold, by shape

    def put(self, node: Node) -> None:
        """Nodes stay in the order of their names, n2 before n10, whichever joined first."""
        known = node.name in self.nodes
        self.nodes[node.name] = node
        if not known:
            self.nodes = {name: self.nodes[name] for name in sorted(self.nodes, key=_natural)}

    def set_free(self, node: Node, free: Resources) -> None:
        if node.usable:
            self.free_cpus += free.cpus - node.free.cpus
            self.free_gpus += free.gpus - node.free.gpus
            if free.cpus:
                self.open[node] = None
            else:
                self.open.pop(node, None)
        node.free = free

    def refresh(self) -> None:
        """Call after a node comes, goes or changes its state."""
        self.open = {node: None for node in self.nodes.values() if node.usable and node.free.cpus}
        self.free_cpus = sum(node.free.cpus for node in self.open)
        self.cpus = sum(node.total.cpus for node in self.nodes.values() if node.usable)
        self.memory = sum(node.total.memory for node in self.nodes.values() if node.usable)
        self.free_gpus = sum(node.free.gpus for node in self.nodes.values() if node.usable)
        self.version += 1
        self.pooled = len({node.network for node in self.nodes.values()}) == 1
        self._when_empty.clear()
        for position, node in enumerate(self.nodes.values()):
            node.position = position

    def usable_for(self, request: Request) -> bool:
        """Whether the usable nodes could hold the job if they were empty."""
        if request.plain and self.pooled:
            return request.smallest <= self.cpus
        units = self._when_empty.get(request.shape)
        if units is None:
            if len(self._when_empty) > 10_000:
                self._when_empty.clear()
            usable = [node for node in self.nodes.values() if node.usable]
            units = self._when_empty[request.shape] = units_when_empty(request, usable)
        return units >= request.smallest
