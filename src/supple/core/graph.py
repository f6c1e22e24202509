"""What a failure takes out of service, and which features reach each node.

An entity is out if it has failed, or if what contains it, anything that it depends on, all the switches that
connect it or all the supplies that power it are out. Storage that is out only takes its features away.
"""

from collections.abc import Mapping

from supple.core.entities import NODE, STORAGE, SWITCH, Entity
from supple.core.errors import UsageError


class Need:
    """An entity stays in service only while one of some others does."""

    __slots__ = ("choices", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.choices = 0


class Graph:
    """No relation may form a loop by itself. Several together may, as when a rack contains its own supply."""

    def __init__(self, entities: Mapping[str, Entity]) -> None:
        self.entities = entities
        self.needs: dict[str, list[Need]] = {}  # by each entity that can meet them
        self.sources: dict[str, list[str]] = {}  # the entities that pass their features on to each
        links: dict[str, Need] = {}
        feeds: dict[str, Need] = {}
        for name, entity in entities.items():
            for other in entity.depends_on:
                self._add(other, Need(name))
            for other in entity.contains:
                self._add(name, Need(other))
                if self.kind(other) not in (SWITCH, STORAGE):  # they may serve nodes outside it
                    self.sources.setdefault(other, []).append(name)
            for other in entity.connects:
                if entity.kind != STORAGE:
                    self._add(name, links.setdefault(other, Need(other)))
                if self.kind(other) != STORAGE:
                    self.sources.setdefault(other, []).append(name)
            for other in entity.powers:
                self._add(name, feeds.setdefault(other, Need(other)))
        self._sound = Survey(self, {}, None)

    def kind(self, name: str) -> str:
        return self.entities[name].kind if name in self.entities else NODE

    def provides(self, name: str) -> list[str]:
        return self.entities[name].provides if name in self.entities else []

    def gpu_types(self, name: str, found: list[str]) -> list[str]:
        """Those of a node's GPUs, given those that were discovered. UsageError if the file counts them wrongly."""
        declared = self.entities[name].gpu_types if name in self.entities else []
        if len(declared) <= 1 or not found:
            return declared * len(found) or found
        if len(declared) != len(found):
            raise UsageError(f"the cluster file lists {len(declared)} gpu_types for {name}, which has {len(found)}")
        return declared

    def survey(self, failed: Mapping[str, str]) -> "Survey":
        """`failed` gives a reason, or an empty string, for each entity that has failed by itself."""
        faults = {
            name: f"{self.kind(name)} {name} has failed" + (f": {failed[name]}" if failed[name] else "")
            for name in sorted(failed)
        }
        lost: dict[Need, int] = {}
        spreading = list(faults)
        while spreading:
            name = spreading.pop()
            for need in self.needs.get(name, []):
                lost[need] = lost.get(need, 0) + 1
                if lost[need] == need.choices and need.name not in faults:
                    faults[need.name] = faults[name]
                    spreading.append(need.name)
        return Survey(self, faults, self._sound) if faults else self._sound

    def _add(self, name: str, need: Need) -> None:
        need.choices += 1
        self.needs.setdefault(name, []).append(need)


class Survey:
    """The state of a graph under some failures. Nodes that are alike share one set of features."""

    def __init__(self, graph: Graph, faults: dict[str, str], sound: "Survey | None") -> None:
        self.faults = faults  # of all that is out of service
        self._graph = graph
        self._sound = sound
        self._features: dict[tuple[tuple[str, ...], tuple[str, ...]], frozenset[str]] = {}
        self._outages: dict[str, dict[str, str]] = {}

    def fault(self, name: str) -> str:
        """The failure that keeps it out of service, or an empty string."""
        return self.faults.get(name, "")

    def features(self, name: str) -> frozenset[str]:
        sources, own = tuple(self._graph.sources.get(name, [])), tuple(self._graph.provides(name))
        features = self._features.get((sources, own))
        if features is None:
            found = set(own)
            for source in sources:
                if source not in self.faults:
                    found.add(source)
                    found.update(self.features(source))
            features = self._features[sources, own] = frozenset(found)
        return features

    def all_features(self, name: str) -> frozenset[str]:
        """As if nothing had failed."""
        return (self._sound or self).features(name)

    def outages(self, name: str) -> dict[str, str]:
        """For each feature that it has lost, a failure that took it."""
        if name not in self._outages:
            causes: dict[str, str] = {}
            for source in self._graph.sources.get(name, []):
                if source in self.faults:
                    causes |= dict.fromkeys([source, *self.all_features(source)], self.faults[source])
                else:
                    causes |= self.outages(source)
            working = self.features(name)
            self._outages[name] = {feature: cause for feature, cause in causes.items() if feature not in working}
        return self._outages[name]
