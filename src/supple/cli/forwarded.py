"""Writes out what the tasks of `supple run` print. It comes by way of the controller, and is never on a disk."""

import os
import select
import threading

from supple.client.connection import Connection
from supple.core.errors import SuppleError
from supple.protocol import calls
from supple.protocol.output import Key, Output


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

    def _copy(self) -> None:
        try:
            while chunks := self._connection.call_patiently(self._call, list[Output]):
                for chunk in chunks:
                    if chunk.number > self._written.get(chunk.key, 0):
                        _write(chunk.stream, chunk.data)
                        self._written[chunk.key] = chunk.number
                self._call.taken = [(key, self._written[key]) for key in {chunk.key for chunk in chunks}]
        except (OSError, SuppleError) as error:
            self._error = error


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
