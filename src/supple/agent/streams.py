"""A task's output, where it does not go straight into a file: it is labelled, forwarded, or appended under a lock."""

import errno
import fcntl
import os
import select
import signal
from contextlib import suppress

from supple.agent import processes
from supple.agent.duties import Start
from supple.agent.users import User, become
from supple.protocol.orders import Output

CHUNK_BYTES = 1 << 16
MAX_LINE_BYTES = 4 << 20  # a longer one goes on in pieces
OVERHEAD_BYTES = 64


class Lines:
    """Holds back a line until it is whole, so that those of different tasks do not mix."""

    def __init__(self, start: Start) -> None:
        launch = start.launch
        self._whole = launch.lines
        self._label = b"%*d: " % (launch.label, start.task.number) if launch.label else b""
        self._rest = b""
        self._begun = False  # part of this line has gone out

    def take(self, data: bytes) -> bytes:
        """No data means the end."""
        if not self._whole:
            return data
        text = self._rest + data
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1  # a progress bar never ends its line
        if not data or len(text) - cut >= MAX_LINE_BYTES:
            cut = len(text)
        text, self._rest = text[:cut], text[cut:]
        if not (self._label and (text or (self._begun and not data))):
            return text
        if not data and not text.endswith(b"\n"):
            text += b"\n"
        lead, self._begun = b"" if self._begun else self._label, not text.endswith(b"\n")
        return lead + text[:-1].replace(b"\n", b"\n" + self._label) + text[-1:]


class Forwarder:
    """Keeps each chunk until the submitter has written it out, so a broken link on the way loses none."""

    def __init__(self, start: Start, pipes: dict[int, int]) -> None:
        self.untaken: list[Output] = []
        self._key, self._window = start.key, start.launch.window
        self._pipes = {pipe: (stream, Lines(start)) for pipe, stream in pipes.items()}
        self._count = self._bytes = 0

    @property
    def wanted(self) -> list[int]:
        """The pipes to read. While the window is full there are none, and the program waits."""
        return list(self._pipes) if self._bytes < self._window else []

    def read(self, pipe: int) -> list[Output]:
        try:
            data = os.read(pipe, CHUNK_BYTES)
        except BlockingIOError:  # the job's processes are gone, and one of them has passed the pipe to a stranger
            data = b""
        stream, lines = self._pipes[pipe]
        if not data:
            os.close(pipe)
            del self._pipes[pipe]
        if not (text := lines.take(data)):
            return []
        self._count, self._bytes = self._count + 1, self._bytes + len(text) + OVERHEAD_BYTES
        self.untaken.append(Output(self._key, self._count, stream, text))
        return self.untaken[-1:]

    def finish(self) -> list[Output]:
        """Read the rest, once the job's processes are gone."""
        chunks: list[Output] = []
        for pipe in list(self._pipes):
            for _ in range(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // CHUNK_BYTES + 2):
                chunks += self.read(pipe) if pipe in self._pipes else ()
        while self._pipes:
            os.close(self._pipes.popitem()[0])
        return chunks

    def take(self, number: int) -> None:
        self.untaken = [chunk for chunk in self.untaken if chunk.number > number]
        self._bytes = sum(len(chunk.data) + OVERHEAD_BYTES for chunk in self.untaken)


def start_scribe(start: Start, files: dict[int, int], user: User | None) -> int:
    """A process that copies pipes to files. Its exit status is the number of the error that stopped it.

    It is not the keeper, which a hung file system must not hold up, and whose writes would have root's rights.
    """
    if pid := os.fork():
        return pid
    status = errno.EIO
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it ends when the pipes do
        processes.close_all_but(*files, *files.values())
        become(user)
        _copy(files, {pipe: Lines(start) for pipe in files})
        status = 0
    except OSError as error:
        status = error.errno or status
    finally:
        os._exit(status)


def _copy(files: dict[int, int], lines: dict[int, Lines]) -> None:
    while lines:
        for pipe in select.select(list(lines), [], [])[0]:
            data = os.read(pipe, CHUNK_BYTES)
            if text := memoryview(lines[pipe].take(data)):
                _append(files[pipe], text)
            if not data:
                del lines[pipe]


def _append(file: int, text: memoryview) -> None:
    """On NFS, appends from two hosts overwrite each other unless they take a lock, which also flushes caches."""
    with suppress(OSError):  # file systems without locks, such as Lustre by default, append atomically
        fcntl.lockf(file, fcntl.LOCK_EX)
    while text:
        text = text[os.write(file, text) :]
    with suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_UN)
