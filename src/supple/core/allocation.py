"""What a running job holds. It grows at the end and shrinks from the end, so rank 0 never moves."""

from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.machine import Layout, Machine, Node
from supple.core.request import Request

NO_GPUS: Final[list[str]] = []


@mypyc_attr(acyclic=True)
class Block:
    """Units with consecutive ranks on one node, and their GPUs in the same order."""

    __slots__ = ("gpus", "node", "rank", "units")

    def __init__(self, node: Node, rank: int, units: int, gpus: list[str]) -> None:
        self.node = node
        self.rank = rank
        self.units = units
        self.gpus = gpus


@mypyc_attr(acyclic=True)
class Allocation:
    __slots__ = ("_sound_at", "blocks", "held", "node_gpus", "request", "size")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.size = 0
        self.blocks: list[Block] = []
        self.held: Layout = {}
        self.node_gpus: dict[Node, list[str]] = {}
        self._sound_at = -1  # the version of the machine in which all its nodes are known to be usable

    def layout(self, size: int) -> Layout:
        """Where its first `size` units are. The caller must not change the result."""
        if size >= self.size:
            return self.held
        layout: Layout = {}
        for block in self.blocks:
            if size <= 0:
                break
            layout[block.node] = layout.get(block.node, 0) + min(block.units, size)
            size -= block.units
        return layout

    def ranks(self, size: int) -> dict[int, Node]:
        """The node of each of its first `size` units."""
        ranks: dict[int, Node] = {}
        for block in self.blocks:
            for rank in range(block.rank, block.rank + min(block.units, size - len(ranks))):
                ranks[rank] = block.node
        return ranks

    def usable(self, machine: Machine, size: int) -> int:
        """How many of its first `size` units lie on nodes that other jobs could use."""
        if self._sound_at == machine.version:
            return size
        if all(node.usable for node in self.held):
            self._sound_at = machine.version
        units = 0
        for block in self.blocks:
            if block.node.usable:
                units += max(min(block.units, size), 0)
            size -= block.units
        return units

    def last_units(self, size: int) -> int:
        """How many of its first `size` units lie together at their end."""
        for block in self.blocks:
            if size <= block.units:
                break
            size -= block.units
        return size

    def gpu_count(self, size: int) -> int:
        """Of its first `size` units."""
        return size * self.request.gpus + (len(self.layout(size)) * self.request.node_gpus if self.node_gpus else 0)

    def gpus_on(self, node: Node, first: int, last: int) -> list[str]:
        """The GPUs that the ranks from `first` up to `last` may use on a node."""
        gpus = list(self.node_gpus.get(node, ()))
        each = self.request.gpus
        for block in self.blocks:
            if each and block.node is node:
                gpus += block.gpus[max(first - block.rank, 0) * each : max(last - block.rank, 0) * each]
        return gpus

    def gpus_within(self, node: Node, size: int) -> list[str]:
        """Those that its first `size` units hold on a node."""
        gpus: list[str] = []
        for block in self.blocks:
            if size > 0 and block.node is node:
                gpus += block.gpus[: size * self.request.gpus] + ([] if gpus else self.node_gpus.get(node, []))
            size -= block.units
        return gpus

    def grow(self, machine: Machine, layout: Layout) -> None:
        request = self.request
        if not self.size:  # it starts on usable nodes only
            self._sound_at = machine.version
        for node, units in layout.items():
            rank = self.blocks[-1].rank + self.blocks[-1].units if self.blocks else 0
            own = shared = NO_GPUS
            if request.gpus or request.node_gpus:
                offered = node.offered_gpus(request.gpu_type)
                shared = offered[: 0 if node in self.held else request.node_gpus]
                own = offered[len(shared) : len(shared) + units * request.gpus]
            self.add(machine, Block(node, rank, units, own), shared)

    def add(self, machine: Machine, block: Block, node_gpus: list[str]) -> None:
        node = block.node
        if node_gpus:
            self.node_gpus[node] = node_gpus
        if block.gpus or node_gpus:
            node.free_gpus = [gpu for gpu in node.free_gpus if gpu not in block.gpus and gpu not in node_gpus]
        self.blocks.append(block)
        self._hold(machine, node, block.units)
        if node.mixed:
            node.recount()

    def shrink(self, machine: Machine, size: int) -> None:
        while self.size > size:
            block = self.blocks[-1]
            self._cut(machine, len(self.blocks) - 1, max(block.units - (self.size - size), 0), block.units)

    def drop(self, machine: Machine, rank: int) -> None:
        for position, block in enumerate(self.blocks):
            if block.rank <= rank < block.rank + block.units:
                self._cut(machine, position, rank - block.rank, rank - block.rank + 1)
                return

    def _cut(self, machine: Machine, position: int, first: int, last: int) -> None:
        """Free the units from `first` up to `last` of one block."""
        block = self.blocks[position]
        node, each = block.node, self.request.gpus
        self.blocks.pop(position)
        if last < block.units:
            self.blocks.insert(position, Block(node, block.rank + last, block.units - last, block.gpus[last * each :]))
        if first:
            self.blocks.insert(position, Block(node, block.rank, first, block.gpus[: first * each]))
        self._hold(machine, node, first - last)
        if each or self.node_gpus:
            freed = block.gpus[first * each : last * each] + ([] if node in self.held else self.node_gpus.pop(node, []))
            node.free_gpus = [gpu for gpu in node.gpus if gpu in freed or gpu in node.free_gpus]
            if node.mixed:
                node.recount()

    def _hold(self, machine: Machine, node: Node, more: int) -> None:
        held = self.held.get(node, 0)
        machine.set_free(node, node.free.after(self.request, held, held + more))
        self.size += more
        if held + more:
            self.held[node] = held + more
        else:
            del self.held[node]
