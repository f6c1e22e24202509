"""Reads a cluster file: the layout, and beside it the site's terms."""

import re
import tomllib
from collections.abc import Mapping

from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.formats.terms import converted, read_terms
from supple.protocol.settings import Settings

MAX_BYTES = 16 << 20
LAYOUT = [name for name in Settings.__struct_fields__ if name != "terms"]


def read_config(path: str) -> dict[str, object]:
    """The settings that it names. The terms are always among them, so that what it leaves out is gone."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB")
        config = _parsed(text)
        if unknown := config.keys() - {*LAYOUT, *Terms.__struct_fields__}:
            names = ", ".join([*LAYOUT, *Terms.__struct_fields__])
            raise UsageError(f"there is no setting `{min(unknown)}`; the settings are {names}")
        named = {name: config.pop(name) for name in LAYOUT if name in config} | {"terms": read_terms(config)}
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
        raise UsageError(f"it is not TOML: {error}{shown}. {hint}") from None


def checked(values: Mapping[str, object]) -> Settings:
    settings: Settings = converted(values, Settings)
    return settings
