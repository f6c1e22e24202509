"""Which features a job's nodes must have, as Slurm writes it. Clients import this file too."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Final

MAX_LENGTH: Final = 1024
MAX_NESTING: Final = 16
MOST_REMEMBERED: Final = 4096
NAME: Final = r"[A-Za-z0-9_.=+@/-]{1,255}"  # of a feature, an entity or a type of GPU
FORM: Final = "join features with & or | and group them with parentheses, as in ib&(intel|amd)"

Terms = list[tuple[str, "str | Terms"]]  # each with the operator before it


class Constraint:
    """As in Slurm, no operator binds more tightly: a|b&c means (a|b)&c. Raises ValueError if it is malformed."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_LENGTH}")
        if "*" in text:
            raise ValueError("counts of nodes, as in a*2, are not supported; every node must meet the constraint")
        if "[" in text or "]" in text:
            raise ValueError("matching OR, as in [a|b], is not supported; a|b lets the nodes differ")
        self.names = frozenset(re.findall(NAME, text))
        self._terms = _group(iter(re.findall(rf"{NAME}|[^ ]", text)), 0)
        self._known: dict[frozenset[str], bool] = {}

    def met_by(self, features: frozenset[str]) -> bool:
        met = self._known.get(features)
        if met is None:
            if len(self._known) >= MOST_REMEMBERED:
                self._known.clear()
            met = self._known[features] = _met(self._terms, features)
        return met


@lru_cache(maxsize=256)
def constraint_for(text: str) -> Constraint:
    return Constraint(text)


def is_name(text: str) -> bool:
    return re.fullmatch(NAME, text) is not None


def _group(tokens: Iterator[str], depth: int) -> Terms:
    if depth > MAX_NESTING:
        raise ValueError(f"parentheses may be nested at most {MAX_NESTING} deep")
    terms: Terms = []
    operator = "|"
    while operator in ("&", ",", "|"):
        token = next(tokens, "")
        if token != "(" and not is_name(token):
            raise ValueError(FORM)
        terms.append((operator, _group(tokens, depth + 1) if token == "(" else token))
        operator = next(tokens, "")
    if operator != (")" if depth else ""):
        raise ValueError(FORM)
    return terms


def _met(terms: Terms, features: frozenset[str]) -> bool:
    met = False
    for operator, term in terms:
        has = term in features if isinstance(term, str) else _met(term, features)
        met = (met or has) if operator == "|" else (met and has)
    return met
