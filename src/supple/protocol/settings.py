"""A cluster's layout and terms. `supple up` writes them down for the daemons and for its next run."""

from typing import Annotated

from msgspec import Meta, Struct, field

from supple.core.entities import Entity
from supple.core.terms import Terms
from supple.protocol.home import Home, short_host

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Interval = Annotated[float, Meta(ge=0.01, le=1e9)]


class Hooks(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Lines for the shell, run as the daemons' user."""

    prolog: str = ""
    epilog: str = ""
    health: str = ""
    mail: str = ""
    check_seconds: Interval = 60.0  # between health checks, and between the checks of entities
    timeout_seconds: Interval = 120.0


class Settings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    nodes: Annotated[int, Meta(ge=0, le=1024)] | None = None  # None: one, named after the host
    cpus: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None  # on each node; None: what the machine has
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    adopt_seconds: Seconds = 60.0  # a job outlives its agent for this long
    lease_seconds: Annotated[float, Meta(ge=0.1, le=1e9)] = 300.0  # a node that is silent for this long is lost
    idle_seconds: Seconds = 0.0  # the cluster stops after this long with nothing to do; 0 is never
    listen: str = ""  # HOST:PORT, for agents on other machines
    advertise: str = ""  # the address by which they reach it, if that is another
    fanout: Annotated[int, Meta(ge=1, le=100_000)] = 32
    multi_user: bool = False
    administrators: list[str] = []  # users, and groups with @ before them
    confine: bool = True  # by cgroups
    bind: bool | None = None  # None: only where the machine is the cluster's alone
    checkpoints: str = ""
    hooks: Hooks = field(default_factory=Hooks)
    entities: dict[str, Entity] = {}
    terms: Terms = field(default_factory=Terms)

    @property
    def node_names(self) -> list[str]:
        """Of the nodes on the controller's machine."""
        return [short_host()] if self.nodes is None else [f"n{number}" for number in range(1, self.nodes + 1)]


def stored_settings(home: Home) -> Settings:
    return home.read(home.settings_file, Settings) or Settings()
