"""The controller's side of its agents: who may join, what they missed, and when to give up on one."""

import logging
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from supple.controller.inventory import Inventory
from supple.controller.ledger import Ledger
from supple.controller.links import Links, Presence
from supple.controller.records import Entry
from supple.controller.supervisor import Supervisor
from supple.core import events
from supple.core.errors import UsageError
from supple.formats.hostlist import compress
from supple.formats.text import printable
from supple.protocol.frames import Ticket
from supple.protocol.orders import Dismiss, Enforced, Forget, Health, Hello, Leave, Order, Report, Rules, Stop
from supple.protocol.settings import Settings

log = logging.getLogger(__name__)


class Agents:
    def __init__(
        self,
        ledger: Ledger,
        supervisor: Supervisor,
        inventory: Inventory,
        links: Links,
        settings: Settings,
        rules: Rules,
    ) -> None:
        self._ledger, self._supervisor, self._inventory, self._links = ledger, supervisor, inventory, links
        self._settings, self._rules = settings, rules
        self._local = set(settings.node_names)
        self._answers: dict[Ticket, list[Order]] = {}
        self._ended: list[tuple[Presence, Report]] = []

    @property
    def all_here(self) -> bool:
        return len(self._links.nodes) >= len(self._local.union(self._ledger.nodes))

    def restore(self, now: float) -> None:
        """Bring a freshly loaded ledger's nodes in line with the links and the cluster's layout."""
        for node in list(self._ledger.state.machine.nodes.values()):
            if node.name in self._links.nodes:
                self._ledger.apply(events.NodeUp(node.name, node.total.cpus, node.total.memory, node.gpus), now)
            elif (
                node.name in self._local
                or node.busy
                or (self._settings.listen and self._ledger.nodes[node.name].joined)
            ):
                self._links.await_node(node.name)
            else:
                self._inventory.remove(node, now)
        for name in self._supervisor.stays.restore() - self._links.nodes.keys():
            self._links.await_node(name)
        self._inventory.survey(now)

    def arrive_and_leave(self, letters: Sequence[tuple[Ticket, Hello | None]], now: float) -> None:
        """Before all else in a turn, so that no order is under way when a Hello shows what is missing."""
        arrived: dict[str, tuple[Hello, str]] = {}  # with the identity that the node had
        gone = []
        for ticket, hello in letters:
            if hello is None:
                if (name := self._links.remove(ticket)) and (node := self._ledger.state.machine.nodes.get(name)):
                    self._ledger.apply(events.NodeDown(node), now)
                    gone.append(name)
            else:
                known = self._ledger.nodes.get(hello.name)
                if self._admit(ticket, hello, now) and hello.hardware.cpus:
                    arrived[hello.name] = hello, arrived.get(hello.name, (hello, known.identity if known else ""))[1]
        for names, state in ((gone, "down"), (list(arrived), "up")):
            if names:
                log.info("%s: %s", state, compress(names))
        if arrived:
            self._reconcile(arrived, now)

    def hear(self, ticket: Ticket, news: object, now: float) -> None:
        presence = self._links.agents.get(ticket)
        if presence is None:
            return  # its agent has a newer link, or has been turned away
        if isinstance(news, Report):
            self._report(presence, news, now)
        elif isinstance(news, Health):
            presence.health = news.problem
            self._inventory.equip(presence.name, now)
        elif isinstance(news, Enforced):
            presence.enforces = news.controls

    def take_answers(self) -> dict[Ticket, list[Order]]:
        """To send after the commit, and before the turn's other orders."""
        answers, ended, self._answers, self._ended = self._answers, self._ended, {}, []
        custom, entries = bool(self._settings.checkpoints or self._settings.multi_user), self._ledger.entries
        for presence, report in ended:
            tidy = (presence.hello.joined or custom) and report.key[0] not in entries
            answers.setdefault(presence.ticket, []).append(Forget(report.key, tidy))
        return answers

    def seconds_to_expiry(self) -> float:
        return self._settings.lease_seconds - self._links.longest_silence()

    def expire_leases(self, now: float) -> None:
        if names := self._links.take_silent(self._settings.lease_seconds):
            log.warning("the lease has run out: %s", compress(names))
            for name, id in self._supervisor.stays.give_up(set(names)).items():
                self._drain(name, f"it was lost before the epilog of job {id}", now)
            self._supervisor.give_up(set(names), f"its node was silent for {self._settings.lease_seconds:g} s", now)

    def _drain(self, name: str, reason: str, now: float) -> None:
        if name in self._ledger.nodes and self._ledger.nodes[name].drained is None:
            log.warning("draining %s: %s", name, printable(reason))
            self._inventory.drain([name], reason, now)

    def _admit(self, ticket: Ticket, hello: Hello, now: float) -> bool:
        try:
            self._check(ticket, hello)
            if hello.hardware.cpus:
                self._inventory.add(hello, now)
        except UsageError as error:
            log.warning("turned the agent of %s away: %s", hello.name, error)
            self._answers[ticket] = [Dismiss(str(error)) if hello.joined else Leave(str(error))]
            return False
        self._links.add(ticket, hello, now)
        self._inventory.equip(hello.name, now)
        self._answers[ticket] = [self._rules]
        return True

    def _check(self, ticket: Ticket, hello: Hello) -> None:
        present = self._links.nodes.get(hello.name)
        if self._settings.multi_user and not hello.privileged:
            raise UsageError("this cluster has many users, so its agents must run as root")
        if self._links.is_stale(ticket, hello):
            raise UsageError("it has joined again since")
        taken = hello.name in self._local or (present and present.hello.identity != hello.identity)
        if taken and hello.joined and hello.hardware.cpus:
            raise UsageError(f"the cluster already has a node named {hello.name}; give this one another --name")

    def _reconcile(self, arrived: dict[str, tuple[Hello, str]], now: float) -> None:
        supervisor = self._supervisor
        reported = {(name, report.key) for name, (hello, _) in arrived.items() for report in hello.reports}
        missed: dict[Entry, list[int]] = {}
        for entry, serial, process in supervisor.launches_on(arrived.keys()):
            key, (hello, identity) = (entry.job.number, serial), arrived[process.node]
            if (process.node, key) in reported:
                if entry.shared:  # the node may have missed a resize
                    entry.shared.pop(self._ledger.state.machine.nodes[process.node], None)
                self._ledger.to_supervise[entry.job.number] = entry
                if process.signal:
                    supervisor.order_stop(key, process, now)
            elif identity.split()[-1:] != hello.identity.split()[-1:]:  # an earlier release left the host out
                loss = "its node was restarted, so how it ended is not known"
                lost = _has_rebooted(identity, hello.identity)
                supervisor.observe(Report(key, ended=now, error=loss, fatal=True, lost=lost), now)
            elif process.signal or supervisor.departs(key):
                supervisor.observe(Report(key, ended=now, stopped=True), now)
            else:
                missed.setdefault(entry, []).append(serial)
        for entry, serials in missed.items():
            supervisor.order_launch(entry, serials, now)
        for name, (hello, _) in arrived.items():
            for report in hello.reports if name in self._links.nodes else ():
                self._report(self._links.nodes[name], report, now)
        supervisor.stays.repeat(arrived.keys())  # last, or one that has ended would be forgotten and then run again

    def _report(self, presence: Presence, report: Report, now: float) -> None:
        if presence.behind:
            times = {name: time + presence.behind for name in ("started", "ended") if (time := getattr(report, name))}
            report = replace(report, **times)
        known = self._supervisor.observe(report, now, presence.name)
        if report.key[1] < 0 and report.error:
            self._drain(presence.name, report.error, now)
        if report.ended:
            self._ended.append((presence, report))
        elif not known:
            self._answers.setdefault(presence.ticket, []).append(Stop(report.key, signal.SIGKILL, 0.0))


def _has_rebooted(old: str, new: str) -> bool:
    """The same host with another boot id, which is the one proof that nothing of the old runs any more."""
    before, after = old.partition("/")[0].split(), new.partition("/")[0].split()
    return before[:1] == after[:1] and before != after
