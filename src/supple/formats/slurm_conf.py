"""A machine from Slurm's `slurm.conf` and `topology.conf`."""

import re
from collections.abc import Iterator
from math import inf, prod
from pathlib import Path

from supple.core.errors import UsageError
from supple.formats import hostlist, values
from supple.formats.files import open_text, read_rest, read_start
from supple.formats.site import MAX_NODES, UNCOUNTED, Partition, Site, SiteNode
from supple.formats.text import counted, listed

Line = dict[str, str]  # by key in lower case; the first key says what the line is about


def recognises(text: str) -> bool:
    return bool(re.search(r"(?im)^\s*((nodename|partitionname|switchname|clustername)\s*=|include\s)", text))


def read_slurm_conf(paths: list[str]) -> Site:
    config = Config([Path(path) for path in paths])
    for path in config.given:
        config.read(path)
    beside = config.given[0].with_name("topology.conf")
    if "tree" in config.settings.get("topologyplugin", "") and not config.switches and beside.is_file():
        config.read(beside)
    return config.site()


class Config:
    def __init__(self, given: list[Path]) -> None:
        self.given = given
        self.settings: Line = {}
        self.switches: dict[str, list[str]] = {}  # what hangs on each; a switch's name has a slash in front
        self._nodes: dict[str, SiteNode] = {}
        self._features: dict[str, list[str]] = {}
        self._sets: dict[str, Line] = {}
        self._partitions: dict[str, Line] = {}
        self._defaults: dict[str, Line] = {"nodename": {}, "partitionname": {}}
        self._future: set[str] = set()
        self._done: set[Path] = set()
        self._missing: list[str] = []

    def read(self, path: Path) -> None:
        if path.resolve() in self._done:
            return
        self._done.add(path.resolve())
        for number, text in _lines(path):
            try:
                if include := re.fullmatch(r"(?i)include\s+(.+)", text):
                    self._include(include[1], path)
                elif pairs := re.findall(r'(\w+)\s*=\s*("[^"]*"|\S*)', text):
                    self._take({key.lower(): value.strip('"') for key, value in pairs}, text)
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None

    def site(self) -> Site:
        partitions = {name: self._partition(name, line) for name, line in self._partitions.items()}
        named = {name for partition in partitions.values() for name in partition.nodes}
        unknown = sorted(named - self._nodes.keys())
        if not self._nodes or unknown or (self._missing and not named):
            nodes = f"the nodes {listed(unknown)}" if unknown else "the CPUs of its nodes"
            files = listed(self._missing) or "the file that has the NodeName lines"
            raise UsageError(
                f"{self.given[0]} does not describe {nodes}; add {files} with --cluster, or give --processors"
            )
        site = Site(
            [node for name, node in self._nodes.items() if name in named or not named],
            listed([path.name for path in self.given]),
        )
        site.partitions = {name: partition for name, partition in partitions.items() if partition.nodes}
        if "memory" not in self.settings.get("selecttypeparameters", "memory").lower():
            for node in site.nodes:
                node.memory = UNCOUNTED
        if self._missing:
            site.assumptions.append(
                f"The included {listed(self._missing)} was not found, and is taken to add no nodes."
            )
        if self.switches:
            self._find_networks(site)
        return site

    def _include(self, name: str, path: Path) -> None:
        """The files may have been copied from the cluster, so those at hand come before the path as written."""
        base = Path(name).name
        given = [each for each in self.given if each.name.removesuffix(".gz").endswith(base)]
        found = [each for each in (*given, path.with_name(base), path.parent / name) if each.is_file()]
        if found:
            self.read(found[0])
        else:
            self._missing.append(name)

    def _take(self, line: Line, text: str) -> None:
        kind, name = next(iter(line.items()))
        if kind in self._defaults and re.search(r"\s\w+=", name):
            raise ValueError("the quotes here take in more than the names")
        if kind in self._defaults and "{{" in text:
            raise ValueError("this is a template; use the slurm.conf that was made from it, or give --processors")
        if kind in self._defaults and name.upper() == "DEFAULT":
            self._defaults[kind] |= line
        elif kind == "nodename":
            self._add_nodes(self._defaults[kind] | line)
        elif kind == "partitionname":
            self._partitions[name] = self._defaults[kind] | line
        elif kind == "nodeset":
            self._sets[name] = line
        elif kind == "switchname":
            below = [f"/{switch}" for switch in _hosts(line.get("switches", ""))]
            self.switches[f"/{name}"] = below + _hosts(line.get("nodes", ""))
        else:
            self.settings |= line

    def _add_nodes(self, line: Line) -> None:
        if line.get("state", "").upper() == "FUTURE":
            self._future.update(hostlist.expand(line["nodename"]))
            return
        sockets = ("boards", "socketsperboard") if "socketsperboard" in line else ("sockets",)
        counted_cpus = prod(
            values.positive(line.get(key, "1")) for key in (*sockets, "corespersocket", "threadspercore")
        )
        cpus = values.positive(line.get("cpus") or line.get("procs") or str(counted_cpus))
        memory = values.memory(line["realmemory"]) if line.get("realmemory", "1") != "1" else UNCOUNTED
        kinds = re.findall(r"(?:^|,)gpu(:[^,(]*|(?=[,(]|$))", line.get("gres", ""))
        gpus = sum(values.count(last) if (last := kind.rpartition(":")[2]).isdecimal() else 1 for kind in kinds)
        for name in hostlist.expand(line["nodename"]):
            self._nodes[name] = SiteNode(name, cpus, memory, gpus)
            for feature in (line.get("features") or line.get("feature", "")).split(","):
                self._features.setdefault(feature, []).append(name)
        if len(self._nodes) > MAX_NODES or gpus > 1024:
            raise ValueError(f"a machine has at most {MAX_NODES} nodes, and a node 1024 GPUs")

    def _partition(self, name: str, line: Line) -> Partition:
        try:
            nodes = [node for each in _hosts(line.get("nodes", "")) for node in self._members(each)]
            return Partition(
                tuple(dict.fromkeys(nodes)), values.time_limit(line["maxtime"]) if "maxtime" in line else inf
            )
        except ValueError as error:
            raise UsageError(f"{self.given[0]}, partition {name}: {error}") from None

    def _members(self, name: str) -> list[str]:
        if name.upper() == "ALL":
            return list(self._nodes)
        if line := self._sets.get(name):
            return _hosts(line.get("nodes", "")) + self._features.get(line.get("feature", ","), [])
        return [] if name in self._future else [name]

    def _find_networks(self, site: Site) -> None:
        """Slurm lets no job span nodes that no switch joins."""
        links: dict[str, list[str]] = {}
        for switch, below in self.switches.items():
            for name in below:
                links.setdefault(switch, []).append(name)
                links.setdefault(name, []).append(switch)
        networks: dict[str, int] = {}
        for number, node in enumerate(site.nodes):
            reached = [node.name]
            for name in reached:
                if name not in networks:
                    networks[name] = number
                    reached += links.get(name, ())
            node.network = networks[node.name]
        count = len({node.network for node in site.nodes})
        site.assumptions.append(
            f"Its {len(self.switches)} switches form {counted(count, 'network')}, and no job spans two. "
            "Within a network, where a job lies does not change its run time."
        )


def _hosts(text: str) -> list[str]:
    return hostlist.expand(text) if text.strip() else []


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Without comments, and joined where they end in a backslash."""
    with open_text(str(path)) as file:
        text = read_rest(file, read_start(file))
    begun = ""
    for number, line in enumerate(text.split("\n"), 1):
        line = begun + re.split(r"(?<!\\)#", line, maxsplit=1)[0].rstrip()
        if line.endswith("\\"):
            begun = line[:-1]
        else:
            begun = ""
            yield number, line.strip()
