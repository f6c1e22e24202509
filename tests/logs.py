"""Replays through the command, on logs that the tests write and on public ones where they are at hand."""

import csv
import gzip
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import msgspec
import pytest
from harness import BIN, ROOT

PUBLIC = Path(os.environ.get("SUPPLE_TEST_DATA", ROOT.parent / "shared"))
needs_public = pytest.mark.skipif(
    not (PUBLIC / "data" / "oracle").is_dir(), reason="SUPPLE_TEST_DATA does not name the public logs"
)


def supple(*arguments, status=0, **options):
    """Its output, or if it is to fail, its message."""
    done = subprocess.run([BIN / "supple", *map(str, arguments)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def simulate(*arguments, **options):
    result = msgspec.json.decode(supple("simulate", *arguments, "--json", **options))
    account = result["workload"]
    assert account["rows"] == account["used"] + sum(account["skipped"].values())
    return result


def histories(path):
    """Each job's times and sizes, from a schedule."""
    found = defaultdict(list)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            found[row["job_id"]].append((float(row["time"]), int(row["size"])))
    return found


def swf(rows, processors):
    """Each row is a submit time, a run time, a size and a limit, and perhaps a user."""
    lines = [f"; MaxProcs: {processors}"]
    for number, (submit, run, size, limit, *user) in enumerate(rows, 1):
        lines.append(f"{number} {submit} -1 {run} {size} -1 -1 {size} {limit} -1 1 {(*user, 1)[0]} 1 -1 -1 -1 -1 -1")
    return "\n".join(lines) + "\n"


def public(pattern):
    (path,) = PUBLIC.glob(f"data/{pattern}")
    return path


def reference_starts(name):
    with gzip.open(public(f"oracle/{name}.csv.gz"), "rt") as file:
        return {row["job_id"]: float(row["start"]) for row in csv.DictReader(file)}


def checked_figures(log, schedule, processors, share):
    """From the independent checker that comes with the public logs."""
    options = ["--processors", str(processors), "--malleable", str(share)]
    command = [sys.executable, PUBLIC / "tools" / "check_schedule.py", log, schedule, *options]
    return msgspec.json.decode(subprocess.check_output(command))
