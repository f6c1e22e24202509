"""How a one-machine cluster is laid out. `supple up` writes this down for the daemons and for its next run."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from supple.core.errors import UsageError
from supple.protocol.home import Home, this_host

Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class Settings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    nodes: Annotated[int, Meta(ge=0, le=1024)] | None = None  # None: one, named after the host
    cpus: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None  # on each node; None: what the machine has
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    adopt_seconds: Seconds = 60.0  # a job outlives its agent for this long
    lease_seconds: Seconds = 300.0  # the jobs of a node that stays silent for this long have failed
    idle_seconds: Seconds = 0.0  # the cluster stops after this long with nothing to do; 0 is never

    @property
    def node_names(self) -> list[str]:
        if self.nodes is None:
            return [this_host().partition(".")[0]]
        return [f"n{number}" for number in range(1, self.nodes + 1)]


def stored_settings(home: Home) -> Settings:
    return home.read(home.settings_file, Settings) or Settings()


def read_settings(path: str) -> tuple[Settings, dict[str, object]]:
    """A cluster file, and the settings that it names."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            config: dict[str, object] = msgspec.toml.decode(file.read(1 << 20))
        return checked(config), config
    except (OSError, ValueError, msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None


def checked(values: Mapping[str, object]) -> Settings:
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        if name := name.rstrip("`"):
            wanted = problem.partition(", got")[0].lower().replace("`int | null`", "`int`")
            wanted = wanted.replace("`int`", "a whole number").replace("`float`", "a number")
            raise UsageError(f"{name} cannot be {values[name]!r}: {wanted}") from None
        raise UsageError(f"{problem}; the settings are {', '.join(Settings.__struct_fields__)}") from None
