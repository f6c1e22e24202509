"""Says why a request could not run even on an empty machine."""

from supple.core.machine import Machine, units_when_empty
from supple.core.request import Request


def impossibility(machine: Machine, request: Request) -> str:
    """The reason, or an empty string. Drained and down nodes count: they may come back."""
    if not request.plain and (unknown := (request.only | request.exclude).difference(machine.nodes)):
        return f"there is no node {min(unknown)!r}; `supple nodes` lists them"
    if machine.usable_for(request):
        return ""
    nodes = [
        node
        for name, node in machine.nodes.items()
        if (not request.only or name in request.only) and name not in request.exclude
    ]
    most = units_when_empty(request, nodes)
    if most >= request.smallest:
        return ""
    needed = request.spec.fewest_nodes
    if needed > len(nodes):
        return f"it needs {needed} node{'s' * (needed > 1)}, and the cluster has {len(nodes)} that it may use"
    for noun, asked, largest in (
        ("CPUs", request.cpus, max(node.total.cpus for node in nodes)),
        ("MiB of memory", request.memory + request.node_memory, max(node.total.memory for node in nodes)),
        ("GPUs", request.gpus + request.node_gpus, max(node.total.gpus for node in nodes)),
    ):
        if asked > largest:
            noun = noun.removesuffix("s") if asked == 1 else noun
            return f"it needs {asked} {noun} on one node, and the largest node has {largest}"
    cpus = sum(node.total.cpus for node in nodes)
    if request.smallest * request.cpus > cpus:
        return f"it needs {request.smallest * request.cpus} CPUs, and the nodes that it may use have {cpus}"
    return f"it needs size {request.smallest}, and with the rest of its request the cluster holds at most {most}"
