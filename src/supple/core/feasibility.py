"""Says why a request could not run even on an empty machine."""

from typing import Final

from msgspec.structs import replace

from supple.core.machine import Machine, Node, units_when_empty
from supple.core.request import Request, request_for

MOST_LISTED: Final = 40


def impossibility(machine: Machine, request: Request) -> str:
    """The reason, or an empty string. What is drained, down or failed counts: it may come back."""
    if not request.plain and (unknown := (request.only | request.exclude).difference(machine.nodes)):
        return f"there is no node {min(unknown)!r}; `supple nodes` lists them"
    if machine.usable_for(request):
        return ""
    nodes = [
        node
        for name, node in machine.nodes.items()
        if (not request.only or name in request.only) and name not in request.exclude
    ]
    most = units_when_mended(request, nodes)
    if most >= request.smallest:
        return ""
    suitable = [node for node in nodes if _has_features(request, node)]
    if nodes and not suitable:
        return _lacking_features(request, nodes)
    nodes = [node for node in suitable if not request.gpu_type or request.gpu_type in node.gpu_types]
    if suitable and not nodes:
        types = _listed({name for node in suitable for name in node.gpu_types if name}, "none of a known type")
        return f"it needs GPUs of type {request.gpu_type}, and the nodes that it may use have {types}"
    return _lacking_amounts(request, nodes, most)


def units_when_mended(request: Request, nodes: list[Node]) -> int:
    """What the nodes hold if they are empty, and all their features work."""
    if request.constraint is None:
        return units_when_empty(request, nodes)
    unconstrained = request_for(replace(request.spec, constraint=""))
    return units_when_empty(unconstrained, [node for node in nodes if _has_features(request, node)])


def _has_features(request: Request, node: Node) -> bool:
    return request.constraint is None or request.constraint.met_by(node.all_features)


def _lacking_features(request: Request, nodes: list[Node]) -> str:
    assert request.constraint is not None
    offered = {name for features in {node.all_features for node in nodes} for name in features}
    unknown = request.constraint.names - offered
    lack = f"has the feature {min(unknown)}" if unknown else f"meets the constraint {request.spec.constraint}"
    return f"no node that it may use {lack}; between them they have {_listed(offered, 'no features')}"


def _listed(names: set[str], otherwise: str) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(sorted(names)[:MOST_LISTED]) + more or otherwise


def _lacking_amounts(request: Request, nodes: list[Node], most: int) -> str:
    needed = request.spec.fewest_nodes
    if needed > len(nodes):
        return f"it needs {needed} node{'s' * (needed > 1)}, and the cluster has {len(nodes)} that it may use"
    which = "that it may use " if request.selective else ""
    for noun, asked, largest in (
        ("CPUs", request.cpus, max(node.total.cpus for node in nodes)),
        ("MiB of memory", request.memory + request.node_memory, max(node.total.memory for node in nodes)),
        (
            f"{request.gpu_type} GPUs".lstrip(),
            request.gpus_for(1),
            max(node.total.gpus_of(request.gpu_type) for node in nodes),
        ),
    ):
        if asked > largest:
            noun = noun.removesuffix("s") if asked == 1 else noun
            return f"it needs {asked} {noun} on one node, and the largest node {which}has {largest}"
    cpus = sum(node.total.cpus for node in nodes)
    if request.smallest * request.cpus > cpus:
        return f"it needs {request.smallest * request.cpus} CPUs, and the nodes that it may use have {cpus}"
    if request.near and units_when_mended(request_for(replace(request.spec, near=False)), nodes) >= request.smallest:
        near = max(node.near_cpus for node in nodes)
        offer = f"a GPU is sure of at most {near} there" if near else "no node knows which those are"
        return f"it needs all its CPUs near its GPUs, and {offer}; leave out --gres-flags=enforce-binding"
    return f"it needs size {request.smallest}, and with the rest of its request the cluster holds at most {most}"
