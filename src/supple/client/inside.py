"""The calls that a job makes about itself. They wait out a dead controller, as the job does."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from supple.client.cluster import Cluster, Job, own_secret
from supple.client.connection import NoController
from supple.client.submission import Word, encode_command
from supple.core.errors import StoreError
from supple.protocol import calls

SizeInfo = calls.SizeInfo


class OwnJob(Job):
    def __init__(self, cluster: Cluster, id: str) -> None:
        super().__init__(cluster, id)
        self._call = cluster.connection.call_patiently
        self._secret = own_secret()

    def size_info(self) -> SizeInfo:
        return self._call(calls.Watch(self.id, -1), SizeInfo)

    def watch(self, seen: int, timeout: float | None) -> SizeInfo | None:
        """The latest notice, once there is one after `seen`; None if the time runs out first."""
        deadline = inf if timeout is None else time.monotonic() + timeout
        try:
            # Asked outright first, so that even the shortest timeout sees a notice that is already there.
            info = self._cluster.connection.call(calls.Watch(self.id, -1), SizeInfo)
            if info.serial > seen or time.monotonic() >= deadline:
                return info if info.serial > seen else None
        except NoController as error:
            if not error.crashed:
                raise
        try:
            return self._call(calls.Watch(self.id, seen), SizeInfo, deadline)
        except TimeoutError:
            return None

    def acknowledge(self, serial: int) -> None:
        self._call(calls.Acknowledge(self.id, serial, self._secret), bool)

    def start_worker(self, rank: int, command: Sequence[Word]) -> bool:
        return self._call(calls.StartWorker(self.id, rank, encode_command(command), os.urandom(8), self._secret), bool)

    def wait_worker(self, rank: int) -> int:
        return self._call(calls.WaitWorker(self.id, rank), int)

    def report(self, progress: float) -> None:
        with suppress(NoController, StoreError):  # not worth holding up the work for
            self._cluster.connection.call(calls.Progress(self.id, progress, self._secret), bool)
