"""A one-machine cluster's layout and terms. `supple up` writes them down for the daemons and for its next run."""

from typing import Annotated

from msgspec import Meta, Struct, field

from supple.core.terms import Terms
from supple.protocol.home import Home, this_host

Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class Settings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    nodes: Annotated[int, Meta(ge=0, le=1024)] | None = None  # None: one, named after the host
    cpus: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None  # on each node; None: what the machine has
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    adopt_seconds: Seconds = 60.0  # a job outlives its agent for this long
    lease_seconds: Seconds = 300.0  # the jobs of a node that stays silent for this long have failed
    idle_seconds: Seconds = 0.0  # the cluster stops after this long with nothing to do; 0 is never
    terms: Terms = field(default_factory=Terms)

    @property
    def node_names(self) -> list[str]:
        if self.nodes is None:
            return [this_host().partition(".")[0]]
        return [f"n{number}" for number in range(1, self.nodes + 1)]


def stored_settings(home: Home) -> Settings:
    return home.read(home.settings_file, Settings) or Settings()
