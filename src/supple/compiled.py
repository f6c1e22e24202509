"""Imports the compiled build of the scheduler, but only if it was made from the source that is here now."""

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

ROOT = os.path.dirname(os.path.abspath(__file__))
BUILD = "_compiled"
STAMP = f"stamp{EXTENSION_SUFFIXES[0]}.txt"

# Clients import the plain modules, and would pay for the check and for loading the build.
PACKAGES = ("supple.core.", "supple.policy.", "supple.sim.", "supple.formats.logs.job", "supple.formats.logs.swf")
PLAIN = (
    "supple.core.constraint",
    "supple.core.entities",
    "supple.core.errors",
    "supple.core.spec",
    "supple.core.terms",
    "supple.sim.elasticity",
    "supple.sim.generators",
)


def is_compiled(module: str) -> bool:
    return module.startswith(PACKAGES) and module not in PLAIN and not module.endswith("__init__")


def sources(root: str = ROOT) -> dict[str, str]:
    """The files that the build depends on, by module. Constants of those that it imports are built in."""
    found = {}
    for package in ("core", "policy", "sim", "formats", "formats.logs"):
        directory = os.path.join(root, *package.split("."))
        for name in sorted(os.listdir(directory)):
            if name.endswith(".py"):
                found[f"supple.{package}.{name[:-3]}"] = os.path.join(directory, name)
    return found


def digest(root: str = ROOT) -> str:
    from zlib import crc32

    sums = []
    for module, path in sources(root).items():
        with open(path, "rb") as file:
            sums.append(f"{module} {crc32(file.read()):08x}\n")
    return "".join(sums)


class Finder:
    """All of the build or none of it: compiled classes cannot mix with plain ones."""

    def __init__(self) -> None:
        self._fresh: bool | None = None

    @property
    def fresh(self) -> bool:
        if self._fresh is None:
            try:
                with open(os.path.join(ROOT, BUILD, STAMP)) as stamp:
                    self._fresh = os.environ.get("SUPPLE_COMPILED") != "0" and stamp.read() == digest()
            except OSError:
                self._fresh = False
        return self._fresh

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (is_compiled(name) and self.fresh):
            return None
        file = os.path.join(ROOT, BUILD, *name.split(".")[1:]) + EXTENSION_SUFFIXES[0]
        return ModuleSpec(name, ExtensionFileLoader(name, file), origin=file) if os.path.exists(file) else None


FINDER = Finder()


def install() -> None:
    sys.meta_path.insert(0, FINDER)
