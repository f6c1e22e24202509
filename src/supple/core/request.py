"""What a job asks for, in the form that the scheduler reads. Jobs that ask for the same share one."""

from functools import lru_cache

from supple.core.constraint import constraint_for
from supple.core.spec import MAX_SIZE, Spec


class Request:
    """A checked spec. Its fields are copied, because compiled code reads those of a Struct slowly."""

    def __init__(self, spec: Spec) -> None:
        spec.check()
        self.spec = spec
        self.smallest = spec.smallest
        self.largest = spec.largest
        self.preferred = spec.preferred
        self.choices = spec.choices
        self.cpus = spec.cpus
        self.memory = spec.memory
        self.gpus = spec.gpus
        self.node_memory = spec.node_memory
        self.node_gpus = spec.node_gpus
        self.min_nodes = spec.min_nodes
        self.max_nodes = spec.max_nodes
        self.units_per_node = spec.units_per_node
        self.only = _names(spec.only)
        self.exclude = _names(spec.exclude)
        self.constraint = constraint_for(spec.constraint) if spec.constraint else None
        self.gpu_type = spec.gpu_type
        self.near = spec.near
        self.selective = bool(spec.only or spec.exclude or spec.constraint or spec.gpu_type)  # about its nodes
        self.limit = spec.limit
        self.mode = spec.mode
        self.grace = spec.grace
        self.service = spec.service
        self.account = spec.account
        self.reservation = spec.reservation
        self.requeue = bool(spec.requeue)

        self.estimate = spec.limit  # the seconds that it is expected to run; a forecast may know better
        self.shape = _shape(
            (spec.cpus, spec.memory, spec.gpus, spec.node_memory, spec.node_gpus),
            (spec.min_nodes, spec.max_nodes, spec.units_per_node),
            (spec.constraint, spec.gpu_type, spec.near),
            self.only,
            self.exclude,
        )
        self.least_cpus = spec.smallest * spec.cpus
        self.malleable = spec.malleable
        self.plain = (  # any free CPU will do for a unit
            (spec.cpus, spec.min_nodes, spec.max_nodes) == (1, 1, MAX_SIZE)
            and spec.units_per_node >= spec.largest
            and not (spec.memory or spec.node_memory or spec.gpus or spec.node_gpus or self.selective)
        )

    def at_most(self, size: int) -> int:
        """The largest allowed size up to `size`, or 0."""
        if size < self.smallest:
            return 0
        if self.choices:
            return max([choice for choice in self.choices if choice <= size])
        return min(size, self.largest)

    def memory_for(self, units: int) -> int:
        """On one node."""
        return units * self.memory + self.node_memory if units else 0

    def gpus_for(self, units: int) -> int:
        return units * self.gpus + self.node_gpus if units else 0

    def pace(self, size: int) -> float:
        """How fast the job's clock runs at this size."""
        return 1.0 if size >= self.preferred else size / self.preferred

    def slowest_pace(self, size: int) -> float:
        return self.pace(min(self.smallest, size) if self.mode else size)

    def expected_run(self, size: int) -> float:
        """The most seconds that its estimate can last, if it starts at `size`."""
        return self.estimate / self.slowest_pace(size)


@lru_cache(maxsize=4096)
def request_for(spec: Spec) -> Request:
    return Request(spec)


@lru_cache(maxsize=4096)
def _shape(
    unit: tuple[int, ...],
    spread: tuple[int, ...],
    hardware: tuple[str, str, bool],
    only: frozenset[str],
    exclude: frozenset[str],
) -> object:
    """A token for all that decides where units fit. Requests that have the same share what is known of that."""
    return object()


@lru_cache(maxsize=256)
def _names(names: tuple[str, ...]) -> frozenset[str]:
    """Many requests may name the same thousands of nodes."""
    return frozenset(names)
