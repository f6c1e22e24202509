"""ElastiSim's workloads. A job's run time at each size follows from its application model."""

from contextlib import suppress
from math import sqrt
from pathlib import Path

import msgspec
from msgspec import Struct

from supple.core.errors import UsageError
from supple.formats.files import open_text, read_rest, read_start
from supple.formats.logs.formulas import evaluate
from supple.formats.logs.hardware import Hardware
from supple.formats.logs.job import NO_SIZE, LoggedJob
from supple.formats.logs.traits import EVOLVING, MALLEABLE, MOLDABLE, Scaling
from supple.formats.logs.workload import UNREADABLE, ReadOptions, Workload

KINDS = {"rigid": "", "moldable": MOLDABLE, "malleable": MALLEABLE, "evolving": EVOLVING, "adaptive": MALLEABLE}
MAX_ASKS = 10_000
RANGES = (
    "A policy that knows one size runs an ElastiSim job at its num_nodes_pref, or else midway between its bounds by "
    "ratio. The others may resize it at any time, at the usual pause; on_reconfiguration is not played."
)

Formula = str | float


class ElastiJob(Struct):
    type: str
    submit_time: float
    application_model: str
    walltime: float = 0.0
    num_nodes: int = 0
    num_nodes_min: int = 0
    num_nodes_max: int = 0
    num_gpus_per_node: int = 0
    num_gpus_per_node_min: int = 0
    arguments: dict[str, Formula] = {}


class Task(Struct):
    type: str
    iterations: Formula = 1.0
    delay: Formula | list[float] = 0.0
    flops: Formula | list[float] = 0.0
    bytes: Formula | list[float] = 0.0
    pattern: str = ""
    computation_pattern: str = ""
    communication_pattern: str = ""
    coupled: bool = False
    tasks: "list[Task]" = []


class Phase(Struct):
    tasks: list[Task]
    iterations: Formula = 1.0
    evolving_request: str = ""


class Model(Struct):
    phases: list[Phase]
    on_init: Phase | None = None


class Application:
    """A model with one job's arguments. Called with a size, it gives the speed there."""

    def __init__(self, model: Model, job: ElastiJob, size: int, hardware: Hardware) -> None:
        self._phases = [model.on_init, *model.phases] if model.on_init else model.phases
        self._hardware = hardware
        self._gpus = job.num_gpus_per_node or job.num_gpus_per_node_min
        self._arguments: dict[str, float] = {}
        for name, value in job.arguments.items():
            with suppress(ValueError):
                self._arguments[name] = float(value)
        self._size = size
        self._lengths = self._phase_seconds(size)
        self.run = sum(self._lengths)

    def __call__(self, size: int) -> float:
        if not (seconds := sum(self._phase_seconds(size))) > 0:
            raise UsageError(f"the application model gives a run time of {seconds:g} s on {size} nodes")
        return self.run / seconds

    def asks(self, smallest: int, largest: int) -> tuple[tuple[float, int], ...]:
        """Each request is worked out as if those before it had been granted."""
        asks, done, size = [], 0.0, self._size
        for phase, seconds in zip(self._phases, self._lengths, strict=True):
            iterations = int(evaluate(phase.iterations, self._variables(size))) if phase.evolving_request else 0
            if iterations > MAX_ASKS:
                raise UsageError(f"a phase asks for a size {iterations} times, and the limit is {MAX_ASKS}")
            for iteration in range(iterations):
                wanted = evaluate(phase.evolving_request, self._variables(size) | {"phase_iteration": iteration})
                share = (done + seconds * iteration / iterations) / self.run
                if share and (asked := int(min(max(wanted, smallest), largest))) != size:
                    asks.append((share, size := asked))
            done += seconds
        return tuple(asks)

    def _variables(self, size: int) -> dict[str, float]:
        return self._arguments | {"num_nodes": size, "num_gpus_per_node": self._gpus, "num_gpus": size * self._gpus}

    def _phase_seconds(self, size: int) -> list[float]:
        variables = self._variables(size)
        return [
            int(evaluate(phase.iterations, variables)) * sum(self._seconds(task, variables) for task in phase.tasks)
            for phase in self._phases
        ]

    def _seconds(self, task: Task, variables: dict[str, float]) -> float:
        """The busiest node sets the pace."""
        hardware, kind = self._hardware, task.type.lower()
        if kind == "sequence":
            once = sum(self._seconds(each, variables) for each in task.tasks)
        elif kind in ("cpu", "gpu"):
            compute = hardware.compute(_busiest(task.flops, task.computation_pattern, variables))
            sent = _busiest(task.bytes, task.communication_pattern, variables) if variables["num_nodes"] > 1 else 0.0
            once = max(compute, hardware.transfer(sent)) if task.coupled else compute + hardware.transfer(sent)
        elif kind in ("busy_wait", "idle"):
            once = _busiest(task.delay, task.pattern, variables)
        elif kind in ("pfs_read", "pfs_write", "bb_read", "bb_write"):
            once = hardware.transfer(_busiest(task.bytes, task.pattern, variables))
        else:
            raise UsageError(f"the application model has a task of the unknown type {task.type!r}")
        return int(evaluate(task.iterations, variables)) * once


def _busiest(amount: Formula | list[float], pattern: str, variables: dict[str, float]) -> float:
    if isinstance(amount, list):
        return max(amount, default=0.0)
    nodes, pattern = int(variables["num_nodes"]), pattern.lower()
    if pattern in ("uniform", "root_only", "gather", "scatter", "master_worker"):
        sharers = 1
    else:
        sharers = {"even_ranks": (nodes + 1) // 2, "odd_ranks": max(nodes // 2, 1)}.get(pattern, nodes)
    return evaluate(amount, variables) / sharers


def read_elastisim(rows: list[object], path: str, options: ReadOptions) -> Workload:
    workload, hardware = Workload("ElastiSim", rows=len(rows), in_nodes=True), Hardware(options)
    models: dict[str, Model] = {}
    for number, row in enumerate(rows):
        try:
            job = msgspec.convert(row, ElastiJob, strict=False)
            kind = KINDS[job.type.lower()]
            size = _usual_size(job) if kind else job.num_nodes
        except (KeyError, ValueError, OverflowError, msgspec.ValidationError):
            workload.skip(UNREADABLE)
            continue
        if size < 1:
            workload.skip(NO_SIZE)
            continue
        if job.application_model not in models:
            models[job.application_model] = _read_model(options.application_model or _find(job.application_model, path))
        application = Application(models[job.application_model], job, size, hardware)
        logged = LoggedJob(number + 1, job.submit_time, application.run, size, max(job.walltime, 0.0), name=str(number))
        if kind and application.run > 0:
            asks = (
                application.asks(job.num_nodes_min, job.num_nodes_max)
                if job.type.lower() in ("evolving", "adaptive")
                else ()
            )
            logged.scaling = Scaling(kind, job.num_nodes_min, job.num_nodes_max, size, application, asks)
        workload.add(logged)
    hardware.account_for(workload)
    if any(job.scaling for job in workload.jobs):
        workload.assumptions.append(RANGES)
    return workload


def _usual_size(job: ElastiJob) -> int:
    smallest, largest = job.num_nodes_min, job.num_nodes_max
    if not 0 < smallest <= largest:
        return 0
    return min(max(round(float(job.arguments.get("num_nodes_pref", sqrt(smallest * largest)))), smallest), largest)


def _find(name: str, jobs_path: str) -> str:
    """ElastiSim takes the path from where it is run, which is usually a directory above the jobs file."""
    jobs = Path(jobs_path).resolve()
    places = [jobs.with_name(Path(name).name), *(parent / name.lstrip("/") for parent in jobs.parents), Path(name)]
    if "jobs" in jobs.name:
        places.append(jobs.with_name(jobs.name.replace("jobs", "application_model")))
    for place in places:
        if place.is_file():
            return str(place)
    raise UsageError(f"its run times are in {name}, which is not here; name that file with --application-model")


def _read_model(path: str) -> Model:
    with open_text(path) as file:
        try:
            return msgspec.json.decode(read_rest(file, read_start(file)), type=Model)
        except msgspec.DecodeError as error:
            raise UsageError(f"{path} is not an application model: {error}") from None
