"""The named pipes through which `supple run` gets its job's output.

A file would keep all of it on disk, and lose some whenever the job wrote to /dev/stdout, which empties a file.
"""

import os
import select
import threading
from contextlib import suppress


class Pipe:
    def __init__(self, path: bytes, target: int) -> None:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.mkfifo(path, 0o600)
        self._path, self._target = path, target
        self._source = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._holder = os.open(path, os.O_WRONLY)  # so that it does not end between the job's processes
        os.set_blocking(self._source, True)
        self._error: OSError | None = None
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error

    def finish(self) -> None:
        """Copy the rest, once the job has ended."""
        os.close(self._holder)
        self._thread.join()
        self.check()

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)

    def _copy(self) -> None:
        try:
            while chunk := memoryview(os.read(self._source, 1 << 16)):
                while chunk:
                    try:
                        chunk = chunk[os.write(self._target, chunk) :]
                    except BlockingIOError:
                        select.select([], [self._target], [])
        except OSError as error:
            self._error = error
