"""The parts of a cluster and the relations between them, as its file declares them.

Clients import this file, so it stays free of the rest of the core. A name that has no entity is a node's.
"""

from typing import Final

from msgspec import Struct

NODE: Final = "node"
RACK: Final = "rack"
SWITCH: Final = "switch"
STORAGE: Final = "storage"
POWER: Final = "power"
POOL: Final = "pool"

RELATIONS: Final = ("contains", "connects", "powers", "depends_on")


class Entity(Struct, omit_defaults=True):
    kind: str
    contains: list[str] = []
    connects: list[str] = []
    powers: list[str] = []
    provides: list[str] = []  # features
    depends_on: list[str] = []
    check: str = ""  # a line for the shell, which succeeds while the entity works
    gpu_types: list[str] = []  # one for all of a node's GPUs, or one for each
