"""What some logs say of a job beyond its size and times."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

RIGID: Final = "rigid"
MOLDABLE: Final = "moldable"
MALLEABLE: Final = "malleable"
EVOLVING: Final = "evolving"


class Needs(Struct, frozen=True, gc=False):
    """What a job needs besides CPUs, in total. It matters only on a machine with nodes."""

    nodes: int = 0
    memory: int = 0  # MiB
    gpus: int = 0
    partition: str = ""


class Scaling(Struct):
    """How a job runs at other sizes than the logged one."""

    kind: str
    smallest: int
    largest: int
    preferred: int
    speed: Callable[[int], float]  # seconds of the logged run time that pass in one second
    asks: tuple[tuple[float, int], ...] = ()  # the share of its work after which it asks, and the size


def amdahl(size: int, efficiency: float, other: int) -> float:
    """The speed at another size, of a job that is this efficient at its own."""
    serial = (1 / efficiency - 1) / max(size - 1, 1)
    return other / (1 + serial * (other - 1)) * (1 + serial * (size - 1)) / size
