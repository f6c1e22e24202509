"""Finds where a store is damaged, and rebuilds it from what can still be read."""

import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from supple.controller.records import FaultRecord, JobRecord, NodeRecord, UsageRecord
from supple.controller.store import (
    FAULTS,
    JOBS,
    NODES,
    USAGE,
    Changes,
    Damaged,
    Store,
    connect,
    digest,
    read_mark,
    unseal,
)
from supple.core.errors import SuppleError
from supple.core.job import FAILED, PENDING

LOG_HEADER_BYTES = 32
FRAME_HEADER_BYTES = 24


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Damaged) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def opening(path: str) -> Iterator[Store]:
    """Open the store for a first reading. If that fails, close it and raise an error that says where and why."""
    store = None
    try:
        store = Store(path)
        _check_log(store)
        yield store
    except (sqlite3.Error, Damaged) as error:
        if store:
            store.close()
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
            raise SuppleError(f"a controller has {path} open; stop it with `supple down` first") from error
        if not is_damage(error):
            raise SuppleError(f"cannot open {path}: {error}") from error
        if isinstance(error, Damaged) and "offset" in error.what:
            raise
        what = error.what if isinstance(error, Damaged) else str(error)
        raise Damaged(f"{path} is damaged at offset {_offset(path, error)}: {what}") from error


def _check_log(store: Store) -> None:
    """Losing the last commit is how a torn write looks. Losing more is damage in the middle of the log."""
    lost = read_mark(store.path)[0] - store.commits
    if lost > 1:
        log, kept = f"{store.path}-wal", f"{store.path}-wal.damaged"
        if os.path.exists(log) and not os.path.exists(kept):
            shutil.copy(log, kept)  # closing the store removes it
        frames = max(store.db.execute("PRAGMA wal_checkpoint").fetchone()[1], 0)
        frame_bytes = FRAME_HEADER_BYTES + store.db.execute("PRAGMA page_size").fetchone()[0]
        offset = LOG_HEADER_BYTES + frames * frame_bytes
        raise Damaged(f"{log} is damaged or cut off after offset {offset}, and the last {lost} commits are lost")


def _offset(path: str, error: Exception) -> int:
    with suppress(sqlite3.Error), closing(connect(path)) as db:
        page_bytes = db.execute("PRAGMA page_size").fetchone()[0]
        if page := re.search(r"[Pp]age (\d+)", db.execute("PRAGMA quick_check(1)").fetchone()[0]):
            return int((int(page[1]) - 1) * page_bytes)
    if isinstance(error, Damaged) and error.data:
        import mmap

        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return max(content.find(error.data[:256]), 0)
    return 0


def _is_whole(path: str) -> bool:
    try:
        with opening(path) as store, closing(store):
            store.verify()
    except Damaged:
        return False
    return True


def repair(path: str) -> str:
    """Replace the store with what can be read of it, keep the old files beside it, and say what was done."""
    if _is_whole(path):
        return f"{path} is not damaged, so nothing was changed"
    next_number = read_mark(path)[1]
    jobs: dict[int, JobRecord] = {}
    nodes: list[NodeRecord] = []
    usage: list[UsageRecord] = []
    faults: list[FaultRecord] = []
    blobs: dict[bytes, bytes] = {}
    try:
        with closing(connect(path)) as db:
            with suppress(sqlite3.DatabaseError, TypeError):
                next_number = max(next_number, db.execute("SELECT next_number FROM cluster").fetchone()[0])
            for table in ("active", "history"):
                jobs |= {job.number: job for job in _salvage(db, table, JOBS, next_number)}
            nodes = list(_salvage(db, "nodes", NODES, 1))
            faults = list(_salvage(db, "faults", FAULTS, 1))
            usage = list(_salvage(db, "usage", USAGE, 1))
            blobs = _salvage_blobs(db, [job for job in jobs.values() if job.ended is None])
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise SuppleError(f"cannot open {path}: {error}") from error
    held = _make_consistent(jobs, nodes, blobs)
    next_number = max(next_number, max(jobs, default=0) + 1)
    active = sum(job.ended is None for job in jobs.values())
    kept = _replace(path, Changes(next_number, active, list(jobs.values()), blobs, nodes, usage, faults))
    return (
        f"Recovered {len(jobs)} of {next_number - 1} jobs. {held} pending jobs are now held, since the record that "
        f"they ran may be lost: check them, then `supple release`. The damaged store is kept as {kept}."
    )


def _salvage(db: sqlite3.Connection, table: str, decoder: Any, end: int) -> Iterator[Any]:
    """Read rows in order; after a bad page, search for each next row from the top of the tree."""
    row = 0
    while row <= end:
        try:
            query = f"SELECT rowid, checksum, record FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1"
            found = db.execute(query, (row,)).fetchone()
        except sqlite3.DatabaseError:
            row += 1
            continue
        if found is None:
            return
        row, end = max(found[0], row + 1), max(end, row + 1)
        with suppress(Damaged):
            yield unseal(decoder, *found[1:])


def _salvage_blobs(db: sqlite3.Connection, jobs: list[JobRecord]) -> dict[bytes, bytes]:
    blobs = {}
    for key in {key for job in jobs for key in (job.work.environment, job.work.script) if key}:
        with suppress(sqlite3.DatabaseError, TypeError):
            data = db.execute("SELECT data FROM blobs WHERE digest = ?", (key,)).fetchone()[0]
            if digest(data) == key:
                blobs[key] = data
    return blobs


def _make_consistent(jobs: dict[int, JobRecord], nodes: list[NodeRecord], blobs: dict[bytes, bytes]) -> int:
    """Fail the jobs that lack a part, and hold the pending ones. Returns how many were held."""
    for node in nodes:
        node.identity = ""  # so that a launch that its agent has forgotten is not taken for one never made
    names = {node.name for node in nodes}
    active = [job for job in jobs.values() if job.ended is None]
    for job in active:
        whole = job.work.environment in blobs and (not job.work.script or job.work.script in blobs)
        if not whole or (job.run and any(block[0] not in names for block in job.run.blocks)):
            _fail(job)
    with_tasks = {job.task[0] for job in active if job.task and job.ended is None}
    for job in active:
        if job.array and not job.array.waiting and job.number not in with_tasks:
            _fail(job)
    pending = [
        job for job in active if job.ended is None and (job.array.waiting if job.array else job.state == PENDING)
    ]
    for job in active:
        job.dependencies = tuple(pair for pair in job.dependencies if pair[1] in jobs and jobs[pair[1]].ended is None)
    for job in pending:
        job.held, job.reason = True, "`supple repair` could not rule out that it has already run"
    return len(pending)


def _fail(job: JobRecord) -> None:
    job.state, job.reason, job.ended, job.run = FAILED, "part of its record was damaged", time.time(), None
    if job.array:
        job.array.waiting = 0


def _replace(path: str, changes: Changes) -> str:
    fresh, kept = f"{path}.new", f"{path}.damaged-{int(time.time())}"
    for suffix in ("", "-wal", "-mark"):
        with suppress(FileNotFoundError):
            os.unlink(fresh + suffix)
    try:
        with closing(Store(fresh)) as store:
            store.commit(changes)
    except sqlite3.Error as error:
        raise SuppleError(f"cannot write {fresh}: {error}; nothing was changed") from error
    for suffix in ("", "-wal", "-wal.damaged"):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, kept + suffix)
    for suffix in ("", "-mark"):
        os.rename(fresh + suffix, path + suffix)
    return kept
