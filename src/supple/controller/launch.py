"""What one process of a job is given: its variables, its GPUs and its output files."""

import os
from itertools import groupby
from math import inf

from supple.controller.ledger import Ledger
from supple.controller.records import Entry, Process
from supple.core.job import Job, Run
from supple.core.spec import MANAGED, WORKERS
from supple.formats import filenames, hostlist
from supple.protocol.home import Home
from supple.protocol.orders import Launch

NOT_A_TASK = 2**32 - 2  # Slurm's value for %a outside an array


class Launches:
    def __init__(self, home: Home, user: str) -> None:
        self.user = user
        self._home = home.path
        self._checkpoints = home.file("checkpoints")

    def build(self, ledger: Ledger, entry: Entry, run: Run, serial: int) -> Launch:
        job, work, program = entry.job, entry.work, entry.work.program
        process = work.processes[serial]
        output, error = self.outputs(entry, process.node, process.rank)
        fresh = [] if program.append or work.opened or process.command else [output, error]
        variables = self._variables(entry, run, process) | _array_variables(job)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(_gpus(ledger, job, run, process))
        return Launch(
            key=(job.number, serial),
            command=process.command or program.command,
            script=ledger.blob(work.script) if work.script and not process.command else b"",
            workdir=program.workdir,
            environment=ledger.blob(work.environment),
            variables=os.fsencode("\0".join([f"{name}={value}" for name, value in variables.items()])),
            output=output,
            error=error,
            truncate=fresh,
            umask=program.umask,
            checkpoints=os.fsencode(self.checkpoints(job)),
            grace=job.request.grace,
            announce=job.request.limit < inf or bool(job.request.mode),
        )

    def checkpoints(self, job: Job) -> str:
        return f"{self._checkpoints}/{job.id}"

    def outputs(self, entry: Entry, node: str, rank: int) -> tuple[bytes, bytes]:
        program = entry.work.program
        if program.spool:
            output, error = program.spool + b".out", program.spool + b".err"
        else:
            default = b"supple-%j.out" if entry.job.index is None else b"supple-%A_%a.out"
            output = error = self._path(entry, program.output or default, node, rank)
        return output, self._path(entry, program.error, node, rank) if program.error else error

    def _path(self, entry: Entry, pattern: bytes, node: str, rank: int) -> bytes:
        job, program = entry.job, entry.work.program
        if b"%" in pattern or b"\\" in pattern:
            fields: dict[bytes, int | bytes] = {
                b"j": job.number,
                b"J": job.number,
                b"A": job.array_number or job.number,
                b"a": NOT_A_TASK if job.index is None else job.index,
                b"x": program.name,
                b"u": os.fsencode(self.user),
                b"N": node.encode(),
                b"n": job.hosts.index(node) if node in job.hosts else 0,
                b"t": rank,
                b"s": b"batch",
            }
            pattern = filenames.expand(pattern, fields)
        return pattern if pattern.startswith(b"/") else os.path.join(program.workdir, pattern)

    def _variables(self, entry: Entry, run: Run, process: Process) -> dict[str, object]:
        job, program = entry.job, entry.work.program
        layout = {node.name: units for node, units in run.allocation.layout(run.target).items()}
        hosts, cpus = list(layout), job.request.cpus
        nodelist = hostlist.compress(hosts)
        earlier = run.allocation.layout(process.rank) if process.rank else {}
        variables: dict[str, object] = {
            "SUPPLE_HOME": self._home,
            "SUPPLE_JOB_ID": job.id,
            "SUPPLE_SIZE": run.target,
            "SUPPLE_RANK": process.rank,
            "SUPPLE_RESTARTS": entry.work.restarts,
            "SUPPLE_CHECKPOINT_DIR": self.checkpoints(job),
            "SLURM_JOB_ID": job.number,
            "SLURM_JOBID": job.number,
            "SLURM_JOB_NAME": os.fsdecode(program.name),
            "SLURM_JOB_USER": self.user,
            "SLURM_JOB_NODELIST": nodelist,
            "SLURM_NODELIST": nodelist,
            "SLURM_JOB_NUM_NODES": len(hosts),
            "SLURM_NNODES": len(hosts),
            "SLURM_JOB_CPUS_PER_NODE": _repeated(layout, cpus),
            "SLURM_TASKS_PER_NODE": _repeated(layout, program.tasks or 1),
            "SLURM_CPUS_ON_NODE": layout[process.node] * cpus,
            "SLURMD_NODENAME": process.node,
            "SLURM_NODEID": hosts.index(process.node),
            "SLURM_PROCID": process.rank,
            "SLURM_LOCALID": sum(units for node, units in earlier.items() if node.name == process.node),
        }
        if program.tasks:
            variables["SLURM_NTASKS"] = variables["SLURM_NPROCS"] = run.target * program.tasks
        spec = job.request.spec
        names = {
            "PARTITION": spec.partition,
            "ACCOUNT": spec.account,
            "QOS": spec.service,
            "RESERVATION": spec.reservation,
        }
        variables |= {f"SLURM_JOB_{kind}": name for kind, name in names.items() if name}
        if entry.work.restarts:
            variables["SLURM_RESTART_COUNT"] = entry.work.restarts
        return variables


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


def _gpus(ledger: Ledger, job: Job, run: Run, process: Process) -> list[str]:
    request = job.request
    if not (request.gpus or request.node_gpus):
        return []
    node = ledger.state.machine.nodes[process.node]
    if process.command or request.mode == WORKERS:
        return run.allocation.gpus_on(node, process.rank, process.rank + 1)
    # A managed job's main process lives through every shrink, so it sees no GPU that can be taken away.
    return run.allocation.gpus_on(node, 0, request.smallest if request.mode == MANAGED else run.target)


def _repeated(layout: dict[str, int], factor: int) -> str:
    """Slurm's form for a count on each node: 4(x2),1."""
    runs = [(units * factor, len(list(same))) for units, same in groupby(layout.values())]
    return ",".join([f"{value}(x{times})" if times > 1 else str(value) for value, times in runs])
