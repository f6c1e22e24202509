"""Reads the parts of a cluster and their relations from the tables of its file."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct
from msgspec.structs import asdict

from supple.core.constraint import is_name
from supple.core.entities import NODE, POOL, POWER, RACK, RELATIONS, STORAGE, SWITCH, Entity
from supple.core.errors import UsageError
from supple.formats import hostlist
from supple.formats.terms import converted
from supple.formats.text import listed

KINDS = (NODE, RACK, SWITCH, STORAGE, POWER, POOL)
MAX_NAMES = 500_000  # each entity and each entry in its lists, with host lists written out
MAX_DEPTH = 32  # of a chain of one relation
MAX_CHECK_LENGTH = 4096

_LISTS = (*RELATIONS, "provides", "gpu_types")
_TARGETS = {
    (RACK, "contains"): (NODE, RACK, SWITCH, STORAGE, POWER),
    (SWITCH, "connects"): (NODE, RACK, SWITCH, STORAGE, POOL),
    (STORAGE, "connects"): (NODE, RACK, POOL),
}


class _Part(Struct, forbid_unknown_fields=True):
    provides: list[str] = []
    depends_on: list[str] = []


class _Node(_Part):
    gpu_types: list[str] = []


class _Container(_Part):
    contains: list[str] = []
    check: str = ""


class _Connector(_Part):
    connects: list[str] = []
    check: str = ""


class _Supply(_Part):
    powers: list[str] = []
    check: str = ""


class _File(Struct):
    node: dict[str, _Node] = {}
    rack: dict[str, _Container] = {}
    switch: dict[str, _Connector] = {}
    storage: dict[str, _Connector] = {}
    power: dict[str, _Supply] = {}
    pool: dict[str, _Container] = {}


def read_entities(config: Mapping[str, object]) -> dict[str, Entity]:
    """From the tables that KINDS names. It leaves the others alone."""
    file = converted({kind: _with_lists(config[kind]) for kind in KINDS if kind in config}, _File)
    entities: dict[str, Entity] = {}
    size = 0
    for kind in KINDS:
        for key, table in getattr(file, kind).items():
            path = f"{kind}.{key[:80]}"
            names, part = _names(path, [key], hosts=True), _expanded(path, Entity(kind, **asdict(table)))
            size += len(names) * (1 + sum(len(getattr(part, field)) for field in _LISTS))
            _check_size(path, size)
            for name in names:
                _merge(name, entities.setdefault(name, Entity(kind)), part)
    for entity in entities.values():
        for field in (*RELATIONS, "provides"):
            setattr(entity, field, list(dict.fromkeys(getattr(entity, field))))
    _check_targets(entities)
    _check_racks(entities)
    for relation in RELATIONS:
        _check_chains(entities, relation)
    return entities


def _with_lists(tables: object) -> object:
    """Text stands for a list that holds it."""
    if not isinstance(tables, dict):
        return tables
    return {
        key: {field: [value] if field in _LISTS and isinstance(value, str) else value for field, value in table.items()}
        if isinstance(table, dict)
        else table
        for key, table in tables.items()
    }


def _expanded(path: str, part: Entity) -> Entity:
    for field in _LISTS:
        setattr(part, field, _names(f"{path}.{field}", getattr(part, field), hosts=field in RELATIONS))
    part.gpu_types = [name.lower() for name in part.gpu_types]
    if len(part.check) > MAX_CHECK_LENGTH or "\0" in part.check:
        raise UsageError(f"{path}.check must be a line for the shell of at most {MAX_CHECK_LENGTH} characters")
    return part


def _names(path: str, texts: list[str], hosts: bool) -> list[str]:
    names: list[str] = []
    for text in texts:
        try:
            names += hostlist.expand(text) if hosts else [name.strip() for name in text.split(",")]
        except ValueError as error:
            raise UsageError(f"{path} cannot be {text[:80]!r}: {error}") from None
        _check_size(path, len(names))
    for name in names:
        if not is_name(name):
            raise UsageError(f"{path} cannot name {name[:80]!r}: use up to 255 letters, digits and _.=+@/-")
    return names


def _check_size(path: str, size: int) -> None:
    if size > MAX_NAMES:
        raise UsageError(f"with {path}, the entities and their lists hold {size} names, and the limit is {MAX_NAMES}")


def _merge(name: str, entity: Entity, part: Entity) -> None:
    if entity.kind != part.kind:
        raise UsageError(f"{name} is both in [{entity.kind}] and in [{part.kind}]; give each a name of its own")
    for field in (*RELATIONS, "provides"):
        getattr(entity, field).extend(getattr(part, field))
    for field in ("check", "gpu_types"):
        old, new = getattr(entity, field), getattr(part, field)
        if old and new and old != new:
            raise UsageError(f"two tables give {entity.kind} {name} different values for {field}")
        setattr(entity, field, old or new)


def _check_targets(entities: dict[str, Entity]) -> None:
    for name, entity in entities.items():
        for other in entity.depends_on:
            if other not in entities:
                raise UsageError(f"{entity.kind} {name} depends on {other}, but no table declares that")
        for relation in ("contains", "connects"):
            allowed = _TARGETS.get((entity.kind, relation), KINDS)
            for other in getattr(entity, relation):
                if other in entities and entities[other].kind not in allowed:
                    raise UsageError(
                        f"{entity.kind} {name} {relation} {entities[other].kind} {other}, "
                        f"but the kinds that it may name there are {', '.join(allowed)}"
                    )


def _check_racks(entities: dict[str, Entity]) -> None:
    racks: dict[str, str] = {}
    for name, entity in entities.items():
        for other in entity.contains if entity.kind == RACK else ():
            if racks.setdefault(other, name) != name:
                raise UsageError(f"{other} is in two racks, {racks[other]} and {name}; pools may overlap")


def _check_chains(entities: dict[str, Entity], relation: str) -> None:
    below = {name: others for name, entity in entities.items() if (others := getattr(entity, relation))}
    inner = {name: [other for other in others if other in below] for name, others in below.items()}
    try:
        order = list(TopologicalSorter(inner).static_order())
    except CycleError as error:
        raise UsageError(f"`{relation}` forms a loop through {listed(error.args[1][:0:-1])}") from None
    depths: dict[str, int] = {}
    for name in order:
        depths[name] = 1 + max([depths[other] for other in inner[name]], default=0)
        if depths[name] > MAX_DEPTH:
            raise UsageError(f"`{relation}` is nested {depths[name]} deep from {name}, and the limit is {MAX_DEPTH}")
