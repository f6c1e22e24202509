"""A request as it is sent and stored. Clients import this file, so it stays free of the rest of the core."""

from math import inf
from typing import Final

from msgspec import Struct

from supple.core.constraint import constraint_for, is_name
from supple.core.errors import UsageError

WORKERS: Final = "workers"
RESTART: Final = "restart"
MANAGED: Final = "managed"
MODES: Final = (WORKERS, RESTART, MANAGED)

DEPENDENCY_KINDS: Final = ("after", "afterok", "afternotok", "afterany")
SINGLETON: Final = "singleton"  # after a namesake, and after those that it waits for as a singleton

MAX_SIZE: Final = 10_000_000
MAX_LISTED_SIZES: Final = 1000
MAX_TASKS: Final = 10_000_000
MAX_TASK_RANGES: Final = 10_000
MAX_SCRIPT_BYTES: Final = 4 << 20


class Spec(Struct, frozen=True, cache_hash=True, omit_defaults=True, gc=False):
    """A job's size is a number of units, each of which lies within one node. Memory is in MiB."""

    smallest: int = 1
    largest: int = 1
    preferred: int = 1
    choices: tuple[int, ...] = ()  # ascending; empty allows every size between the bounds

    cpus: int = 1  # these three for each unit
    memory: int = 0
    gpus: int = 0
    node_memory: int = 0  # these two once on each node that the job uses
    node_gpus: int = 0

    min_nodes: int = 1
    max_nodes: int = MAX_SIZE
    units_per_node: int = MAX_SIZE
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    limit: float = inf  # seconds at the preferred size
    mode: str = ""  # how a running job is resized; without one, only the job itself can do it
    evolving: bool = False  # the size changes only on request
    grace: float = 30.0

    service: str = ""  # these four name things in the site's terms
    account: str = ""
    partition: str = ""
    reservation: str = ""
    requeue: bool | None = None  # it may be stopped for a higher class, and run again; None leaves it to its class

    constraint: str = ""  # on the features of each of its nodes
    gpu_type: str = ""  # in lower case
    near: bool = False  # its CPUs must lie in the NUMA domains of its GPUs

    @property
    def malleable(self) -> bool:
        return bool(self.mode) and not self.evolving and self.smallest < self.largest

    @property
    def restartable(self) -> bool:
        """Whether it may be run again after the loss of a node."""
        return self.mode in (WORKERS, RESTART) if self.requeue is None else self.requeue

    @property
    def fewest_nodes(self) -> int:
        return max(self.min_nodes, -(-self.smallest // self.units_per_node))

    def describe_sizes(self) -> str:
        if self.choices:
            return ",".join(map(str, self.choices))
        return str(self.smallest) if self.smallest == self.largest else f"{self.smallest}-{self.largest}"

    def check(self) -> None:
        """Refuse a request that means nothing, whatever the machine."""
        if not 1 <= self.smallest <= self.largest <= MAX_SIZE:
            raise UsageError(f"the size is {self.describe_sizes()}, but it must lie between 1 and {MAX_SIZE}")
        if self.choices and (min(self.choices), max(self.choices)) != (self.smallest, self.largest):
            raise UsageError("the list of sizes does not match its bounds")
        if self.preferred not in (self.choices or range(self.smallest, self.largest + 1)):
            raise UsageError(f"--prefer {self.preferred} is not among the sizes {self.describe_sizes()}")
        if min(self.cpus, self.units_per_node, self.min_nodes) < 1 or self.min_nodes > self.max_nodes:
            raise UsageError("a job needs at least one CPU on at least one node")
        if self.min_nodes > self.smallest:
            raise UsageError(f"{self.min_nodes} nodes need as many tasks, not {self.smallest}; lower -N or raise -n")
        if min(self.memory, self.gpus, self.node_memory, self.node_gpus) < 0:
            raise UsageError("memory and GPUs cannot be negative")
        if not (self.limit > 0 and 0 <= self.grace < inf):
            raise UsageError("the time limit must be positive, and the grace period finite")
        if self.mode and self.mode not in MODES:
            raise UsageError(f"--elastic takes {', '.join(MODES)}, not {self.mode!r}")
        if self.constraint or self.gpu_type or self.near:
            self._check_hardware()

    def _check_hardware(self) -> None:
        if (self.gpu_type or self.near) and not (self.gpus or self.node_gpus):
            raise UsageError("a job without GPUs can ask neither for their type nor for CPUs near them")
        if self.gpu_type and not (is_name(self.gpu_type) and self.gpu_type == self.gpu_type.lower()):
            raise UsageError(f"{self.gpu_type[:80]!r} is not a type of GPU in lower case, such as a100")
        if self.constraint:
            try:
                constraint_for(self.constraint)
            except ValueError as error:
                raise UsageError(f"--constraint {self.constraint[:80]!r}: {error}") from None
