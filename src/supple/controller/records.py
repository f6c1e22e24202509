"""The stored form of jobs and nodes. Fields go by name, so one can be added with a default."""

from math import inf
from zlib import crc32

from msgspec import Struct

from supple.core.allocation import Allocation, Block
from supple.core.bill import Bill, SavedBill
from supple.core.job import PENDING, Array, Job, Notice, Run
from supple.core.machine import Layout, Machine
from supple.core.measures import Measures, SavedMeasures
from supple.core.request import Request, request_for
from supple.core.spec import Spec
from supple.core.usage import Holder, Totals
from supple.protocol.calls import Program
from supple.protocol.hardware import Hardware
from supple.protocol.output import Key

Span = tuple[int, int, int]
ALL_WAVES = 3


class Process(Struct, omit_defaults=True, gc=False):
    """One launch that has been ordered and is not known to have ended."""

    node: str
    rank: int = 0
    command: list[bytes] | None = None  # of a worker that the job started; otherwise the job's own
    signal: int = 0  # set once it has been told to stop
    alone: bool = False  # the signal is for its first process only
    deadline: float = inf
    fresh: bool = False  # it may empty its output files
    part: int = 0  # these two with --each: which of its unit's tasks it is, and whether it is known to run
    started: bool = False


class Mark(Struct, gc=False):
    """A report of progress from which the job's speed is being measured."""

    time: float
    progress: float
    notices: int
    reports: int = 0  # since then


class Stay(Struct, gc=False):
    nodes: set[str] = set()  # on which an epilog is yet to begin
    hooks: dict[int, tuple[str, str]] = {}  # the node and name of each that is under way, by serial
    hooks_run: int = 0


class Work(Struct, omit_defaults=True, gc=False):
    """What the controller knows of a job beyond what the core does."""

    program: Program
    environment: bytes  # digests of blobs
    script: bytes = b""
    token: bytes = b""
    processes: dict[int, Process] = {}  # by serial
    launches: int = 0
    opened: bool = False  # a process has opened the output, so later ones must not empty it
    restarts: int = 0
    failures: int = 0
    acknowledged: int = 0  # the latest notice that the job has answered or missed
    exits: dict[int, int] = {}  # of the workers that the job started, by rank
    worker_tokens: dict[int, bytes] = {}  # of the calls that started them
    last_exit: float = 0.0
    progress: float | None = None
    mark: Mark | None = None
    earlier_launches: int = 0  # before it was last queued again
    run_as: str = ""  # its user, if it was submitted to a cluster of many
    checkpoints: bytes = b""  # the path of its directory, less its id; empty for one in the state directory
    secret: str = ""  # by which its processes show that they are of this run
    wave: int = 0  # how many of the waves in which its tasks start have
    losses: int = 0  # of nodes, after which it was run again
    locked: bool = False  # an administrator has held it
    mailed: bool = False  # of an array's beginning
    stay: Stay | None = None  # only where the site has a prolog or an epilog
    untaken: tuple[tuple[Key, int], ...] = ()  # the last chunks of launches that ended before their output was taken


class Entry:
    __slots__ = ("job", "shared", "work")

    def __init__(self, job: Job, work: Work) -> None:
        self.job = job
        self.work = work
        self.shared: Layout | None = None  # what its nodes have been told that it holds


class ArrayRecord(Struct, gc=False):
    indices: list[Span]
    throttle: int
    unsplit: list[Span]
    waiting: int
    outcomes: dict[str, int]


class RunRecord(Struct, omit_defaults=True, gc=False):
    blocks: list[tuple[str, int, int, list[str]]]  # node, first rank, units, GPUs
    node_gpus: dict[str, list[str]] = {}
    notice: tuple[int, str, float] | None = None
    notices: int = 0
    asked: int = 0
    asking: bool = False
    growable: bool = True
    ending: str = ""
    pace: float = 1.0
    clock_used: float = 0.0
    clock_since: float = inf


class JobRecord(Struct, omit_defaults=True, gc=False):
    number: int
    request: Spec
    work: Work
    submitted: float
    state: str = PENDING
    reason: str = ""
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    held: bool = False
    dependencies: tuple[tuple[str, int], ...] = ()
    any_dependency: bool = False
    array: ArrayRecord | None = None
    task: tuple[int, int] | None = None  # its array's number, and its index
    sizes: list[tuple[float, int, str]] = []
    hosts: tuple[str, ...] = ()
    run: RunRecord | None = None
    user: str = ""  # format 1 has none
    ready: float | None = None  # if later than its submission
    measures: SavedMeasures | None = None
    bill: SavedBill | None = None


class NodeRecord(Struct):
    name: str
    cpus: int
    memory: int
    gpus: list[str]
    drained: str | None
    identity: str
    hardware: Hardware | None = None
    joined: bool = False


class FaultRecord(Struct):
    entity: str
    checked: bool  # found by its check, and not stated by an operator
    reason: str


class UsageRecord(Struct):
    account: str
    user: str
    jobs: int
    firm: float
    revocable: float
    billed: float
    recent: float
    time: float
    forfeited_until: float


def to_usage_record(holder: Holder) -> UsageRecord:
    totals = holder.totals
    return UsageRecord(holder.account, holder.user, *[getattr(totals, name) for name in _TOTALS])


def to_totals(record: UsageRecord) -> Totals:
    totals = Totals()
    for name in _TOTALS:
        setattr(totals, name, getattr(record, name))
    return totals


_TOTALS = UsageRecord.__struct_fields__[2:]


def habit_of(program: Program) -> int:
    """The same for jobs whose names and first arguments differ only in their digits."""
    return crc32(b" ".join([program.name, *program.command[1:3]]).translate(None, b"0123456789"))


def to_record(entry: Entry) -> JobRecord:
    job = entry.job
    return JobRecord(
        job.number,
        job.request.spec,
        entry.work,
        job.submitted,
        job.state,
        job.reason,
        job.started,
        job.ended,
        job.exit_code,
        job.held,
        tuple([(kind, other.number) for kind, other in job.dependencies]) if job.dependencies else (),
        job.any_dependency,
        _array_record(job.array) if job.array else None,
        None if job.index is None else (job.array_number, job.index),
        job.sizes,
        job.hosts,
        _run_record(job.run) if job.run else None,
        job.user,
        None if job.ready == job.submitted else job.ready,
        job.measures.saved() if job.measures else None,
        job.bill.saved() if job.bill else None,
    )


def to_entry(record: JobRecord, owner: str) -> Entry:
    """The job by itself. Its array, dependencies and allocation refer to others, and are linked later."""
    job = Job(record.number, request_for(record.request), record.submitted, record.user or owner)
    job.state, job.reason, job.held = record.state, record.reason, record.held
    job.started, job.ended, job.exit_code = record.started, record.ended, record.exit_code
    job.any_dependency, job.sizes, job.hosts = record.any_dependency, record.sizes, record.hosts
    job.habit, job.ready = habit_of(record.work.program), record.ready or record.submitted
    job.measures = Measures.restored(record.measures) if record.measures else None
    job.bill = Bill.restored(record.bill) if record.bill else None
    if record.task:
        job.make_task(*record.task)
    if stored := record.array:
        array = job.array = Array([range(*span) for span in stored.indices], stored.throttle)
        array.unsplit = [range(*span) for span in stored.unsplit]
        array.waiting, array.outcomes = stored.waiting, stored.outcomes
    return Entry(job, record.work)


def to_run(record: RunRecord, request: Request, machine: Machine) -> Run:
    run = Run(Allocation(request))
    shared = dict(record.node_gpus)
    for name, rank, units, gpus in record.blocks:
        run.allocation.add(machine, Block(machine.nodes[name], rank, units, gpus), shared.pop(name, []))
    run.notice = Notice(*record.notice) if record.notice else None
    run.notices, run.asked, run.asking = record.notices, record.asked, record.asking
    run.growable, run.ending = record.growable, record.ending
    run.pace, run.clock_used, run.clock_since = record.pace, record.clock_used, record.clock_since
    return run


def _array_record(array: Array) -> ArrayRecord:
    return ArrayRecord(_spans(array.indices), array.throttle, _spans(array.unsplit), array.waiting, array.outcomes)


def _run_record(run: Run) -> RunRecord:
    return RunRecord(
        [(block.node.name, block.rank, block.units, block.gpus) for block in run.allocation.blocks],
        {node.name: gpus for node, gpus in run.allocation.node_gpus.items()},
        (run.notice.size, run.notice.cause, run.notice.deadline) if run.notice else None,
        run.notices,
        run.asked,
        run.asking,
        run.growable,
        run.ending,
        run.pace,
        run.clock_used,
        run.clock_since,
    )


def _spans(ranges: list[range]) -> list[Span]:
    return [(part.start, part.stop, part.step) for part in ranges]
