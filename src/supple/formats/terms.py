"""Reads a site's terms from the tables of a cluster file."""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time
from itertools import combinations
from math import inf
from typing import Any

import msgspec

from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.formats import hostlist, values

MAX_ACCOUNT_DEPTH = 32
MAX_RESERVATIONS = 1000


def read_terms(config: Mapping[str, object]) -> Terms:
    tables = dict(config)
    for kind in ("classes", "partitions", "reservations"):
        if isinstance(named := tables.get(kind), dict):
            tables[kind] = {name: _in_plain_units(f"{kind}.{name}", table) for name, table in named.items()}
    if isinstance(bounds := tables.get("fairness"), dict):
        tables["fairness"] = {name: None if value == inf else value for name, value in bounds.items()}
    if isinstance(policy := tables.get("policy"), str):
        tables["policy"] = policy_name(policy)
    terms: Terms = converted(tables, Terms)
    _check(terms)
    return terms


def policy_name(text: str) -> str:
    return text.strip().lower().replace("++", "-plus-plus")


def converted(config: Mapping[str, object], kind: Any) -> Any:
    """As msgspec converts, with errors that name the setting as the file does."""
    try:
        return msgspec.convert(config, kind, strict=False)
    except msgspec.ValidationError as error:
        path, value, table = _locate(config, kind, str(error))
        problem = str(error).partition(" - at `")[0]
        if "unknown field" in problem:
            names = ", ".join(table.__struct_encode_fields__)
            raise UsageError(f"{f'in {path}: ' if path else ''}{problem}; the settings are {names}") from None
        if "missing required" in problem:
            raise UsageError(f"{path} lacks {problem.rpartition(' ')[2]}") from None
        wanted = problem.partition(", got")[0].lower().replace(" | null", "")
        for name, words in (
            ("int", "a whole number"),
            ("float", "a number"),
            ("array", "a list"),
            ("object", "a table"),
        ):
            wanted = wanted.replace(f"`{name}`", words)
        wanted = wanted.replace("`str`", "text in quotes").replace("`bool`", "true or false")
        raise UsageError(f"{path} cannot be {value!r}: {wanted}") from None


def _locate(config: Any, kind: Any, error: str) -> tuple[str, object, Any]:
    """msgspec leaves the keys of tables out of its path, so each is tried until one fails."""
    path, value = [], config
    for name in re.findall(r"\.(\w+)|\[\.\.\.\]", error.partition(" - at `$")[2]):
        if name:
            kind = next(field.type for field in msgspec.structs.fields(kind) if field.encode_name == name)
        else:
            kind = kind.__args__[1]
            name = next(key for key, item in value.items() if not _converts(item, kind))
        path.append(name)
        value = value[name]
    return ".".join(path), value, kind


def _converts(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return False
    return True


def _in_plain_units(path: str, table: object) -> object:
    if not isinstance(table, dict):
        return table
    readers: dict[str, Callable[[Any], object]] = {"nodes": _nodes, "max_time": _seconds, "start": _time, "end": _time}
    plain = dict(table)
    for name in readers.keys() & table.keys():
        try:
            plain[name] = readers[name](table[name])
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{path}.{name} cannot be {str(table[name])[:80]!r}: {error}") from None
    return plain


def _nodes(value: object) -> list[str]:
    if str(value).strip().lower() == "all":  # as Slurm has it
        return []
    return hostlist.expand(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _seconds(value: object) -> float | None:
    """As for -t. TOML reads H:M:S without quotes as a time of day, which comes to the same."""
    seconds = values.time_limit(str(value).strip())
    return seconds if seconds < inf else None


def _time(value: object) -> float:
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            value = None
    if not isinstance(value, date):
        raise ValueError("write a date and time such as 2030-01-31T08:00:00, in local time or with its offset")
    return (value if isinstance(value, datetime) else datetime.combine(value, time())).timestamp()


def _check(terms: Terms) -> None:
    for name, user in terms.users.items():
        _check_name(f"users.{name}.account", user.account, terms.accounts, "accounts")
        _check_name(f"users.{name}.class", user.service, terms.classes, "classes")
    for name, account in terms.accounts.items():
        _check_name(f"accounts.{name}.parent", account.parent, terms.accounts, "accounts")
    for name in terms.accounts:
        _check_ancestry(terms, name)
    for kind, tiers in (("classes", terms.classes), ("partitions", terms.partitions)):
        if len(defaults := [name for name, tier in tiers.items() if tier.default]) > 1:
            raise UsageError(f"only one of the {kind} can be the default, not {' and '.join(defaults)}")
    for name, service in terms.classes.items():
        if service.preempts and not service.level:
            raise UsageError(f"classes.{name} preempts lower classes, so it needs a level above 0")
    if len(terms.reservations) > MAX_RESERVATIONS:
        raise UsageError(f"there are over {MAX_RESERVATIONS} reservations; remove those that have ended")
    for name, reservation in terms.reservations.items():
        if reservation.end <= reservation.start:
            raise UsageError(f"reservations.{name} must end after it starts")
    for (name, one), (other_name, other) in combinations(terms.reservations.items(), 2):
        together = one.start < other.end and other.start < one.end and None in (one.cpus, other.cpus)
        if together and (not one.nodes or not other.nodes or set(one.nodes) & set(other.nodes)):
            raise UsageError(f"the reservations {name} and {other_name} claim the same CPUs at the same time")


def _check_name(path: str, name: str, known: Mapping[str, object], kind: str) -> None:
    if name and name not in known:
        raise UsageError(f"{path} is {name!r}, but there is no table [{kind}.{name}]")


def _check_ancestry(terms: Terms, name: str) -> None:
    above = name
    for _ in range(MAX_ACCOUNT_DEPTH):
        if not (above := terms.accounts[above].parent):
            return
    raise UsageError(f"the parents of account {name} form a loop, or are over {MAX_ACCOUNT_DEPTH} deep")
