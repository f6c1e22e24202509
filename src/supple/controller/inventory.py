"""What the cluster is made of: the nodes that agents found, the cluster file's entities, and what has failed."""

import logging
from functools import partial
from math import inf

from msgspec import Struct

from supple.controller.errands import Errands, run_line
from supple.controller.ledger import Ledger
from supple.controller.links import Links
from supple.controller.records import NodeRecord
from supple.core import events
from supple.core.entities import NODE
from supple.core.errors import UsageError
from supple.core.graph import Graph
from supple.core.machine import Node
from supple.protocol.hardware import Gpu, Hardware
from supple.protocol.orders import Hello
from supple.protocol.settings import Settings

log = logging.getLogger(__name__)

UNCHECKED = "its health check has yet to run"


class Checked(Struct):
    entity: str
    problem: str


class Checks:
    """Runs the entities' checks, each again a while after it has last ended."""

    def __init__(self, errands: Errands) -> None:
        self._errands = errands
        self._settings = Settings()
        self._due: dict[str, float] = {}

    @property
    def next(self) -> float:
        return min(self._due.values(), default=inf)

    def follow(self, settings: Settings) -> None:
        checked = [name for name, entity in settings.entities.items() if entity.check]
        self._settings, self._due = settings, {name: inf if self._due.get(name) == inf else 0.0 for name in checked}

    def start_due(self, now: float) -> None:
        for name in [name for name, due in self._due.items() if due <= now]:
            self._due[name] = inf
            line, seconds = self._settings.entities[name].check, self._settings.hooks.timeout_seconds
            self._errands.start(partial(_check, name, line, seconds))

    def ended(self, name: str, now: float) -> None:
        if name in self._due:
            self._due[name] = now + self._settings.hooks.check_seconds


def _check(name: str, line: str, seconds: float) -> Checked:
    return Checked(name, run_line(line, [name], seconds))


class Inventory:
    def __init__(self, ledger: Ledger, links: Links, settings: Settings) -> None:
        self.entities = settings.entities
        self._ledger, self._links, self._checks_health = ledger, links, bool(settings.hooks.health)
        self._graph = Graph(self.entities)
        for name, checked in list(ledger.faults):
            if name not in self.entities or (checked and not self.entities[name].check):
                self._set_fault(name, checked, None)
        self._survey = self._graph.survey({})

    def hardware(self, name: str) -> Hardware:
        record = self._ledger.nodes[name]
        return record.hardware or Hardware(record.cpus, record.memory, [Gpu(gpu) for gpu in record.gpus])

    @property
    def faults(self) -> dict[str, str]:
        """Of all that is out of service."""
        return self._survey.faults

    def add(self, hello: Hello, now: float) -> None:
        ledger, found = self._ledger, hello.hardware
        if (kind := self._graph.kind(hello.name)) != NODE:
            raise UsageError(f"the cluster file has a {kind} named {hello.name}; give this node another --name")
        self._graph.gpu_types(hello.name, [gpu.type for gpu in found.gpus])  # refuses a file that counts them wrongly
        ledger.apply(events.NodeUp(hello.name, found.cpus, found.memory, [gpu.name for gpu in found.gpus]), now)
        node = ledger.state.machine.nodes[hello.name]
        total = node.total  # a busy node keeps the memory that it had
        record = NodeRecord(
            node.name, total.cpus, total.memory, node.gpus, node.drained, hello.identity, found, hello.joined
        )
        ledger.nodes_changed |= ledger.nodes.get(node.name) != record
        ledger.nodes[node.name] = record
        ledger.has_joined |= hello.joined

    def remove(self, node: Node, now: float) -> None:
        self._ledger.apply(events.NodeDown(node, remove=True), now)
        del self._ledger.nodes[node.name]

    def forget(self, names: list[str], now: float) -> None:
        nodes = self._ledger.state.machine.nodes
        for name in names:
            if name not in nodes:
                raise UsageError(f"there is no node {name!r}; `supple nodes` lists them")
            if nodes[name].up or nodes[name].busy:
                problem = "is up; stop its agent first" if nodes[name].up else "has jobs until its lease runs out"
                raise UsageError(f"node {name} {problem}")
        for name in dict.fromkeys(names):
            self.remove(nodes[name], now)
        self._ledger.nodes_changed = True

    def drain(self, names: list[str], reason: str | None, now: float) -> None:
        """All of them or none, so that a typing mistake changes nothing."""
        ledger, nodes = self._ledger, self._ledger.state.machine.nodes
        others = [name for name in names if name not in nodes]
        for name in others:
            if self._graph.kind(name) == NODE:
                raise UsageError(f"there is no node {name!r}; `supple nodes --tree` lists all that can be drained")
        for name in names:
            if name in nodes:
                ledger.apply(events.Drain(nodes[name], reason), now)
                ledger.nodes[name].drained, ledger.nodes_changed = reason, True
            else:
                self._set_fault(name, False, reason if reason is None else reason or "it is drained")
        if others:
            self.survey(now)

    def take_check(self, checked: Checked, now: float) -> None:
        entity = self.entities.get(checked.entity)
        if entity and entity.check and self._ledger.faults.get((checked.entity, True), "") != checked.problem:
            log.warning(
                "%s %s %s",
                entity.kind,
                checked.entity,
                f"has failed: {checked.problem}" if checked.problem else "works",
            )
            self._set_fault(checked.entity, True, checked.problem or None)
            self.survey(now)

    def survey(self, now: float) -> None:
        self._survey = self._graph.survey({name: reason for (name, _), reason in self._ledger.faults.items()})
        for name in self._ledger.state.machine.nodes:
            self.equip(name, now)

    def equip(self, name: str, now: float) -> None:
        node, survey = self._ledger.state.machine.nodes.get(name), self._survey
        if node is None:
            return
        found, presence = self.hardware(name), self._links.nodes.get(name)
        health = presence.health if presence and self._checks_health else ""
        fault = survey.fault(name) or (UNCHECKED if health is None else health)
        types = [gpu.type for gpu in found.gpus]
        try:
            types = self._graph.gpu_types(name, types)
        except UsageError as error:
            fault = fault or str(error)
        working, every = survey.features(name).union(found.features), survey.all_features(name).union(found.features)
        self._ledger.apply(events.Equip(node, working, every, types, found.near_cpus, fault, survey.outages(name)), now)

    def _set_fault(self, name: str, checked: bool, reason: str | None) -> None:
        self._ledger.faults.pop((name, checked), None)
        self._ledger.faults |= {} if reason is None else {(name, checked): reason}
        self._ledger.nodes_changed = True
