"""Copies a job's output files to this command's own output, as they grow."""

import os
import stat
import sys
from contextlib import suppress
from typing import BinaryIO

from supple.client.cluster import Job
from supple.client.connection import NoController


class Follower:
    def __init__(self, job: Job) -> None:
        self.found = False
        self.denied = b""  # a file that this user may not read
        self._job = job
        self._files: list[tuple[bytes, bytes]] = []
        self._offsets: dict[bytes, int] = {}

    def tick(self) -> None:
        if not self._files:
            self._ask()
        self._copy_all()

    def finish(self) -> None:
        """A job that grew may have more files than it started with."""
        self._files = self._job.output_files()
        self._copy_all()

    def _ask(self) -> None:
        with suppress(NoController):  # the wait that calls us outlasts this
            self._files = self._job.output_files()

    def _copy_all(self) -> None:
        for output, error in self._files:
            try:
                self._copy(output, sys.stdout.buffer)
                if error != output:
                    self._copy(error, sys.stderr.buffer)
            except PermissionError as denial:
                self.denied = denial.filename

    def _copy(self, path: bytes, target: BinaryIO) -> None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        self.found = True
        offset = self._offsets.get(path, 0)
        if (
            not stat.S_ISREG(status.st_mode)
            or status.st_size == offset
            or os.path.samestat(status, os.fstat(target.fileno()))
        ):
            return
        with open(path, "rb") as file:
            file.seek(offset if offset < status.st_size else 0)
            while file.tell() < status.st_size and (chunk := file.read(1 << 20)):
                target.write(chunk)
            self._offsets[path] = file.tell()
        target.flush()
