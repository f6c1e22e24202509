from collections.abc import Iterable
from itertools import chain

from mypy_extensions import mypyc_attr

from supple.core.job import Job, Run
from supple.core.machine import Layout, Machine, Node, Resources, best_rooms, room, size_of
from supple.core.request import Request


@mypyc_attr(acyclic=True)
class Space:
    """What would be free on the usable nodes after some changes. It copies only the nodes it changes.

    An amount is negative where more has been promised than is free yet. CPUs that are promised on no node in
    particular are missing from `cpus` alone.
    """

    __slots__ = ("_giving", "_to_least", "changed", "cpus", "machine", "withheld")

    def __init__(self, machine: Machine, withheld: dict[Node, int]) -> None:
        self.machine = machine
        self.withheld = withheld  # CPUs that must stay free of the job in hand
        self.changed: dict[Node, Resources] = {}
        self.cpus = machine.free_cpus
        self._giving: dict[Job, Run] | None = None
        self._to_least = False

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

    def move(self, request: Request, old: Layout, new: Layout) -> None:
        """Let a job that holds `old` hold `new` instead."""
        for node, units in new.items():
            self._set(request, node, old.get(node, 0), units)
        for node, held in old.items():
            if node not in new:
                self._set(request, node, held, 0)

    def counts(self, request: Request, fence: "Fence | None") -> bool:
        """Whether any CPUs will do for the job."""
        return request.plain and self.machine.pooled and not self.withheld and not (fence and fence.space)

    def capacity(self, request: Request, enough: int, held: Layout, fence: "Fence | None") -> int:
        """How many further units fit, up to `enough`."""
        enough = within(fence, request, min(enough, self.cpus // request.cpus))
        if enough <= 0 or self.counts(request, fence):
            return max(enough, 0)
        return min(enough, size_of(self.rooms(request, enough, held, fence)))

    def rooms(self, request: Request, enough: int, held: Layout, fence: "Fence | None") -> Layout:
        """Room for further units on each node that the job may use, inside the fence too if there is one.

        The search ends at the first node that is enough by itself.
        """
        self._locate()
        bound = fence.space if fence else None
        return self._search(chain(self.machine.open, self.changed), request, enough, held, bound)

    def steady_rooms(self, request: Request, enough: int) -> Layout:
        """Slower, but the same for the same amounts, in whatever order they came to be free."""
        return self._search([node for node in self.machine.nodes.values() if node.usable], request, enough, {}, None)

    def _search(
        self, nodes: Iterable[Node], request: Request, enough: int, held: Layout, fence: "Space | None"
    ) -> Layout:
        rooms: Layout = {}
        alone = not held and request.min_nodes == 1
        for node in nodes:
            free = self.free(node)
            if self.withheld and node in self.withheld:
                free = Resources(free.cpus - self.withheld[node], free.memory, free.gpus)
            if free.cpus < request.cpus:
                continue
            units = room(request, node, free.within(fence.free(node)) if fence else free, held.get(node, 0))
            if alone and units >= enough:
                return {node: units}
            if units:
                rooms[node] = units
        return best_rooms(request, rooms, held)

    def _locate(self) -> None:
        if self._giving is not None:
            cpus = self.cpus
            for job, run in self._giving.items():
                size = kept(job, run) if self._to_least else run.target
                if size < run.allocation.size:
                    self.move(job.request, run.allocation.held, run.allocation.layout(size))
            self.cpus, self._giving = cpus, None

    def _set(self, request: Request, node: Node, held: int, units: int) -> None:
        if node.usable and held != units:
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


def within(fence: Fence | None, request: Request, units: int) -> int:
    return min(units, fence.cpus // request.cpus) if fence else units


def kept(job: Job, run: Run) -> int:
    """The part of a running job's size that the scheduler cannot take."""
    return min(run.target, job.request.smallest) if job.request.malleable and not run.ending else run.target
