"""An agent's loop, which joins its parts: the uplink, the keepers and the clients on its host."""

import gc
import os
import time
from collections.abc import Mapping
from math import inf
from typing import Protocol

from supple.agent import processes
from supple.agent.agent import Agent
from supple.agent.cgroups import Cgroups
from supple.agent.clients import Clients
from supple.agent.keepers import Keepers
from supple.agent.lease import Lease
from supple.agent.node import Node, identity
from supple.agent.tenants import Tenants
from supple.agent.uplink import Uplink, Way
from supple.core.errors import SuppleError
from supple.protocol.calls import refusal
from supple.protocol.channel import Channel
from supple.protocol.daemon import allow_many_descriptors
from supple.protocol.hub import Hub
from supple.protocol.orders import Answer, Hello, Launch, News, Order, Rules

IDLE_SECONDS = 10.0


class Door(Protocol):
    """How clients find an agent that passes on their calls."""

    def open(self, multi_user: bool) -> None: ...

    def note_problem(self, problem: str) -> None: ...


class Daemon:
    def __init__(
        self,
        hub: Hub,
        way: Way,
        node: Node,
        lease_seconds: float = inf,
        keepers: Keepers | None = None,
        cgroups: Cgroups | None = None,
    ) -> None:
        self._hub, self._node, self._joined = hub, node, way.distant
        self._identity = identity(node.directory)
        self._keepers = keepers or Keepers(hub, node)
        self._uplink = Uplink(hub, way, Lease(node.directory), self, lease_seconds)
        self._tenants = Tenants(
            node, way.distant, cgroups or Cgroups(node.directory.removeprefix("/tmp/").replace("/", "-"))
        )
        self.agent = Agent(node, self._keepers, self._tenants, self._uplink.tell)
        self._clients = Clients(hub, self._uplink.tell)
        self._door: Door | None = None

    @staticmethod
    def new_hub() -> Hub:
        return Hub(refusal)

    def take_clients(self, path: str, door: Door) -> None:
        self._clients.listen(path)
        self._door = door
        allow_many_descriptors()

    def serve(self) -> None:
        processes.become_subreaper()
        gc.freeze()  # keepers then share these pages with the agent for good
        self._keepers.adopt()
        seconds = 0.0
        while not self.agent.leaving:
            seconds = self.turn(seconds)

    def turn(self, seconds: float) -> float:
        """Wait that long at most for something to arrive, and act. Returns how long the next turn may wait."""
        inbox, now = self._hub.poll(seconds), time.monotonic()
        for link, message in inbox:
            if isinstance(link, Channel) and link.user is not None:
                self._clients.hear(link, message)
            elif isinstance(link, Channel) and self._keepers.hear(link, message):
                if message:
                    self.agent.observe(message)
            else:
                self._uplink.hear(link, message, now)
        for report in self._keepers.clear_up():
            self.agent.observe(report)
        wake = min(self._clients.tend(now), now + IDLE_SECONDS)
        if self._keepers.all_known:  # until then, a Hello would leave launches out
            wake = min(wake, self.agent.tend(now), self._uplink.tend(now))
        self._hub.flush()
        seconds = min(wake - now, self._keepers.tend())
        self._hub.flush()
        return seconds

    def close(self) -> bool:
        """Returns whether nothing is left for another agent to adopt."""
        self._keepers.retire_all()
        self._hub.flush()
        deadline = time.monotonic() + 2.0
        while not self.agent.reports and processes.reap()[1] and time.monotonic() < deadline:
            time.sleep(0.005)
        self._tenants.close()
        return not self.agent.reports

    def greet(self, parent: str) -> list[News]:
        node, agent = self._node, self.agent
        hello = Hello(
            name=node.name,
            hardware=node.hardware,
            pid=os.getpid(),
            identity=self._identity,
            attempt=time.monotonic(),
            reports=list(agent.reports.values()),
            joined=self._joined,
            privileged=os.geteuid() == 0,
            parent=parent,
            clock=time.time(),
            health=agent.health,
        )
        return [hello, *(chunk for chunks in agent.untaken.values() for chunk in chunks)]

    def obey(self, order: Order, launch: Launch | None, blobs: Mapping[bytes, bytes]) -> None:
        if isinstance(order, Answer):
            self._clients.answer(order)
            return
        if isinstance(order, Rules) and self._door:
            self._hub.multi_user = order.multi_user
            self._door.open(order.multi_user)
            self._clients.attach()
        self.agent.obey(order, launch, blobs)

    def detached(self, problem: str, refused: bool) -> None:
        """An agent that has never been let in, and has no jobs to look after, gives up when it is refused."""
        self._clients.detach(time.monotonic())
        if self._door:
            self._door.note_problem(problem)
        if refused and self.agent.rules is None and not self.agent.reports:
            raise SuppleError(problem)
