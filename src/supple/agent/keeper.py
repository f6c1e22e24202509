"""A keeper runs one launch at a time, and reports its end only when every process of it is gone.

It outlives its agent: the next agent finds it by its socket. It also notes the state of its launch in a
file, before starting it and after its end, so that the next agent knows even if the keeper is gone too.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from math import inf

import msgspec

from supple.agent import processes
from supple.agent.spawn import LaunchError, spawn
from supple.formats.text import printable
from supple.protocol.channel import Channel, dial
from supple.protocol.orders import Launch, Leave, Order, Report, Stop

ORDERS = msgspec.msgpack.Decoder(Order)
NOTE_BYTES = 4096  # written in full when the file is made, so that a full disk cannot lose a report
FIRST_RETRY_SECONDS = 0.005


class KeeperFiles:
    def __init__(self, base: str) -> None:
        self.socket = f"{base}.socket"
        self.note = f"{base}.note"
        self.script = f"{base}.script"
        self.marker = os.fsencode(f"SUPPLE_KEEPER={base}")  # in the environment of all that it starts

    def read_note(self) -> Report | None:
        with suppress(FileNotFoundError), open(self.note, "rb") as file:
            if length := int.from_bytes(file.read(2)):
                return msgspec.msgpack.decode(file.read(length), type=Report)
        return None

    def remove(self) -> None:
        for path in (self.socket, self.script, self.note):
            with suppress(FileNotFoundError):
                os.unlink(path)


class Keeper:
    def __init__(
        self,
        files: KeeperFiles,
        agent: socket.socket,
        listener: socket.socket,
        controller: str,
        patience: float,
    ) -> None:
        self._files = files
        self._listener = listener
        self._controller = controller
        self._patience = patience
        self._note = os.open(files.note, os.O_WRONLY)
        self._agent: Channel | None = Channel(agent, ORDERS)
        self._orders: list[Order] = []
        self._report: Report | None = None
        self._kill_at = self._give_up_at = inf
        self._signalled: set[int] = set()

        self._wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._poll = select.poll()
        self._poll.register(self._wakeup, select.POLLIN)
        self._poll.register(agent, select.POLLIN)
        processes.become_subreaper()

    def serve(self) -> None:
        while self._agent:
            if not self._orders:
                self._receive(self._agent)
            elif isinstance(order := self._orders.pop(0), Launch):
                self._keep(order)
            elif isinstance(order, Leave):
                return
        # The agent may have died with the last report, and there may never be another agent.
        if self._report:
            with suppress(OSError), dial(self._controller) as sock:
                Channel(sock, ORDERS).send(self._report)

    def _keep(self, launch: Launch) -> None:
        report = self._report = Report(launch.key)
        self._kill_at, self._signalled = inf, set()
        self._write_note(report)
        try:
            pid = spawn(launch, self._files.script, self._files.marker)
        except LaunchError as error:
            report.exit_code, report.error, report.fatal = error.exit_code, str(error), True
            _append(launch.error, f"supple: {printable(report.error)}\n")
        else:
            report.started = time.time()
            if launch.announce:
                self._send(report)
            self._watch(pid, report, launch.grace)
        report.ended = time.time()
        self._write_note(report)
        self._send(report)
        os.chdir("/")  # an idle keeper must not keep a file system busy

    def _watch(self, pid: int, report: Report, grace: float) -> None:
        retry = FIRST_RETRY_SECONDS
        while True:
            if not self._orders:
                self._wait(min(self._kill_at, self._give_up_at) - time.monotonic())
            codes, any_left = processes.reap()
            report.exit_code = codes.get(pid, report.exit_code)
            if not any_left:
                return
            self._obey(pid, report)
            now = time.monotonic()
            if now >= self._give_up_at:
                self._give_up_at, self._kill_at = inf, now
                if report.exit_code is None:
                    report.error, report.fatal = f"its agent was gone for {self._patience:g} s", True
            elif report.exit_code is not None and now < self._kill_at:
                self._kill_at = min(self._kill_at, now + grace)
                self._stop_orphans()
            if now >= self._kill_at:
                # Repeated, since a process may fork between our look and our signal.
                processes.signal_all(processes.descendants(), signal.SIGKILL)
                self._kill_at, retry = now + retry, min(retry * 1.2, 1.0)

    def _obey(self, pid: int, report: Report) -> None:
        for order in self._orders:
            if isinstance(order, Stop) and order.key == report.key:
                report.stopped |= report.exit_code is None
                self._kill_at = min(self._kill_at, time.monotonic() + order.seconds)
                if not self._signalled:
                    self._stop(pid, order, report)
        self._orders.clear()

    def _stop(self, pid: int, order: Stop, report: Report) -> None:
        if not order.alone:
            self._signalled = set(processes.descendants())
            processes.signal_groups(self._signalled, order.signal, signal.SIGCONT)
        elif report.exit_code is None:
            self._signalled = {pid}
            processes.signal_all([pid], order.signal, signal.SIGCONT)

    def _stop_orphans(self) -> None:
        """What the program has left behind. One that has had its signal may still run helpers in peace."""
        children = processes.all_children()
        orphans = [pid for pid in children.get(os.getpid(), ()) if pid not in self._signalled]
        found = processes.families(orphans, children)
        processes.signal_all(found, signal.SIGTERM, signal.SIGCONT)
        self._signalled.update(found)

    def _wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(min(max(seconds, 0.0), 3600.0) * 1000):
            if descriptor == self._wakeup:
                os.read(self._wakeup, 4096)
            elif self._agent:
                self._receive(self._agent)
            else:
                self._be_adopted()

    def _receive(self, agent: Channel) -> None:
        try:
            self._orders += agent.receive()
        except OSError:
            self._poll.unregister(agent.socket)
            agent.socket.close()
            self._agent = None
            self._poll.register(self._listener, select.POLLIN)
            findable = os.path.exists(self._files.socket)  # otherwise its job will be given up for lost
            self._give_up_at = time.monotonic() + (self._patience if findable else 0.0)

    def _be_adopted(self) -> None:
        sock = self._listener.accept()[0]
        self._poll.unregister(self._listener)
        self._poll.register(sock, select.POLLIN)
        self._agent, self._give_up_at = Channel(sock, ORDERS), inf
        if self._report:
            self._send(self._report)

    def _send(self, report: Report) -> None:
        if self._agent:
            with suppress(OSError):  # the next read finds out
                self._agent.send(report)

    def _write_note(self, report: Report) -> None:
        body = msgspec.msgpack.encode(report)
        os.pwrite(self._note, len(body).to_bytes(2) + body, 0)


def _append(path: bytes, line: str) -> None:
    with (
        suppress(OSError, ValueError),
        open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file,
    ):
        file.write(line.encode())
