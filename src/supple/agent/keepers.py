"""An agent's keepers: forked ahead of need, reused, adopted from an earlier agent, and cleared up after."""

import logging
import os
import resource
import signal
import socket
import time
import traceback
from math import inf
from typing import NoReturn

import msgspec

from supple.agent import processes
from supple.agent.duties import Bind, Check, Start, Tidy
from supple.agent.keeper import NOTE_BYTES, Keeper, KeeperFiles
from supple.agent.node import Node
from supple.protocol.channel import Channel, dial, listen
from supple.protocol.daemon import name_process
from supple.protocol.hub import Hub
from supple.protocol.orders import Key, Leave, Order, Output, Report, Stop, Taken

log = logging.getLogger(__name__)

REPORTS = msgspec.msgpack.Decoder(Report | Output)
SPARES = 2
IDLE_SECONDS = 30.0
SWEEP_SECONDS = 0.01


class Slot:
    """The agent's view of one keeper."""

    def __init__(self, files: KeeperFiles, channel: Channel | None, pid: int | None) -> None:
        self.files = files
        self.channel = channel  # None once the keeper has died
        self.pid = pid  # None if it was adopted
        self.key: Key | None = None
        self.idle_since = 0.0


class Keepers:
    def __init__(self, hub: Hub, node: Node) -> None:
        self._hub = hub
        self._node = node
        self._directory = node.directory
        self._most = node.hardware.cpus  # one for each CPU is all that is worth forking ahead
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)  # for jobs, since the agent raises its own
        self._slots: dict[Channel, Slot] = {}
        self._busy: dict[Key, Slot] = {}
        self._idle: list[Slot] = []
        self._dead: list[Slot] = []
        self._unheard: set[Slot] = set()

    @property
    def all_known(self) -> bool:
        """Whether every launch of earlier agents has been reported."""
        return not self._unheard

    def adopt(self) -> None:
        for name in os.listdir(self._directory):
            base, extension = os.path.splitext(os.path.join(self._directory, name))
            if extension == ".note":
                slot = Slot(KeeperFiles(base), None, None)
                self._unheard.add(slot)
                try:
                    self._connect(slot, dial(slot.files.socket))
                except OSError:
                    self._dead.append(slot)

    def start(self, duty: Start | Check) -> None:
        slot = self._idle.pop() if self._idle else self._fork()
        slot.key = duty.key
        self._busy[duty.key] = slot
        self._send(slot, duty)

    def tell(self, order: Stop | Bind | Taken) -> None:
        if slot := self._busy.get(order.key):
            self._send(slot, order)

    def forget(self, key: Key, tidy: bool) -> None:
        """Until now the keeper's note was the only lasting record of that launch's end."""
        if slot := self._busy.pop(key, None):
            slot.key, slot.idle_since = None, time.monotonic()
            if tidy:
                self._send(slot, Tidy())
            if slot.channel is None:
                slot.files.remove()
            elif slot.pid is None:
                self._retire(slot)  # were it killed, its processes would not fall to this agent
            else:
                self._idle.append(slot)

    def hear(self, channel: Channel, report: Report | Output | None) -> bool:
        """Take in a keeper's report, or with None, its death. False if the channel is no keeper's."""
        slot = self._slots.get(channel)
        if slot is None:
            return False
        if report is None:
            del self._slots[channel]
            slot.channel = None
            self._dead.append(slot)
            if slot in self._idle:
                self._idle.remove(slot)
        elif slot in self._unheard:
            self._unheard.remove(slot)
            slot.key = report.key
            self._busy[report.key] = slot
        return True

    def clear_up(self) -> list[Report]:
        """Kill what dead keepers left running. Once nothing is left, return the ends of their launches."""
        if not self._dead:
            return []
        children = processes.all_children()
        living = {slot.pid for slot in self._slots.values()}
        strays = [pid for pid in children.get(os.getpid(), ()) if pid not in living]
        notes = {slot: slot.files.read_note() for slot in self._dead}
        for slot, note in notes.items():
            if slot.pid is None and note and not note.ended:
                strays += processes.marked(slot.files.marker, children)
        if strays:
            processes.signal_all(processes.families(strays, children), signal.SIGKILL)
            return []
        self._dead.clear()
        processes.reap()
        return [report for slot, note in notes.items() if (report := self._last_report(slot, note))]

    def tend(self) -> float:
        """Keep a few spares and no more. Returns the seconds until there is something to do again."""
        if self._dead:
            return SWEEP_SECONDS
        if len(self._idle) < SPARES and len(self._slots) < self._most:
            try:
                self._idle.insert(0, self._fork())
            except OSError as error:
                log.warning("cannot start a spare keeper: %s", error)
                return inf
            return 0.0
        while len(self._idle) > SPARES and time.monotonic() - self._idle[0].idle_since > IDLE_SECONDS:
            self._retire(self._idle.pop(0))
        return inf

    def retire_all(self) -> None:
        while self._idle:
            self._retire(self._idle.pop())

    def _last_report(self, slot: Slot, note: Report | None) -> Report | None:
        key = slot.key or (note.key if note and slot in self._unheard else None)
        self._unheard.discard(slot)
        if key is None:
            slot.files.remove()
            return None
        self._busy[key] = slot
        if note and note.key == key and note.ended:
            return note
        return Report(key, ended=time.time(), exit_code=128 + signal.SIGKILL, error="its keeper process was killed")

    def _retire(self, slot: Slot) -> None:
        """Its channel closes when it has gone, and `clear_up` does the rest."""
        self._send(slot, Leave("idle"))

    def _send(self, slot: Slot, order: Order) -> None:
        if slot.channel:
            self._hub.send(slot.channel, order)

    def _connect(self, slot: Slot, sock: socket.socket) -> None:
        slot.channel = Channel(sock, REPORTS)
        self._slots[slot.channel] = slot
        self._hub.add(slot.channel)

    def _fork(self) -> Slot:
        files = KeeperFiles(os.path.join(self._directory, os.urandom(6).hex()))
        ours, theirs = socket.socketpair()
        try:
            with open(files.note, "xb") as note:
                note.write(bytes(NOTE_BYTES))
            with theirs, listen(files.socket) as listener:
                if (pid := os.fork()) == 0:
                    self._become_keeper(files, theirs, listener)
        except OSError:
            ours.close()
            files.remove()
            raise
        slot = Slot(files, None, pid)
        slot.idle_since = time.monotonic()
        self._connect(slot, ours)
        return slot

    def _become_keeper(self, files: KeeperFiles, agent: socket.socket, listener: socket.socket) -> NoReturn:
        try:
            # An inherited descriptor would hide the agent's death from the controller and the other keepers.
            processes.close_all_but(agent.fileno(), listener.fileno())
            resource.setrlimit(resource.RLIMIT_NOFILE, self._descriptors)
            os.setsid()  # a Ctrl-C for the agent is not for its jobs
            name_process("supple-keeper")
            Keeper(files, agent, listener, self._node).serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
