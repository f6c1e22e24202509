"""The compiled build is used only while it matches the source."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

from supple.compiled import FINDER

PROBE = "from supple.policy import kit; print(kit.__file__.endswith('.py'), kit.LIVE_DEPTH)"


@pytest.mark.skipif(not FINDER.fresh, reason="there is no compiled build; `make setup` makes one")
def test_an_edited_file_is_never_shadowed_by_the_build(tmp_path):
    shutil.copytree(ROOT / "src" / "supple", tmp_path / "supple", ignore=shutil.ignore_patterns("__pycache__"))

    def probe():
        return subprocess.check_output([sys.executable, "-B", "-c", PROBE], cwd=tmp_path, text=True).split()

    assert probe() == ["False", "500"]
    source = tmp_path / "supple" / "policy" / "kit.py"
    before = source.stat()
    source.write_text(source.read_text().replace("= 500", "= 501"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert probe() == ["True", "501"]


def test_it_builds_and_runs_with_no_c_compiler(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("_compiled", "*.egg-info"))
    build = [sys.executable, "-c", "from setuptools import build_meta; print(build_meta.build_wheel('.'))"]
    wheel = subprocess.check_output(build, cwd=tmp_path, env=os.environ | {"CC": "/no/such/cc"}, text=True).split()[-1]
    shutil.unpack_archive(tmp_path / wheel, tmp_path / "installed", "zip")
    for arguments, words in (("--version", "not compiled"), ("simulate esp --report r.html", "230 used")):
        command = [sys.executable, "-m", "supple", *arguments.split()]
        assert words in subprocess.check_output(command, cwd=tmp_path / "installed", text=True)
