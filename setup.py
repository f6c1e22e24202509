"""Compiles the scheduler with mypyc where there is a C compiler. Without one, the package runs as it is."""

import os
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

PACKAGE = "src/supple"
compiled = runpy.run_path(f"{PACKAGE}/compiled.py")
BUILD = compiled["BUILD"]


class Build(build_ext):
    def run(self) -> None:
        """An editable install compiles nothing; `make setup` does that."""
        directory = Path(PACKAGE if self.inplace else f"{self.build_lib}/supple", BUILD)
        self.extensions = []
        if self.editable_mode or os.environ.get("SUPPLE_COMPILED") == "0":
            return
        shutil.rmtree(directory, ignore_errors=True)
        digest = compiled["digest"](PACKAGE)
        try:
            self._compile(directory)
        except (BaseError, CCompilerError, SystemExit) as error:
            if self.inplace and shutil.which("cc"):
                raise
            print(f"Supple is not compiled, so replays will be slower: {error}", file=sys.stderr)
            shutil.rmtree(directory, ignore_errors=True)
        else:
            (directory / compiled["STAMP"]).write_text(digest)
        self.extensions = []

    def _compile(self, directory: Path) -> None:
        from mypyc.build import mypycify

        paths = [path for name, path in compiled["sources"](PACKAGE).items() if compiled["is_compiled"](name)]
        extensions = mypycify(paths, group_name=f"supple.{BUILD}.scheduler", debug_level="0")
        for extension in extensions[1:]:  # apart from the source, so that they cannot shadow it
            extension.name = extension.name.replace("supple.", f"supple.{BUILD}.", 1)
            directory.joinpath(*extension.name.split(".")[2:-1]).mkdir(parents=True, exist_ok=True)
        self.distribution.ext_modules = extensions
        plain = build_ext(self.distribution)
        plain.inplace, plain.build_lib, plain.force = self.inplace, self.build_lib, True
        plain.ensure_finalized()
        plain.run()


# The real extensions are made by the build, which takes too long to do whenever this file is read.
setup(ext_modules=[Extension(f"supple.{BUILD}.scheduler", [])], cmdclass={"build_ext": Build})
