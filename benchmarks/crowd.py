"""Many agents in one process: `crowd.py JOIN_FILE FIRST COUNT DIRECTORY`.

Each has its own encrypted links and runs the agent's own code. Only keepers and cgroups are stand-ins, which start
nothing and report each launch as having begun and succeeded.
"""

import gc
import select
import sys
import tempfile
import time
from math import inf

from supple.agent.daemon import Daemon
from supple.agent.joining import Network
from supple.agent.node import Node
from supple.protocol.daemon import allow_many_descriptors
from supple.protocol.hardware import Hardware
from supple.protocol.hub import Hub
from supple.protocol.orders import Report
from supple.protocol.wire import Wire


class NoKeepers:
    all_known = True

    def __init__(self) -> None:
        self._reports: list[Report] = []

    def start(self, duty: object) -> None:
        now = time.time()
        self._reports.append(Report(duty.key, now, now, 0))

    def clear_up(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def forget(self, key: object, tidy: bool) -> None:
        pass

    def tend(self) -> float:
        return inf


class NoCgroups:
    controls, lacks = frozenset(), ""

    def sweep(self, keep: set[int]) -> None:
        pass


def serve(join: str, first: int, count: int, directory: str) -> None:
    allow_many_descriptors()
    gate, outer, daemons = Hub(), select.epoll(), {}
    wire = Wire(gate)
    outer.register(gate.epoll, select.EPOLLIN)
    for number in range(first, first + count):
        hub, name = Daemon.new_hub(), f"n{number}"
        node = Node(name, Hardware(1, 1024), tempfile.mkdtemp(dir=directory), directory)
        daemon = Daemon(hub, Network(wire, hub, join, name, 0), node, keepers=NoKeepers(), cgroups=NoCgroups())
        daemons[hub.epoll.fileno()] = daemon, hub
        outer.register(hub.epoll, select.EPOLLIN)
    gc.freeze()
    due, ready = dict.fromkeys(daemons, 0.0), list(daemons)
    look_at = 0.0
    while True:
        gate.poll(0.0)
        again = []
        for descriptor in ready:
            if descriptor in daemons:
                daemon, hub = daemons[descriptor]
                due[descriptor] = time.monotonic() + daemon.turn(0.0)
                again += [descriptor] if hub.due else []
                look_at = min(look_at, due[descriptor])
        ready = [*again, *(each for each, _ in outer.poll(0 if again else max(look_at - time.monotonic(), 0.0), 64))]
        if (now := time.monotonic()) >= look_at:
            ready += [descriptor for descriptor, at in due.items() if at <= now]
            look_at = max(min(at for at in [now + 1, *due.values()] if at > now), now + 0.01)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
