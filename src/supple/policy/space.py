from typing import Final

from mypy_extensions import mypyc_attr

from supple.core.allocation import Allocation
from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout, Machine, Node, Resources, best_rooms, room, size_of
from supple.core.queue import ANY
from supple.core.request import Request
from supple.core.spec import MAX_SIZE

CHOICE: Final = 256  # on a large machine with much room, placement looks at so many more units than it needs


@mypyc_attr(acyclic=True)
class Space:
    """What would be free on the usable nodes after some changes. It copies only the nodes it changes.

    An amount is negative where more has been promised than is free yet. CPUs that are promised on no node in
    particular are missing from `cpus` alone.
    """

    __slots__ = ("_bounds", "_giving", "_to_least", "changed", "cpus", "machine", "withheld")

    def __init__(self, machine: Machine, withheld: dict[Node, int]) -> None:
        self.machine = machine
        self.withheld = withheld  # CPUs that must stay free of the job in hand
        self.changed: dict[Node, Resources] = {}
        self.cpus = machine.free_cpus
        self._giving: dict[Job, Run] | None = None
        self._to_least = False
        self._bounds: dict[Space | None, dict[object, int]] = {}  # by fence and shape, what searches have found

    def expect(self, cpus: int, giving: dict[Job, Run], to_least: bool) -> None:
        """These jobs will free so many CPUs. Where is worked out only if that comes to matter."""
        self.cpus += cpus
        self._giving, self._to_least = giving, to_least

    def copy(self) -> "Space":
        self._locate()
        space = Space(self.machine, self.withheld)
        space.changed = self.changed.copy()
        space.cpus = self.cpus
        return space

    def free(self, node: Node) -> Resources:
        self._locate()
        return self.changed.get(node) or node.free

    @property
    def gpus(self) -> int:
        self._locate()
        return self.machine.free_gpus + sum([free.gpus - node.free.gpus for node, free in self.changed.items()])

    def move(self, request: Request, old: Layout, new: Layout) -> None:
        """Let a job that holds `old` hold `new` instead."""
        for node, units in new.items():
            self._set(request, node, old.get(node, 0), units)
        for node, held in old.items():
            if node not in new:
                self._set(request, node, held, 0)

    def resize(self, allocation: Allocation, old: int, new: int) -> None:
        """Let a running job hold its first `new` units instead of its first `old`. Which GPUs those have is known."""
        request, layout = allocation.request, allocation.layout
        if not (self.machine.mixed and request.gpus_for(1)):
            self.move(request, layout(old), layout(new))
            return
        before = {node: (self.changed.get(node) or node.free).by_type for node in layout(max(old, new))}
        self.move(request, layout(old), layout(new))
        for node, by_type in before.items():
            if by_type is not None and node in self.changed:
                held = node.count_types(allocation.gpus_within(node, old))
                holds = node.count_types(allocation.gpus_within(node, new))
                left = {name: count + held[name] - holds[name] for name, count in by_type.items()}
                self.changed[node] = self.changed[node].with_types(left)

    def guard(self, node: Node, gpu_type: str) -> None:
        """Leave to jobs that name no type only as many GPUs as could all be of this one."""
        free = self.free(node)
        self.changed[node] = Resources(free.cpus, free.memory, min(free.gpus, free.gpus_of(gpu_type)), free.by_type)

    def counts(self, request: Request, fence: "Fence | None") -> bool:
        """Whether any CPUs will do for the job."""
        return request.plain and self.machine.pooled and not self.withheld and not (fence and fence.space)

    def capacity(self, request: Request, enough: int, held: Layout, fence: "Fence | None") -> int:
        """How many further units fit, up to `enough`. Fewer than a job can start with may be given as 0."""
        enough = within(fence, request, min(enough, self.cpus // request.cpus))
        if enough <= 0 or self.counts(request, fence):
            return max(enough, 0)
        inside, bounded = fence.space if fence else None, not self.withheld and _is_like_a_newcomer(request, held)
        bounds = self._bounds.setdefault(inside, {})
        if bounded and bounds.get(request.shape, enough) < (1 if held else min(request.smallest, enough)):
            return 0
        spreads = self._spreads(request)
        rooms = self.search(request, held, inside, enough, enough if spreads else ANY)
        total = size_of(rooms)
        if bounded and total < enough:
            bounds[request.shape] = size_of(self.search(request, NOWHERE, inside, ANY, ANY)) if held else total
        return min(enough, total if spreads or not total else size_of(best_rooms(request, rooms, held)))

    def rooms(self, request: Request, enough: int, held: Layout, fence: "Fence | None") -> Layout:
        """Room for further units on the nodes that the job may use together, inside the fence too if there is one."""
        spreads = self._spreads(request)
        ample = enough + CHOICE if spreads and len(self.machine.open) > CHOICE else ANY
        rooms = self.search(request, held, fence.space if fence else None, enough, ample)
        return rooms if len(rooms) == 1 and request.min_nodes == 1 and not held else best_rooms(request, rooms, held)

    def steady_rooms(self, request: Request) -> Layout:
        """The same for the same amounts, in whatever order they came to be free."""
        rooms = self.search(request, NOWHERE, None, ANY, ANY)
        return best_rooms(request, {node: rooms[node] for node in sorted(rooms, key=_position)}, {})

    def room_on(self, request: Request, node: Node, held: int, fence: "Space | None") -> int:
        free = self.free(node)
        if free.cpus < request.cpus:
            return 0
        if self.withheld and node in self.withheld:
            free = free.without_cpus(self.withheld[node])
        return room(request, node, free.within(fence.free(node)) if fence else free, held)

    def search(self, request: Request, held: Layout, fence: "Space | None", enough: int, ample: int) -> Layout:
        """The room on each node, until one is `enough` by itself or together they are `ample`."""
        self._locate()
        rooms: Layout = {}
        alone, total = not held and request.min_nodes == 1, 0
        for full in (False, True):  # then the nodes on which nothing is free yet
            for node in self.changed if full else self.machine.open:
                if full and node.free.cpus:
                    continue
                if units := self.room_on(request, node, held.get(node, 0) if held else 0, fence):
                    if alone and units >= enough:
                        return {node: units}
                    rooms[node] = units
                    total += units
                    if total >= ample:
                        return rooms
        return rooms

    def _spreads(self, request: Request) -> bool:
        """Whether the job may use any nodes together, so that its room is their sum."""
        return self.machine.pooled and request.min_nodes == 1 and request.max_nodes == MAX_SIZE

    def _locate(self) -> None:
        if self._giving is not None:
            cpus = self.cpus
            for job, run in self._giving.items():
                size = kept(job, run) if self._to_least else run.target
                if size < run.allocation.size:
                    self.resize(run.allocation, run.allocation.size, size)
            self.cpus, self._giving = cpus, None

    def _set(self, request: Request, node: Node, held: int, units: int) -> None:
        if node.usable and held != units:
            if units < held and self._bounds:
                self._bounds.clear()
            before = self.changed.get(node) or node.free
            after = self.changed[node] = before.after(request, held, units)
            if self._giving is None:
                self.cpus += max(after.cpus, 0) - max(before.cpus, 0)
            else:  # what seems overdrawn is yet to be located
                self.cpus += after.cpus - before.cpus


@mypyc_attr(acyclic=True)
class Fence:
    """What a reservation leaves spare. For a job that can run on any CPUs, that is only a count."""

    __slots__ = ("cpus", "space")

    def __init__(self, cpus: int, space: Space | None) -> None:
        self.cpus = cpus
        self.space = space

    def move(self, request: Request, old: Layout, new: Layout) -> None:
        if self.space:
            self.space.move(request, old, new)
            self.cpus = self.space.cpus
        else:
            self.cpus -= (size_of(new) - size_of(old)) * request.cpus

    def add(self, cpus: int) -> None:
        """On no node in particular."""
        self.cpus += cpus
        if self.space:
            self.space.cpus += cpus


class Tally:
    """The room for one job in a space that grows, kept up node by node so that no step searches them all."""

    def __init__(self, request: Request, space: Space, held: Layout, fence: Fence | None) -> None:
        self._request = request
        self._space = space
        self._held = held
        self._fence = fence.space if fence else None
        self._rooms = space.search(request, held, self._fence, ANY, ANY)
        self.total = size_of(self._rooms)  # a bound: the job may be unable to use all these nodes together

    def update(self, node: Node) -> None:
        if node.usable and (units := self._space.room_on(self._request, node, self._held.get(node, 0), self._fence)):
            self.total += units - self._rooms.get(node, 0)
            self._rooms[node] = units


def _is_like_a_newcomer(request: Request, held: Layout) -> bool:
    """On a node that it holds, a job has paid what is due once for each node, and may fit where a newcomer does not."""
    return not held or request.units_per_node == 1 or not (request.node_memory or request.node_gpus)


def within(fence: Fence | None, request: Request, units: int) -> int:
    return min(units, fence.cpus // request.cpus) if fence else units


def _position(node: Node) -> int:
    return node.position


def kept(job: Job, run: Run) -> int:
    """The part of a running job's size that the scheduler cannot take."""
    return min(run.target, job.request.smallest) if job.request.malleable and not run.ending else run.target
