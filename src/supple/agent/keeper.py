"""A keeper runs one launch at a time, and reports its end only when every process of it is gone.

It outlives its agent: the next agent finds it by its socket. It also notes the state of its launch in a
file, before starting it and after its end, so that the next agent knows even if the keeper is gone too.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import msgspec

from supple.agent import cgroups, processes
from supple.agent.duties import DUTIES, Bind, Check, Start, Tidy
from supple.agent.hooks import run_hook
from supple.agent.lease import Lease
from supple.agent.node import Node
from supple.agent.program import Program
from supple.agent.spawn import Child, LaunchError, checkpoint_directory, spawn, user_of, variables
from supple.agent.streams import Forwarder
from supple.agent.users import acting_as
from supple.protocol.channel import Channel, dial
from supple.protocol.orders import Key, Launch, Leave, Order, Output, Report, Stop, Taken

NOTE_BYTES = 8192  # written in full when the file is made, so that a full disk cannot lose a report
LEASE_LOOK_SECONDS = 1.0  # a wait does not count the time for which the machine was suspended
OUT_OF_MEMORY = "out of memory: the kernel killed one of its processes; raise --mem or --mem-per-cpu"
CUT_OFF = "its node was out of touch with the controller until its lease ran out"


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
    def __init__(self, files: KeeperFiles, agent: socket.socket, listener: socket.socket, node: Node) -> None:
        self._files, self._listener, self._node = files, listener, node
        self._note = os.open(files.note, os.O_WRONLY)
        self._lease = Lease(node.directory)
        self._agent: Channel | None = None
        self._agent_lost = inf
        self._orders: list[Order] = []
        self._report: Report | None = None
        self._launch: Launch | None = None
        self._forwarder: Forwarder | None = None

        self._wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        processes.become_subreaper()
        self._be_adopted(agent)

    def serve(self) -> None:
        while self._agent:
            if not self._orders:
                self._wait(inf)
            elif isinstance(order := self._orders.pop(0), Start):
                self._keep(order)
            elif isinstance(order, Check):
                self._check(order)
            elif isinstance(order, Tidy):
                self._tidy()
            elif isinstance(order, Leave):
                return
        # The agent may have died with the last report, and there may never be another agent.
        if self._report and self._node.controller:
            with suppress(OSError), dial(self._node.controller) as sock:
                Channel(sock, DUTIES).send(self._report)

    def _keep(self, start: Start) -> None:
        report, self._launch = self._begin(start.key), start.launch
        self._run(start, report)
        self._end(report)

    def _check(self, check: Check) -> None:
        report, environment = self._begin(check.key), variables(check.variables + b"\0" + self._files.marker)
        report.error = run_hook(check.name, check.line, environment, check.seconds, self._wait)
        report.exit_code = int(bool(report.error))
        self._end(report)

    def _begin(self, key: Key) -> Report:
        self._report = Report(key)
        self._write_note(self._report)
        return self._report

    def _end(self, report: Report) -> None:
        report.ended = time.time()
        self._write_note(report)
        self._send([report])
        os.chdir("/")  # an idle keeper must not keep a file system busy

    def _run(self, start: Start, report: Report) -> None:
        if any(isinstance(order, Stop) and order.key == start.key for order in self._orders):
            report.stopped = True
            return
        child, oom_file = Child(), start.confinement.oom_file if start.confinement else ""
        kills = cgroups.oom_kills(oom_file) if oom_file else 0
        try:
            spawn(start, child, self._files.script, self._files.marker, lambda: self._check_lease(start, report))
        except LaunchError as error:
            self._note_start(start, report, error)
        else:
            if child.starting is None:
                self._note_start(start, report, None)
        self._forwarder = Forwarder(start, child.forwarded) if child.forwarded else None
        self._watch(start, child, report)
        if oom_file and cgroups.oom_kills(oom_file) > kills:
            report.error, report.fatal = OUT_OF_MEMORY, True
        if report.fatal and report.exit_code == 0:
            report.exit_code = 1
        if self._forwarder:
            self._hand_over(self._forwarder, start, report)

    def _check_lease(self, start: Start, report: Report) -> None:
        if start.launch.fenced and self._lease.left() <= 0:
            report.lost = True
            raise LaunchError(CUT_OFF)

    def _note_start(self, start: Start, report: Report, error: LaunchError | None) -> None:
        if error:
            report.exit_code, report.error, report.fatal = error.exit_code, str(error), True
            return
        report.started = time.time()
        if start.launch.announce:
            self._send([report])

    def _watch(self, start: Start, child: Child, report: Report) -> None:
        program, forwarder, seconds = Program(child, report, start.launch.grace), self._forwarder, 0.0
        while program.reap() or child.starting is not None:
            for order in self._take_orders(start.key) if self._orders else ():
                if isinstance(order, Stop):
                    program.stop(order)
                elif isinstance(order, Bind):
                    processes.bind_all(processes.descendants(), order.cpus)
            seconds = self._patience_left(start)
            if seconds <= 0:
                program.abandon(f"its agent was gone for {start.patience:g} s")
            if start.launch.fenced:
                if (left := self._lease.left()) <= 0:
                    program.abandon(CUT_OFF)
                seconds = min(seconds, left, LEASE_LOOK_SECONDS)
            program.tend()
            pipes = ([] if child.starting is None else [child.starting]) + (forwarder.wanted if forwarder else [])
            for pipe in self._wait(min(seconds if seconds > 0 else inf, program.kill_at - time.monotonic()), pipes):
                if pipe == child.starting:
                    self._note_start(start, report, child.outcome())
                elif forwarder:
                    self._send(forwarder.read(pipe))

    def _hand_over(self, forwarder: Forwarder, start: Start, report: Report) -> None:
        """A launch that is being stopped sends the rest of its output, and does not wait to hear that it arrived."""
        self._send(forwarder.finish())
        stopped = report.stopped or report.lost
        while not (stopped := stopped or any(isinstance(order, Stop) for order in self._take_orders(start.key))):
            if not forwarder.untaken or (seconds := self._patience_left(start)) <= 0:
                break
            self._wait(seconds)
        report.untaken, self._forwarder = forwarder.untaken[-1].number if forwarder.untaken else 0, None

    def _take_orders(self, key: Key) -> list[Order]:
        orders, self._orders = [order for order in self._orders if getattr(order, "key", None) == key], []
        for order in orders:
            if isinstance(order, Taken) and self._forwarder:
                self._forwarder.take(order.number)
        return orders

    def _patience_left(self, start: Start) -> float:
        return self._agent_lost + start.patience - time.monotonic()

    def _tidy(self) -> None:
        if self._launch:
            with suppress(OSError, ValueError, LaunchError), acting_as(user := user_of(self._launch)):
                os.rmdir(checkpoint_directory(self._launch, user))

    def _wait(self, seconds: float, pipes: Sequence[int] = ()) -> list[int]:
        """Returns those of the pipes that can be read. It never blocks on its agent, which may be stuck."""
        agent = self._agent
        link = agent.socket.fileno() if agent else self._listener.fileno()
        timeout = min(max(seconds, 0.0), 3600.0)
        poll = select.poll()
        for descriptor in (self._wakeup, *pipes):
            poll.register(descriptor, select.POLLIN)
        poll.register(link, select.POLLIN | (select.POLLOUT if agent and agent.unsent else 0))
        ready = dict(poll.poll(timeout * 1000))
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        if link in ready and agent:
            self._exchange(agent)
        elif link in ready:
            self._be_adopted(self._listener.accept()[0])
        return [pipe for pipe in pipes if pipe in ready]

    def _exchange(self, agent: Channel) -> None:
        if agent.unsent:
            self._send(())
        try:
            self._orders += agent.receive()
        except BlockingIOError:
            pass
        except OSError:
            agent.socket.close()
            findable = os.path.exists(self._files.socket)  # otherwise its job will be given up for lost
            self._agent, self._agent_lost = None, time.monotonic() if findable else -inf

    def _be_adopted(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._agent, self._agent_lost = Channel(sock, DUTIES), inf
        if self._report:
            self._send([self._report, *(self._forwarder.untaken if self._forwarder else ())])

    def _send(self, messages: Sequence[Report | Output]) -> None:
        if self._agent:
            for message in messages:
                self._agent.put(message)
            with suppress(OSError):  # the next read finds out
                self._agent.flush()

    def _write_note(self, report: Report) -> None:
        body = msgspec.msgpack.encode(report)
        os.pwrite(self._note, len(body).to_bytes(2) + body, 0)
