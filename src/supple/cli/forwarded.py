"""Writes out what the tasks of `supple run` print. It comes by way of the controller, and is never on a disk."""

import os
import select
import threading
import time
from math import inf

from supple.client.connection import Connection
from supple.core.errors import SuppleError
from supple.protocol import calls
from supple.protocol.output import Chunks, Key, Output

RESEND_SECONDS = 30.0  # for an agent to find a new parent


class Forwarded:
    def __init__(self, connection: Connection, id: str, token: bytes) -> None:
        self._connection, self._call = connection, calls.Read(id, token, [])
        self._written: dict[Key, int] = {}  # the last chunk of each launch; after a broken link some come twice
        self._error: OSError | SuppleError | None = None
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def tick(self) -> None:
        if isinstance(self._error, OSError):
            raise self._error

    def finish(self) -> None:
        """Write the rest, once the job has ended."""
        self._thread.join()
        if self._error:
            raise self._error

    def attend(self) -> None:
        """While a write is blocked, nothing else would tell a restarted controller that the reader is still there."""
        self._connection.call(calls.Read(self._call.id, self._call.token, None), Chunks)

    def _copy(self) -> None:
        deadline = inf
        try:
            while True:
                answer = self._connection.call_patiently(self._call, Chunks)
                self._write_out(answer.chunks)
                if answer.chunks:
                    deadline = inf
                elif all(self._written.get(key, 0) >= number for key, number in answer.last):
                    return
                elif time.monotonic() > (deadline := min(deadline, time.monotonic() + RESEND_SECONDS)):
                    raise SuppleError(f"the last of the output of job {self._call.id} was lost with its node's agent")
                else:
                    time.sleep(0.05)
        except (OSError, SuppleError) as error:
            self._error = error

    def _write_out(self, chunks: list[Output]) -> None:
        for chunk in chunks:
            if chunk.number > (written := self._written.get(chunk.key, 0)):
                if chunk.number > written + 1:
                    self._error = SuppleError(f"some output of job {self._call.id} was dropped, since nobody read it")
                _write(chunk.stream, chunk.data)
                self._written[chunk.key] = chunk.number
        self._call.taken = [(key, self._written[key]) for key in {chunk.key for chunk in chunks}]


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
