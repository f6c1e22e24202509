"""Nodes, what is free on them, and how much of a request fits there."""

from collections.abc import Iterable
from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.request import Request


@mypyc_attr(acyclic=True)
class Resources:
    """An amount on one node. Never changed in place, so that plans can share it.

    Only a node with GPUs of several types counts them by type. In a plan those counts are lower bounds, since a
    job that names no type could come to hold any.
    """

    __slots__ = ("by_type", "cpus", "gpus", "memory")

    def __init__(self, cpus: int, memory: int, gpus: int, by_type: dict[str, int] | None) -> None:
        self.cpus = cpus
        self.memory = memory
        self.gpus = gpus
        self.by_type = by_type

    def after(self, request: Request, held: int, units: int) -> "Resources":
        """What is left when a job that holds `held` units on this node holds `units` instead."""
        gpus, by_type = request.gpus_for(held) - request.gpus_for(units), self.by_type
        if by_type is not None and gpus:
            by_type = {name: count + gpus * (request.gpu_type in ("", name)) for name, count in by_type.items()}
        return Resources(
            self.cpus + held * request.cpus - units * request.cpus,
            self.memory + request.memory_for(held) - request.memory_for(units),
            self.gpus + gpus,
            by_type,
        )

    def within(self, other: "Resources") -> "Resources":
        by_type = self.by_type
        if by_type is not None and other.by_type is not None:
            by_type = {name: min(count, other.by_type[name]) for name, count in by_type.items()}
        return Resources(
            min(self.cpus, other.cpus), min(self.memory, other.memory), min(self.gpus, other.gpus), by_type
        )

    def without_cpus(self, cpus: int) -> "Resources":
        return Resources(self.cpus - cpus, self.memory, self.gpus, self.by_type)

    def with_types(self, by_type: dict[str, int] | None) -> "Resources":
        return Resources(self.cpus, self.memory, self.gpus, by_type)

    def gpus_of(self, gpu_type: str) -> int:
        """On a node that has the type. An empty one stands for any."""
        return self.by_type.get(gpu_type, 0) if self.by_type is not None and gpu_type else self.gpus

    @property
    def overdrawn(self) -> bool:
        return self.cpus < 0 or self.memory < 0 or self.gpus < 0


class Node:
    __slots__ = (
        "all_features",
        "drained",
        "fault",
        "features",
        "free",
        "free_gpus",
        "gpu_types",
        "gpus",
        "name",
        "near_cpus",
        "network",
        "outages",
        "position",
        "total",
        "up",
    )

    def __init__(self, name: str, cpus: int, memory: int, gpus: list[str], network: int = 0) -> None:
        self.name = name
        self.network = network  # no job spans two
        self.position = 0  # among the machine's
        self.total = self.free = Resources(cpus, memory, len(gpus), None)
        self.gpus = gpus
        self.free_gpus = list(gpus)
        self.up = False
        self.drained: str | None = None  # the operator's reason
        self.gpu_types = [""] * len(gpus)  # in the order of `gpus`; empty where it is not known
        self.near_cpus = 0  # that each GPU is sure to have in its own NUMA domain
        self.features = self.all_features = frozenset[str]()  # those that work now, and those that would
        self.outages: dict[str, str] = {}  # the failure behind each feature that does not
        self.fault = ""  # the failure that keeps it out of service

    @property
    def usable(self) -> bool:
        return self.up and self.drained is None and not self.fault

    @property
    def busy(self) -> bool:
        return self.free.cpus < self.total.cpus

    @property
    def mixed(self) -> bool:
        """Whether its GPUs are of several types."""
        return self.total.by_type is not None

    def count_types(self, gpus: list[str]) -> dict[str, int]:
        counts = dict.fromkeys(self.gpu_types, 0)
        for gpu, name in zip(self.gpus, self.gpu_types, strict=True):
            counts[name] += gpu in gpus
        return counts

    def set_gpu_types(self, gpu_types: list[str]) -> None:
        self.gpu_types = gpu_types
        self.total = self.total.with_types(self.count_types(self.gpus) if len(set(gpu_types)) > 1 else None)
        self.recount()

    def recount(self) -> None:
        """Call after a change to the free GPUs of a mixed node."""
        self.free = self.free.with_types(self.count_types(self.free_gpus) if self.mixed else None)

    def equip_like(self, other: "Node") -> None:
        self.features, self.all_features, self.outages = other.features, other.all_features, other.outages
        self.near_cpus, self.fault = other.near_cpus, other.fault
        if self.gpus:
            known = dict(zip(other.gpus, other.gpu_types, strict=True))
            self.set_gpu_types([known.get(gpu, "") for gpu in self.gpus])

    def offered_gpus(self, gpu_type: str) -> list[str]:
        """The free ones that a job may take, in order. Without a type, it takes that of which most are free."""
        counts = self.free.by_type
        if counts is None:
            return self.free_gpus
        offered: list[str] = []
        for wanted in [gpu_type] if gpu_type else sorted(counts, key=counts.__getitem__, reverse=True):
            for gpu, name in zip(self.gpus, self.gpu_types, strict=True):
                if name == wanted and gpu in self.free_gpus:
                    offered.append(gpu)
        return offered


Layout = dict[Node, int]  # units on each node, in rank order
NOWHERE: Final[Layout] = {}


def size_of(layout: Layout) -> int:
    return sum(units for units in layout.values())


def room(request: Request, node: Node, free: Resources, held: int) -> int:
    """How many more units fit into `free`, for a job that holds `held` on this node."""
    if request.selective and not _suits(request, node):
        return 0
    units = min(free.cpus // request.cpus, request.units_per_node - held)
    if request.memory or request.node_memory:
        units = _bounded(units, free.memory - (0 if held else request.node_memory), request.memory)
    if request.gpus or request.node_gpus:
        units = _bounded(units, free.gpus_of(request.gpu_type) - (0 if held else request.node_gpus), request.gpus)
        if request.near and (lacking := request.cpus - node.near_cpus * request.gpus) > 0:
            units = min(units, node.near_cpus * request.node_gpus // lacking - held)
    return max(units, 0)


def _suits(request: Request, node: Node) -> bool:
    if (request.only and node.name not in request.only) or node.name in request.exclude:
        return False
    if request.gpu_type and request.gpu_type not in node.gpu_types:
        return False
    return request.constraint is None or request.constraint.met_by(node.features)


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
    """After a change to its nodes, its totals and the order of `nodes` are out of date until `refresh`."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.open: dict[Node, None] = {}  # usable nodes with a free CPU, as an ordered set
        self.free_cpus = 0  # on those
        self.free_gpus = 0  # on all usable nodes
        self.cpus = 0
        self.memory = 0
        self.version = 0  # changes whenever a node may have left service
        self.pooled = False  # they are on one network, so a plain job needs only a count of CPUs
        self.mixed = False  # some node has GPUs of several types
        self.stale = True  # set it after a node comes, goes or changes its state
        self._sorted = True
        self._when_empty: dict[object, int] = {}  # the units that the usable nodes hold, by shape

    def put(self, node: Node) -> None:
        """Nodes stay in the order of their names, n2 before n10, whichever joined first."""
        self._sorted = self._sorted and node.name in self.nodes
        self.nodes[node.name] = node
        self.stale = True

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
        if not self.stale:
            return
        if not self._sorted:
            self.nodes = {name: self.nodes[name] for name in sorted(self.nodes, key=_natural)}
        self.stale, self._sorted = False, True
        self.open = {node: None for node in self.nodes.values() if node.usable and node.free.cpus}
        self.free_cpus = sum(node.free.cpus for node in self.open)
        self.cpus = sum(node.total.cpus for node in self.nodes.values() if node.usable)
        self.memory = sum(node.total.memory for node in self.nodes.values() if node.usable)
        self.free_gpus = sum(node.free.gpus for node in self.nodes.values() if node.usable)
        self.version += 1
        self.pooled = len({node.network for node in self.nodes.values()}) == 1
        self.mixed = any(node.mixed for node in self.nodes.values())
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
