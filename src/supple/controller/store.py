"""The controller's memory, in SQLite.

Jobs that have not ended lie apart from history, so a restart reads only those. With exclusive locking
the write-ahead log needs no shared memory, which is what rules it out on network file systems.
"""

import hashlib
import io
import os
import sqlite3
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from supple.controller.records import FaultRecord, JobRecord, NodeRecord, UsageRecord
from supple.core.errors import SuppleError

# Each script takes the store from the version of its position to the next. Released ones never change.
MIGRATIONS = [
    """
    CREATE TABLE cluster (commits INTEGER NOT NULL, next_number INTEGER NOT NULL, active INTEGER NOT NULL);
    INSERT INTO cluster VALUES (0, 1, 0);
    CREATE TABLE nodes (position INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE TABLE active (number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE TABLE history (
        number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, record BLOB NOT NULL,
        array INTEGER, task INTEGER, token BLOB
    );
    CREATE INDEX history_tasks ON history (array, task) WHERE array IS NOT NULL;
    CREATE TABLE sizes (
        number INTEGER, first INTEGER, checksum INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (number, first)
    );
    CREATE TABLE blobs (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    """,
    """
    CREATE TABLE usage (
        account TEXT, user TEXT, checksum INTEGER NOT NULL, record BLOB NOT NULL, UNIQUE (account, user)
    );
    """,
    """
    CREATE TABLE faults (position INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, record BLOB NOT NULL);
    """,
]
RETRY_WINDOW = 100_000  # a retried submission is looked for among this many of the latest jobs
SIZES_IN_RECORD = 64  # a running job's earlier sizes lie apart, or each resize would write them all again
MARK = struct.Struct(">QQ")

JOBS = msgspec.msgpack.Decoder(JobRecord)
NODES = msgspec.msgpack.Decoder(NodeRecord)
FAULTS = msgspec.msgpack.Decoder(FaultRecord)
USAGE = msgspec.msgpack.Decoder(UsageRecord)
SIZES = msgspec.msgpack.Decoder(list[tuple[float, int, str]])
_encode = msgspec.msgpack.Encoder().encode


class Damaged(SuppleError):
    def __init__(self, what: str, data: bytes = b"") -> None:
        super().__init__(f"{what}. To keep all that can still be read, run `supple repair`")
        self.what = what
        self.data = data  # the damaged bytes, if they could be read


class Changes(msgspec.Struct):
    next_number: int
    active: int  # how many jobs have not ended
    jobs: list[JobRecord] = []
    blobs: dict[bytes, bytes] = {}
    nodes: list[NodeRecord] | None = None
    usage: list[UsageRecord] = []
    faults: list[FaultRecord] = []  # written with the nodes


class Store:
    def __init__(self, path: str) -> None:
        self.path = path
        self.db = connect(path)
        self._sizes_apart: dict[int, int] = {}  # how many, by job
        try:
            self._migrate()
            self.commits: int = self.db.execute("SELECT commits FROM cluster").fetchone()[0]
        except BaseException:
            self.db.close()
            raise
        self._mark = io.FileIO(os.open(mark_path(path), os.O_WRONLY | os.O_CREAT, 0o600), "w")

    def close(self) -> None:
        self.db.close()
        self._mark.close()

    def verify(self) -> None:
        """Read all of it, history too."""
        if (verdict := self.db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise Damaged(verdict)
        self.nodes()
        self.faults()
        self.usage()
        for key in {key for job in self.active() for key in (job.work.environment, job.work.script) if key}:
            self.blob(key)
        for row in self.db.execute("SELECT checksum, record FROM history"):
            unseal(JOBS, *row)

    def commit(self, changes: Changes) -> None:
        """All or nothing, and on disk when it returns."""
        db = self.db
        ended = [job for job in changes.jobs if job.ended is not None]
        apart: dict[int, int] = {}
        try:
            db.execute("BEGIN")
            if changes.blobs:
                db.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?)", changes.blobs.items())
            if changes.nodes is not None:
                for table, records in (("nodes", changes.nodes), ("faults", changes.faults)):
                    db.execute(f"DELETE FROM {table}")
                    db.executemany(f"INSERT INTO {table} VALUES (NULL, ?, ?)", map(_seal, records))
            if ended:
                db.executemany("DELETE FROM active WHERE number = ?", [(job.number,) for job in ended])
                db.executemany(
                    "INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)",
                    [(job.number, *_seal(job), *(job.task or (None, None)), job.work.token) for job in ended],
                )
            db.executemany(
                "INSERT OR REPLACE INTO active VALUES (?, ?, ?)",
                [(job.number, *_seal(self._trimmed(job, apart))) for job in changes.jobs if job.ended is None],
            )
            if gone := [(job.number,) for job in ended if job.number in self._sizes_apart]:
                db.executemany("DELETE FROM sizes WHERE number = ?", gone)
            if changes.usage:
                db.executemany(
                    "INSERT INTO usage VALUES (?, ?, ?, ?) ON CONFLICT (account, user) DO UPDATE "
                    "SET checksum = excluded.checksum, record = excluded.record",
                    [(record.account, record.user, *_seal(record)) for record in changes.usage],
                )
            counters = (self.commits + 1, changes.next_number, changes.active)
            db.execute("UPDATE cluster SET commits = ?, next_number = ?, active = ?", counters)
            db.execute("COMMIT")
        except BaseException:
            db.rollback()
            raise
        self.commits += 1
        self._sizes_apart |= apart
        for (number,) in gone:
            del self._sizes_apart[number]
        self._write_mark(changes.next_number)

    def next_number(self) -> int:
        return max(int(self.db.execute("SELECT next_number FROM cluster").fetchone()[0]), read_mark(self.path)[1])

    def nodes(self) -> list[NodeRecord]:
        return [unseal(NODES, *row) for row in self.db.execute("SELECT checksum, record FROM nodes ORDER BY position")]

    def faults(self) -> list[FaultRecord]:
        return [unseal(FAULTS, *row) for row in self.db.execute("SELECT checksum, record FROM faults")]

    def usage(self) -> list[UsageRecord]:
        return [unseal(USAGE, *row) for row in self.db.execute("SELECT checksum, record FROM usage")]

    def active(self) -> Iterator[JobRecord]:
        missing = self.db.execute("SELECT active FROM cluster").fetchone()[0]
        earlier: dict[int, list[tuple[float, int, str]]] = {}
        for number, *sealed in self.db.execute("SELECT number, checksum, record FROM sizes ORDER BY number, first"):
            earlier.setdefault(number, []).extend(unseal(SIZES, *sealed))
        self._sizes_apart = {number: len(sizes) for number, sizes in earlier.items()}
        for checksum, record in self.db.execute("SELECT checksum, record FROM active ORDER BY number"):
            missing -= 1
            job = unseal(JOBS, checksum, record)
            if job.number in earlier:
                job.sizes[:0] = earlier[job.number]
            yield job
        if missing:
            raise Damaged(f"the count of stored jobs is off by {missing}")

    def ended_job(self, number: int) -> JobRecord | None:
        return next(iter(self._history("number = ?", number)), None)

    def ended_task(self, array: int, index: int) -> JobRecord | None:
        return next(iter(self._history("array = ? AND task = ?", array, index)), None)

    def ended_after(self, number: int, most: int) -> list[JobRecord]:
        return self._history("number > ? ORDER BY number LIMIT ?", number, most)

    def ended_last(self, most: int) -> list[JobRecord]:
        return self._history("1 ORDER BY number DESC LIMIT ?", most)

    def ended_with_token(self, token: bytes) -> JobRecord | None:
        return next(iter(self._history("number > ? AND token = ?", self.next_number() - RETRY_WINDOW, token)), None)

    def blob(self, key: bytes) -> bytes:
        row = self.db.execute("SELECT data FROM blobs WHERE digest = ?", (key,)).fetchone()
        if not row or not isinstance(row[0], bytes) or digest(row[0]) != key:
            raise Damaged("a stored script or environment is damaged")
        return row[0]

    def keep_only_blobs(self, used: Iterable[bytes]) -> None:
        """Environments hold secrets, so none is kept for long after its last job has ended."""
        unused = {key for (key,) in self.db.execute("SELECT digest FROM blobs")}.difference(used)
        if unused:
            with self.db:
                self.db.execute("BEGIN")
                self.db.executemany("DELETE FROM blobs WHERE digest = ?", [(key,) for key in unused])

    def _trimmed(self, job: JobRecord, apart: dict[int, int]) -> JobRecord:
        if len(job.sizes) <= SIZES_IN_RECORD:
            return job
        first = self._sizes_apart.get(job.number, 0)
        if len(job.sizes) - first > SIZES_IN_RECORD:
            self.db.execute("INSERT INTO sizes VALUES (?, ?, ?, ?)", (job.number, first, *_seal(job.sizes[first:-1])))
            first = apart[job.number] = len(job.sizes) - 1
        return msgspec.structs.replace(job, sizes=job.sizes[first:])

    def _history(self, condition: str, *values: object) -> list[JobRecord]:
        rows = self.db.execute(f"SELECT checksum, record FROM history WHERE {condition}", values)
        return [unseal(JOBS, *row) for row in rows]

    def _write_mark(self, next_number: int) -> None:
        """SQLite drops the rest of a damaged log in silence. This second count shows when it has."""
        try:  # noqa: SIM105 - on the path of every commit
            os.pwrite(self._mark.fileno(), MARK.pack(self.commits, next_number), 0)
        except OSError:
            pass

    def _migrate(self) -> None:
        version = self.db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise SuppleError(
                f"{self.path} has format {version}, and this release reads up to {len(MIGRATIONS)}; upgrade Supple"
            )
        for reached, script in enumerate(MIGRATIONS[version:], version + 1):
            self.db.executescript(f"BEGIN; {script}; PRAGMA user_version = {reached}; COMMIT")


def connect(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, timeout=5.0)
    try:
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
            db.execute(f"PRAGMA {pragma}")
    except BaseException:
        db.close()
        raise
    return db


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def mark_path(path: str) -> str:
    return f"{path}-mark"


def read_mark(path: str) -> tuple[int, int]:
    """The count of commits and the next job number. It is written after each commit, so it never leads."""
    try:
        with open(mark_path(path), "rb") as file:
            return MARK.unpack(file.read())
    except (FileNotFoundError, struct.error):
        return 0, 1


def _seal(record: object) -> tuple[int, bytes]:
    data = _encode(record)
    return zlib.crc32(data), data


def unseal(decoder: "msgspec.msgpack.Decoder[Any]", checksum: object, data: object) -> Any:
    """SQLite checks the structure of its pages, but not what they hold."""
    if not isinstance(data, bytes) or not data or zlib.crc32(data) != checksum:
        raise Damaged("a stored record fails its checksum", data if isinstance(data, bytes) else b"")
    return decoder.decode(data)
