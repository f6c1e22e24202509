"""The controller's side of its agents: who is there, what they missed, and when to give up on one."""

import logging
import signal
from math import inf

from supple.controller.ledger import Ledger
from supple.controller.supervisor import Supervisor
from supple.core import events
from supple.core.errors import UsageError
from supple.protocol.orders import Forget, Hello, Leave, Order, Report, Stop

log = logging.getLogger(__name__)

Peer = object  # whatever the transport uses to tell connections apart


class Links:
    """The agents that are connected. This outlives a reload of the ledger."""

    def __init__(self) -> None:
        self.peers: dict[str, Peer] = {}
        self.pids: dict[str, int] = {}
        self.names: dict[Peer, str] = {}
        self.silent_since: dict[str, float] = {}

    def add(self, peer: Peer, hello: Hello) -> None:
        self.names.pop(self.peers.get(hello.name), None)
        self.peers[hello.name], self.pids[hello.name], self.names[peer] = peer, hello.pid, hello.name
        self.silent_since.pop(hello.name, None)

    def remove(self, peer: Peer, now: float) -> str:
        name = self.names.pop(peer)
        del self.peers[name], self.pids[name]
        self.silent_since[name] = now
        return name


class Agents:
    def __init__(self, ledger: Ledger, supervisor: Supervisor, links: Links, lease: float) -> None:
        self.answers: list[tuple[Peer, Order]] = []  # to send after the commit
        self._ledger = ledger
        self._supervisor = supervisor
        self._links = links
        self._lease = lease

    def restore(self, expected: list[str], now: float) -> None:
        """Bring a freshly loaded ledger's nodes in line with the links and the cluster's layout."""
        for node in list(self._ledger.state.machine.nodes.values()):
            if node.name in self._links.peers:
                node.up = True
            elif node.name in expected or node.busy:
                self._links.silent_since.setdefault(node.name, now)
            else:
                self._ledger.apply(events.NodeDown(node, remove=True), now)
        self._ledger.state.machine.refresh()

    def hello(self, peer: Peer, hello: Hello, now: float) -> None:
        ledger = self._ledger
        try:
            ledger.apply(events.NodeUp(hello.name, hello.cpus, hello.memory, hello.gpus), now)
        except UsageError as error:
            log.warning("turned an agent away: %s", error)
            self.answers.append((peer, Leave(str(error))))
            return
        log.info("node %s is up, with agent %d", hello.name, hello.pid)
        self._links.add(peer, hello)
        remembers = ledger.identities.get(hello.name) == hello.identity
        ledger.identities[hello.name], ledger.nodes_changed = hello.identity, True
        self._supervisor.orders = [pair for pair in self._supervisor.orders if pair[0] != hello.name]
        reported = {report.key for report in hello.reports}
        for key, process in self._supervisor.launches_on(hello.name).items():
            if key in reported:
                if process.signal:
                    self._supervisor.order_stop(key, process, now)
            elif not remembers:
                loss = "its node was restarted, so how it ended is not known"
                self._supervisor.observe(Report(key, ended=now, error=loss, fatal=True), now)
            elif process.signal or self._supervisor.departs(key):
                self._supervisor.observe(Report(key, ended=now, stopped=True), now)
            else:
                self._supervisor.order_launch(key, now)
        for report in hello.reports:
            self.report(peer, report, now)

    def report(self, peer: Peer, report: Report, now: float) -> None:
        known = self._supervisor.observe(report, now)
        if report.ended:
            self.answers.append((peer, Forget(report.key)))
        elif not known:
            self.answers.append((peer, Stop(report.key, signal.SIGKILL, 0.0)))

    def lost(self, peer: Peer, now: float) -> None:
        if peer in self._links.names:
            name = self._links.remove(peer, now)
            log.info("node %s is down", name)
            if node := self._ledger.state.machine.nodes.get(name):
                self._ledger.apply(events.NodeDown(node), now)

    @property
    def next_expiry(self) -> float:
        return min(self._links.silent_since.values(), default=inf) + self._lease

    def expire_leases(self, now: float) -> None:
        for name, since in list(self._links.silent_since.items()):
            if now >= since + self._lease:
                self._links.silent_since[name] = now
                error = f"its node was silent for {self._lease:g} s"
                for key in self._supervisor.launches_on(name):
                    self._supervisor.observe(Report(key, ended=now, error=error, fatal=True), now)
