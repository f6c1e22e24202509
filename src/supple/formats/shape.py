"""Turns Slurm's many ways to describe resources into one request."""

from math import inf

from msgspec.structs import replace

from supple.core.errors import UsageError
from supple.core.spec import MANAGED, MAX_SIZE, Spec
from supple.formats.options import Options
from supple.formats.values import Gpus


def build_request(options: Options) -> tuple[Spec, int]:
    """The request, and the number of tasks in each of its units (0 if no count was named)."""
    only = tuple(dict.fromkeys(options.get("nodelist", ())))
    per_node = options.get("ntasks-per-node", 0)
    if by_task := "ntasks" in options:
        sizes, tasks = options["ntasks"], 1
        fewest, most = _node_bounds(options, len(only))
    else:
        sizes, tasks = options.get("nodes") or (len(only) or 1,), per_node
        fewest, most = 1, MAX_SIZE
    if "mem" in options and "mem-per-cpu" in options:
        raise UsageError("give --mem or --mem-per-cpu, not both")
    cpus = options.get("cpus-per-task", 1) * (tasks or 1)
    warning = options.get("signal", (0, None))[1]
    total, per_task = options.get("gpus", Gpus()), options.get("gpus-per-task", Gpus())
    on_node = options.get("gpus-per-node", Gpus())
    on_node = on_node if on_node.number else options.get("gres", Gpus())
    asked = [gpus for gpus in (total, per_task, on_node) if gpus.number]
    request = Spec(
        smallest=sizes[0],
        largest=sizes[-1],
        preferred=options.get("prefer", sizes[-1]),
        choices=sizes if isinstance(sizes, tuple) and len(sizes) > 1 else (),
        cpus=cpus,
        memory=options.get("mem-per-cpu", 0) * cpus,
        gpus=per_task.number * (tasks or 1),
        node_memory=options.get("mem", 0),
        node_gpus=on_node.number,
        min_nodes=fewest,
        max_nodes=most,
        units_per_node=(per_node or MAX_SIZE) if by_task else 1 if sizes[-1] > 1 else MAX_SIZE,
        only=only,
        exclude=tuple(options.get("exclude", ())),
        limit=options.get("time", inf),
        mode=options.get("elastic", MANAGED if "evolving" in options else ""),
        evolving="evolving" in options,
        grace=options.get("grace", 30.0 if warning is None else warning),
        service=options.get("qos", ""),
        account=options.get("account", ""),
        partition=options.get("partition", ""),
        reservation=options.get("reservation", ""),
        requeue=False if "no-requeue" in options else options.get("requeue"),
        constraint=options.get("constraint", ""),
        gpu_type=_gpu_type(asked),
        near=bool(asked) and options.get("gres-flags", False),
    )
    if total.number:
        request = _with_total_gpus(request, total.number)
    request.check()
    return request, tasks


def _gpu_type(asked: list[Gpus]) -> str:
    types = sorted({gpus.type for gpus in asked if gpus.type})
    if len(types) > 1:
        raise UsageError(f"a job can ask for only one type of GPU, not {' and '.join(types)}")
    return types[0] if types else ""


def _node_bounds(options: Options, named: int) -> tuple[int, int]:
    """With -n, the size counts tasks, and -N only bounds the nodes that they lie on."""
    tasks, nodes = options["ntasks"], options.get("nodes")
    elastic = "elastic" in options or "evolving" in options
    if nodes is None:
        return (1 if elastic else max(min(named, tasks[0]), 1)), MAX_SIZE
    if isinstance(nodes, tuple) and len(nodes) > 1:
        raise UsageError("beside -n, -N takes a number or a range, not a list")
    if elastic and ((nodes[0] > 1 and len(tasks) > 1) or (len(nodes) > 1 and len(tasks) == 1)):
        raise UsageError(
            "an elastic job changes its tasks or its nodes, not both: give -n alone, or -N with --ntasks-per-node"
        )
    return nodes[0], nodes[-1]


def _with_total_gpus(request: Spec, total: int) -> Spec:
    fixed = request.smallest == request.largest
    if request.gpus or request.node_gpus:
        raise UsageError("give --gpus, or GPUs for each task or node, not both")
    if request.min_nodes == request.max_nodes and total % request.min_nodes == 0:
        return replace(request, node_gpus=total // request.min_nodes)
    if fixed and total % request.smallest == 0:
        return replace(request, gpus=total // request.smallest)
    if request.min_nodes == 1 and request.units_per_node >= request.largest:
        return replace(request, node_gpus=total, max_nodes=1)
    raise UsageError(f"--gpus {total} does not divide among the job's nodes; use --gpus-per-node or --gpus-per-task")
