"""What an agent has found in its node. It is also stored, so a field's name and meaning must not change."""

from typing import Annotated

from msgspec import Meta, Struct

from supple.core.entities import Entity


class Domain(Struct, omit_defaults=True, gc=False):
    """The part of one NUMA domain that lies in one socket."""

    socket: int
    numa: int
    cores: list[list[int]]  # the CPUs of each core that the agent may use
    memory: int  # MiB


class Gpu(Struct, omit_defaults=True, gc=False):
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    type: str = ""  # such as a100
    numa: int = -1  # the domain that it is attached to, if that is known
    device: str = ""  # its file under /dev, if that is known


class Hardware(Struct, omit_defaults=True, gc=False):
    cpus: Annotated[int, Meta(ge=0, le=1_000_000)]
    memory: Annotated[int, Meta(ge=0, le=2**50)]  # MiB
    gpus: list[Gpu] = []
    domains: list[Domain] = []  # empty if its CPUs are only declared, and stand for none in particular
    features: list[str] = []  # such as x86_64 and avx2

    @property
    def near_cpus(self) -> int:
        """The CPUs that each GPU is sure to have in its own domain, when all of them are in use. 0 if not known."""
        cpus: dict[int, int] = {}
        for domain in self.domains:
            cpus[domain.numa] = cpus.get(domain.numa, 0) + sum(map(len, domain.cores))
        if len(cpus) == 1 and self.gpus:
            return self.cpus
        places = [gpu.numa for gpu in self.gpus]
        return min([cpus.get(numa, 0) // places.count(numa) for numa in places], default=0)


class NodeParts(Struct):
    name: str
    state: str
    hardware: Hardware
    gpu_types: list[str]  # in the order of the hardware's GPUs; empty leaves them as they were discovered
    features: list[str]
    free_gpus: list[str]


class Parts(Struct):
    """All that a cluster is made of."""

    entities: dict[str, Entity]
    faults: dict[str, str]  # of what is out of service
    nodes: list[NodeParts]
