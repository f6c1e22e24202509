"""The cluster as a tree of its parts, for `supple nodes --tree`."""

import re
from collections import Counter
from itertools import groupby

from msgspec import Struct

from supple.core.entities import NODE, POOL, POWER, RACK, RELATIONS, STORAGE, SWITCH, Entity
from supple.formats import hostlist
from supple.formats.text import counted, printable
from supple.protocol.hardware import Domain, NodeParts

SOCKET, NUMA, CORES, CPUS, MEMORY, GPU = "socket", "numa", "cores", "cpus", "memory", "gpu"
UP, OUT, ABSENT, FREE, USED = "up", "failed", "absent", "free", "used"

_ORDER = (POOL, RACK, POWER, SWITCH, STORAGE, NODE)


class Part(Struct):
    name: str  # for cores, the numbers of their CPUs
    kind: str
    state: str = ""
    reason: str = ""  # why it is out
    provides: list[str] = []  # for a GPU, its type
    relations: dict[str, list[str]] = {}  # all but those that `children` shows
    children: list["Part"] = []
    amount: int = 0  # of cores or CPUs, or MiB of memory


def build(entities: dict[str, Entity], faults: dict[str, str], nodes: list[NodeParts]) -> list[Part]:
    """Each part appears once: in its rack, or else in its first pool. A node that has not joined is absent."""
    parts = {name: Part(name, entity.kind, UP, provides=entity.provides) for name, entity in entities.items()}
    named = [other for entity in entities.values() for relation in RELATIONS for other in getattr(entity, relation)]
    for name in dict.fromkeys([*entities, *named]):
        if parts.setdefault(name, Part(name, NODE)).kind == NODE:
            parts[name].state = ABSENT
    parts |= {node.name: _node(node) for node in nodes}
    parents: dict[str, str] = {}
    for name, entity in sorted(entities.items(), key=lambda item: item[1].kind != RACK):
        parents |= {other: name for other in entity.contains if other not in parents}
        lists = {relation: getattr(entity, relation) for relation in RELATIONS}
        lists["contains"] = [other for other in entity.contains if parents[other] != name]
        parts[name].relations = {relation: others for relation, others in lists.items() if others}
    roots: list[Part] = []
    for part in sorted(parts.values(), key=lambda part: (_ORDER.index(part.kind), _natural(part.name))):
        if reason := faults.get(part.name):
            part.state, part.reason = OUT, reason
        (parts[parents[part.name]].children if part.name in parents else roots).append(part)
    return roots


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _node(node: NodeParts) -> Part:
    hardware, gpus = node.hardware, dict[int, list[Part]]()
    for gpu, name in zip(hardware.gpus, node.gpu_types or [gpu.type for gpu in hardware.gpus], strict=True):
        state = FREE if gpu.name in node.free_gpus else USED
        gpus.setdefault(gpu.numa, []).append(Part(gpu.name, GPU, state, provides=[name] if name else []))
    children = [
        Part(str(socket), SOCKET, children=[_domain(domain, gpus.pop(domain.numa, [])) for domain in domains])
        for socket, domains in groupby(hardware.domains, key=lambda domain: domain.socket)
    ] or [Part("", CPUS, amount=hardware.cpus), Part("", MEMORY, amount=hardware.memory)]
    children += [gpu for unplaced in gpus.values() for gpu in unplaced]
    return Part(node.name, NODE, node.state, provides=sorted(node.features), children=children)


def _domain(domain: Domain, gpus: list[Part]) -> Part:
    spans: list[list[int]] = []
    for cpu in sorted([cpu for core in domain.cores for cpu in core]):
        if spans and spans[-1][1] == cpu - 1:
            spans[-1][1] = cpu
        else:
            spans.append([cpu, cpu])
    cpus = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    children = [Part(cpus, CORES, amount=len(domain.cores)), Part("", MEMORY, amount=domain.memory), *gpus]
    return Part(str(domain.numa), NUMA, children=children)


def lines(parts: list[Part]) -> list[str]:
    """Neighbouring nodes that would read the same but for their names share an entry."""
    shown: list[str] = []
    entries = [(part.name, part.kind, _details(part), _inside(part)) for part in parts]
    for _, group in groupby(entries, key=lambda entry: entry[1:] if entry[1] == NODE else entry):
        alike = list(group)
        _, kind, details, inside = alike[0]
        shown.append(printable(f"{kind} {hostlist.compress([entry[0] for entry in alike])}{details}"))
        shown += [f"  {line}" for line in inside]
    return shown


def _details(part: Part) -> str:
    notes = [f"{part.state} ({part.reason})" if part.reason else part.state, _amounts(part.children)]
    notes.append(f"provides {','.join(part.provides)}" if part.provides else "")
    for relation, others in part.relations.items():
        notes.append(f"{relation.replace('_', ' ')} {hostlist.compress(sorted(others, key=_natural))}")
    return f": {'; '.join(filter(None, notes))}" if any(notes) else ""


def _inside(part: Part) -> list[str]:
    return lines([child for child in part.children if child.kind not in (CORES, CPUS, MEMORY, GPU)])


def _amounts(parts: list[Part]) -> str:
    """Like nodes differ by a few MiB and in the names of their GPUs, so neither is shown."""
    amounts = []
    for part in parts:
        if part.kind == CORES:
            amounts.append(f"{counted(part.amount, 'core')} (CPU{'s' * (not part.name.isdecimal())} {part.name})")
        elif part.kind == CPUS:
            amounts.append(counted(part.amount, "CPU"))
        elif part.kind == MEMORY:
            amounts.append(f"{part.amount / 1024:.0f} GiB" if part.amount >= 4096 else f"{part.amount} MiB")
    gpus = [(" ".join([*part.provides, "GPU"]), part.state) for part in parts if part.kind == GPU]
    for noun, count in Counter(noun for noun, _ in gpus).items():
        amounts.append(f"{counted(count, noun)} ({gpus.count((noun, FREE))} free)")
    return ", ".join(amounts)
