"""The machine on which a log is replayed."""

from math import inf

from msgspec import Struct

UNCOUNTED = 2**50  # memory that a description does not state
MAX_NODES = 200_000


class SiteNode(Struct, gc=False):
    name: str
    cpus: int
    memory: int = UNCOUNTED  # MiB
    gpus: int = 0
    network: int = 0


class Partition(Struct, gc=False):
    nodes: tuple[str, ...]
    limit: float = inf  # for a job that states none


class Site(Struct):
    nodes: list[SiteNode]
    source: str  # where the description is from
    pooled: bool = False  # only its processors are known, not its nodes
    partitions: dict[str, Partition] = {}
    assumptions: list[str] = []

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)


def pool(processors: int, source: str) -> Site:
    return Site([SiteNode("pool", processors)], source, pooled=True)
