"""What a job's tasks are given: once what they have in common, and for each node what is its own."""

import os
from collections.abc import Iterator
from itertools import groupby
from math import inf

from msgspec import Raw

from supple.controller import outputs
from supple.controller.ledger import Ledger
from supple.controller.outbox import Post
from supple.controller.records import Entry, Process
from supple.core.errors import UsageError
from supple.core.job import Job, Run
from supple.core.machine import Node
from supple.core.spec import MANAGED, WORKERS
from supple.formats import hostlist
from supple.protocol.branch import PIECE_BYTES
from supple.protocol.frames import packed
from supple.protocol.home import Home
from supple.protocol.orders import Files, Hook, Launch, Needs, Place, Share, Task

MAX_FILE_NAME_BYTES = 64 << 20
FORWARDED_BYTES = 2 << 20  # of one job's output that may be under way
LEAST_FORWARDED_BYTES = 32 << 10  # for each task


class Launches:
    def __init__(self, home: Home, user: str) -> None:
        self.user = user
        self._checkpoints = os.fsencode(home.file("checkpoints/"))

    def build(self, ledger: Ledger, entry: Entry, run: Run, serials: list[int]) -> Post:
        """They must all run the same command."""
        job, work, program = entry.job, entry.work, entry.work.program
        request, first = job.request, work.processes[serials[0]]
        layout = {node.name: units for node, units in run.allocation.layout(run.target).items()}
        script = b"" if first.command else work.script
        many = program.each or request.mode == WORKERS or bool(first.command)
        per_unit = (program.tasks or 1) if program.each else 1
        tasks = run.target * per_unit if many else 1
        spans = (
            (many or request.mode == MANAGED) and request.largest > 1 and request.max_nodes > 1 and ledger.has_joined
        )
        filer = _Filer(entry)
        launch = Launch(
            job=job.number,
            user=work.run_as,
            command=first.command or program.command,
            script=script,
            environment=work.environment,
            variables=_joined(_variables(entry, run, layout)),
            workdir=program.workdir,
            umask=program.umask,
            checkpoints=self.checkpoints(entry),
            grace=request.grace,
            needs=Needs(request.cpus, request.memory, request.gpus, request.node_memory),
            slices=per_unit if many and program.bind else 0,
            announce=request.limit < inf or bool(request.mode) or program.each,
            fenced=request.spec.restartable or bool(request.mode and work.processes[serials[-1]].node != job.hosts[0]),
            lines=program.label or program.each,
            label=len(str(tasks - 1)) if program.label else 0,
            window=max(FORWARDED_BYTES // tasks, LEAST_FORWARDED_BYTES),
            spans=spans,
            files=filer.common,
        )
        blobs = {digest: ledger.blob(digest) for digest in (script, work.environment) if digest}
        return Post(_places(entry, run, serials, layout, per_unit, many, filer), launch, blobs)

    def checkpoints(self, entry: Entry) -> bytes:
        return (entry.work.checkpoints or self._checkpoints) + entry.job.id.encode()


def shares(job: Job, run: Run) -> dict[str, Share]:
    found: dict[str, Share] = {}
    number, shared = job.number, run.allocation.node_gpus
    for block in run.allocation.blocks:
        node, ranks = block.node, list(range(block.rank, block.rank + block.units))
        if share := found.get(node.name):
            share.ranks += ranks
            share.gpus += block.gpus
        else:
            found[node.name] = Share(number, ranks, shared.get(node, []) + block.gpus)
    return found


def _places(
    entry: Entry, run: Run, serials: list[int], layout: dict[str, int], per_unit: int, many: bool, filer: "_Filer"
) -> dict[str, Raw]:
    job, processes, cpus = entry.job, entry.work.processes, entry.job.request.cpus
    held, positions = shares(job, run), {name: position for position, name in enumerate(layout)}
    nodes = {node.name: node for node in run.allocation.held} if job.request.gpus or job.request.node_gpus else {}
    places: dict[str, Place] = {}
    for serial in serials:
        process = processes[serial]
        name, rank = process.node, process.rank
        place = places.get(name)
        if place is None:
            place = places[name] = Place(held[name], positions[name], layout[name] * cpus, [])
        number, local = rank * per_unit + process.part, place.share.ranks.index(rank) * per_unit + process.part
        gpus = _gpus(job, run, nodes[name], rank if many else None) if nodes else []
        place.tasks.append(Task(serial, rank, number, local, gpus, filer.files(process, place.position, number, local)))
    orders = {name: packed([place]) for name, place in places.items()}
    if max(map(len, orders.values())) > PIECE_BYTES:
        raise UsageError(f"its tasks on one node take over {PIECE_BYTES} bytes to describe")
    return orders


class _Filer:
    """Works out each task's files. Most jobs' tasks all have the same, which then go with the launch."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._patterns = entry, outputs.patterns(entry)
        self._scopes = [outputs.scope(pattern) for pattern in self._patterns]
        self._alike = self._scopes == [outputs.JOB] * 2
        self._bytes = 0
        self.common = Files(b"", b"", [])
        if self._alike:
            self.common.output, self.common.error = (outputs.path(entry, each, "", 0, 0) for each in self._patterns)

    def files(self, process: Process, position: int, number: int, local: int) -> Files | None:
        program = self._entry.work.program
        fresh = process.fresh and not program.append
        if self._alike and not (fresh and (number == 0 or not program.each)):
            return None
        paths = [outputs.path(self._entry, pattern, process.node, position, number) for pattern in self._patterns]
        self._bytes += len(paths[0]) + len(paths[1])
        if self._bytes > MAX_FILE_NAME_BYTES:
            raise UsageError(f"the names of its tasks' output files take over {MAX_FILE_NAME_BYTES} bytes")
        leads = {outputs.JOB: number == 0, outputs.NODE: local == 0, outputs.TASK: True}
        emptied = [path for path, at in zip(paths, self._scopes, strict=True) if leads[at] or not program.each]
        return Files(paths[0], paths[1], emptied if fresh else [])


def hook_orders(entry: Entry, run: Run, hooks: dict[int, tuple[str, str]]) -> Iterator[tuple[str, Hook]]:
    layout, held = {node.name: units for node, units in run.allocation.held.items()}, shares(entry.job, run)
    common = _variables(entry, run, layout)
    del common["SUPPLE_JOB_SECRET"]
    common["SLURM_JOB_WORK_DIR"] = os.fsdecode(entry.work.program.workdir)
    common |= {} if entry.job.exit_code is None else {"SUPPLE_EXIT_CODE": entry.job.exit_code}
    for serial, (node, name) in hooks.items():
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(held[node].gpus) if node in held else ""}
        yield node, Hook((entry.job.number, serial), name, _joined(common | gpus))


def _joined(variables: dict[str, object]) -> bytes:
    return os.fsencode("\0".join([f"{name}={value}" for name, value in variables.items()]))


def _variables(entry: Entry, run: Run, layout: dict[str, int]) -> dict[str, object]:
    job, program, spec = entry.job, entry.work.program, entry.job.request.spec
    nodelist = hostlist.compress(list(layout))
    runs = [(units, len(list(same))) for units, same in groupby(layout.values())]
    variables: dict[str, object] = {
        "SUPPLE_JOB_ID": job.id,
        "SUPPLE_JOB_SECRET": entry.work.secret,
        "SUPPLE_SIZE": run.target,
        "SUPPLE_RESTARTS": entry.work.restarts,
        "SLURM_JOB_ID": job.number,
        "SLURM_JOBID": job.number,
        "SLURM_JOB_NAME": os.fsdecode(program.name),
        "SLURM_JOB_USER": job.user,
        "SLURM_JOB_NODELIST": nodelist,
        "SLURM_NODELIST": nodelist,
        "SLURM_JOB_NUM_NODES": len(layout),
        "SLURM_NNODES": len(layout),
        "SLURM_JOB_CPUS_PER_NODE": _repeated(runs, spec.cpus),
        "SLURM_TASKS_PER_NODE": _repeated(runs, program.tasks or 1),
    }
    if program.tasks or program.each:
        variables["SLURM_NTASKS"] = variables["SLURM_NPROCS"] = run.target * (program.tasks or 1)
    names = {"PARTITION": spec.partition, "ACCOUNT": spec.account, "QOS": spec.service, "RESERVATION": spec.reservation}
    variables |= {f"SLURM_JOB_{kind}": name for kind, name in names.items() if name}
    if entry.work.restarts:
        variables["SLURM_RESTART_COUNT"] = entry.work.restarts
    return variables | _array_variables(job)


def _array_variables(job: Job) -> dict[str, object]:
    if job.index is None:
        return {}
    variables: dict[str, object] = {"SLURM_ARRAY_JOB_ID": job.array_number, "SLURM_ARRAY_TASK_ID": job.index}
    if job.parent and (array := job.parent.array):
        variables["SLURM_ARRAY_TASK_COUNT"] = array.total
        variables["SLURM_ARRAY_TASK_MIN"] = array.indices[0][0]
        variables["SLURM_ARRAY_TASK_MAX"] = array.indices[-1][-1]
        variables["SLURM_ARRAY_TASK_STEP"] = array.indices[0].step
    return variables


def _gpus(job: Job, run: Run, node: Node, rank: int | None) -> list[str]:
    """Of one unit, or with no rank, of the command that runs once."""
    if rank is not None:
        return run.allocation.gpus_on(node, rank, rank + 1)
    # A managed job's main process lives through every shrink, so it sees no GPU that can be taken away.
    return run.allocation.gpus_on(node, 0, job.request.smallest if job.request.mode == MANAGED else run.target)


def _repeated(runs: list[tuple[int, int]], factor: int) -> str:
    """Slurm's form for a count on each node: 4(x2),1."""
    return ",".join([f"{units * factor}(x{times})" if times > 1 else str(units * factor) for units, times in runs])
