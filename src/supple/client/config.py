"""Reads a cluster file: the layout, and beside it the entities and the site's terms."""

import os
import re
import tomllib
from collections.abc import Mapping

from supple.core.entities import NODE
from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.formats.entities import KINDS, read_entities
from supple.formats.terms import converted, read_terms
from supple.protocol.keys import split_address
from supple.protocol.settings import Settings

MAX_BYTES = 16 << 20
LAYOUT = [name for name in Settings.__struct_fields__ if name not in ("terms", "entities")]
NAMES = [*LAYOUT, *KINDS, *Terms.__struct_fields__]


def read_config(path: str) -> dict[str, object]:
    """The settings that it names. Its tables are always among them, so that what it leaves out is gone."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB")
        config = _parsed(text)
        if unknown := config.keys() - set(NAMES):
            raise UsageError(f"there is no setting `{min(unknown)}`; the settings are {', '.join(NAMES)}")
        if isinstance(config.get("nodes"), dict):
            raise UsageError('`nodes` is a count; describe nodes in tables such as [node."n[1-4]"]')
        entities = read_entities({kind: config.pop(kind) for kind in KINDS if kind in config})
        named = {"hooks": {}, "administrators": []} | {name: config.pop(name) for name in LAYOUT if name in config}
        named |= {"entities": entities, "terms": read_terms(config)}
        checked(named)
        return named
    except (OSError, ValueError, RecursionError, UsageError) as error:
        raise UsageError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None


def _parsed(text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        shown = f", {lines[int(line[1]) - 1].strip()[:80]!r}" if line else ""
        hint = "Text needs quotes, true and false are in lower case, and a time has seconds"
        hint = 'A list of hosts needs quotes, as in [node."n[1-4]"]' if re.match(r", .\[.*\[", shown) else hint
        raise UsageError(f"it is not TOML: {error}{shown}. {hint}") from None


def checked(values: Mapping[str, object]) -> Settings:
    settings: Settings = converted(values, Settings)
    return settings


def check_layout(settings: Settings) -> None:
    if settings.multi_user and os.geteuid():
        raise UsageError("a cluster for many users must be started by root")
    if settings.checkpoints and not settings.checkpoints.startswith(("/", "~/")):
        raise UsageError(f"checkpoints is {settings.checkpoints!r}; give a path that begins with / or ~/")
    for address in filter(None, [settings.listen, settings.advertise]):
        split_address(address)
    terms, names = settings.terms, set(settings.node_names)
    if clash := [name for name in names.intersection(settings.entities) if settings.entities[name].kind != NODE]:
        raise UsageError(f"{min(clash)} is the name of a node, and of a {settings.entities[min(clash)].kind} too")
    if settings.listen:
        return  # its nodes may be yet to join
    for kind, tables in (("partitions", terms.partitions), ("reservations", terms.reservations)):
        for name, table in tables.items():
            if unknown := set(table.nodes) - names:
                raise UsageError(f"{kind}.{name} names the node {min(unknown)}, which the cluster does not have")
    for name, reservation in terms.reservations.items():
        if settings.cpus and (reservation.cpus or 0) > settings.cpus:
            raise UsageError(
                f"reservations.{name} takes {reservation.cpus} CPUs on each node, which has {settings.cpus}"
            )
