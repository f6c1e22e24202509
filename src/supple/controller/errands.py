"""Runs the site's commands beside the controller, which must not wait for them."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from supple.formats.text import last_line
from supple.protocol.hub import Hub

MAX_WAITING = 10_000


class Errands:
    def __init__(self, hub: Hub) -> None:
        self._results: deque[object] = deque()
        self._line: deque[Callable[[], None]] = deque()
        self._worker: threading.Thread | None = None
        self._lock = threading.Lock()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        hub.watch(self._wakeup, lambda _: self._clear())

    def start(self, errand: Callable[[], object]) -> None:
        """At once. What it returns comes to the controller as a letter."""

        def carry_out() -> None:
            self._results.append(errand())
            os.eventfd_write(self._wakeup, 1)

        threading.Thread(target=carry_out, daemon=True).start()

    def queue(self, errand: Callable[[], None]) -> bool:
        """After those before it. False if too many wait."""
        with self._lock:
            if len(self._line) >= MAX_WAITING:
                return False
            self._line.append(errand)
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, daemon=True)
                self._worker.start()
        return True

    def results(self) -> list[tuple[None, object]]:
        return [(None, self._results.popleft()) for _ in range(len(self._results))]

    def finish(self, seconds: float) -> None:
        if worker := self._worker:
            worker.join(seconds)

    def _clear(self) -> None:
        os.eventfd_read(self._wakeup)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._line:
                    self._worker = None
                    return
                errand = self._line.popleft()
            errand()


def run_line(line: str, arguments: list[str], seconds: float, text: str = "") -> str:
    """Returns what went wrong, or an empty string. The arguments are $1 and on, so they stay text."""
    try:
        with open(os.memfd_create("output"), "rb") as output:
            command = ["/bin/sh", "-c", line, "sh", *arguments]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True, umask=0o022
            )
            try:
                process.communicate(text.encode(), seconds)
            except subprocess.TimeoutExpired:  # not waited for: on a hung file system it may never end
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                return f"it took over {seconds:g} s"
            output.seek(max(output.tell() - 4096, 0))
            return last_line(output.read()) or f"exit status {process.returncode}" if process.returncode else ""
    except (OSError, ValueError) as error:
        return str(error)
