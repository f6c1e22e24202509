"""The calls that only read. They are answered from committed state."""

import os
from bisect import bisect_right
from math import inf

import msgspec
from msgspec.structs import replace

from supple.controller import outputs
from supple.controller.access import Caller, controls
from supple.controller.inventory import Inventory
from supple.controller.ledger import Ledger
from supple.controller.links import Links
from supple.controller.records import Entry
from supple.controller.usage import usage_rows
from supple.controller.why import Reasons, explain
from supple.core.errors import UsageError
from supple.core.job import PENDING, RUNNING, Array, Job, Run
from supple.core.machine import Node
from supple.formats import filenames
from supple.formats.text import duration, readable
from supple.protocol import calls
from supple.protocol.hardware import NodeParts, Parts
from supple.protocol.settings import Settings
from supple.version import __version__

MAX_FILES = 20_000
PAGE_JOBS = 2500  # bounds how long one listing holds up everything else

_to_json = msgspec.json.Encoder().encode


class NotYet:
    """The question has no answer until this job changes."""

    def __init__(self, job: Job) -> None:
        self.number = job.number


class Questions:
    def __init__(self, ledger: Ledger, inventory: Inventory, links: Links, settings: Settings, listening: str) -> None:
        self.problem = ""
        self._ledger = ledger
        self._inventory = inventory
        self._settings = settings
        self._listening = listening
        self._links = links

    def answer(self, call: calls.Question, caller: Caller, now: float) -> object:
        find = self._ledger.find
        match call:
            case calls.Show():
                return self._details(find(call.id), caller, now)
            case calls.Wait():
                entry = find(call.id)
                return NotYet(entry.job) if entry.job.ended is None else self._details(entry, caller, now)
            case calls.Why():
                return explain(self._ledger, find(call.id).job, now)
            case calls.Outputs():
                return self._outputs(find(call.id))
            case calls.Watch():
                job, run = self._running(call.id)
                return _size(job, run) if run.notices > call.seen else NotYet(job)
            case calls.Granted():
                job, run = self._running(call.id)
                return NotYet(job) if run.asking else _size(job, run)
            case calls.WaitWorker():
                return self._worker_exit(call)
            case calls.ListJobs():
                return self._page(call)
        return self._about_cluster(call, now)

    def _about_cluster(self, call: calls.Question, now: float) -> object:
        match call:
            case calls.Usage():
                return usage_rows(self._ledger.state, self._ledger.usage, now)
            case calls.Nodes():
                return [self._node(node) for node in self._ledger.state.machine.nodes.values()]
            case calls.Inventory():
                return self._parts()
            case calls.Unused():
                terms, mail = self._settings.terms, self._settings.hooks.mail
                meant = {"partition": terms.partitions, "account": terms.accounts, "qos": terms.classes}
                return [name for name, used in (meant | {"mail-type": mail, "mail-user": mail}).items() if not used]
        return self._status()

    def _info(self, entry: Entry, reasons: Reasons | None) -> calls.JobInfo:
        job, work, request = entry.job, entry.work, entry.job.request
        return calls.JobInfo(
            job.id,
            readable(work.program.name),
            job.user,
            job.state,
            reasons.of(job) if reasons and job.waiting else job.reason,
            job.sizes[-1][1] if job.sizes else 0,
            job.hosts,
            job.exit_code if job.ended is not None else None,
            work.restarts,
            job.submitted,
            job.started,
            job.ended,
            [calls.SizeChange(*change) for change in job.sizes] if job.sizes else [],
            request.spec.describe_sizes(),
            request.mode or None,
            request.limit if request.limit < inf else None,
            work.progress,
            _tasks(job.array) if job.array else None,
            request.cpus,
        )

    def _details(self, entry: Entry, caller: Caller, now: float) -> calls.JobDetails:
        job, program, measures = entry.job, entry.work.program, entry.job.measures
        info = self._info(entry, Reasons(self._ledger) if job.waiting else None)
        allocation, own = job.run.allocation if job.run else None, controls(caller, job.user, self._settings)
        return calls.JobDetails(  # type: ignore[call-arg]
            *msgspec.structs.astuple(info),
            [readable(word) for word in program.command] if own else [],
            readable(program.workdir) if own else "",
            allocation.size * job.request.cpus if allocation else 0,
            [gpu for node in allocation.held for gpu in allocation.gpus_on(node, 0, job.request.largest)]
            if allocation
            else [],
            job.request.account,
            job.request.service,
            job.request.spec.partition,
            max(job.bill.amount(now), 0.0) if job.bill else 0.0,
            bool(job.bill and job.bill.forfeited),
            {size: work / seconds for size, (work, seconds) in sorted(measures.reports.items())} if measures else {},
            measures.cost if measures and measures.cost >= 0 else None,
        )

    def _page(self, call: calls.ListJobs) -> calls.Page:
        ledger = self._ledger
        numbers = list(ledger.entries)
        first = bisect_right(numbers, call.after)
        entries = [ledger.entries[number] for number in numbers[first : first + PAGE_JOBS]]
        if call.ended:
            entries += map(ledger.entry, ledger.store.ended_after(call.after, PAGE_JOBS))
            entries = sorted(entries, key=lambda entry: entry.job.number)[:PAGE_JOBS]
        reasons = Reasons(ledger)
        rows = []
        for entry in entries:
            array = entry.job.array
            # An array's own row stands for the tasks that have no row yet.
            if array is None or array.waiting or (call.ended and array.unsplit):
                rows.append(row := self._info(entry, reasons))
                if array and array.waiting:
                    row.state = PENDING
        return calls.Page(_to_json(rows), entries[-1].job.number if len(entries) == PAGE_JOBS else 0)

    def _outputs(self, entry: Entry) -> list[tuple[bytes, bytes]]:
        """Each pair of output and error file that the job may have written."""
        job, program, patterns = entry.job, entry.work.program, outputs.patterns(entry)
        if job.array and any(map(filenames.fields, patterns)):
            first = job.array.indices[0][0]
            raise UsageError(f"each task of array {job.id} has its own output; name one, such as {job.id}_{first}")
        if not job.sizes and job.started is None:
            return []
        used = filenames.fields(patterns[0]) | filenames.fields(patterns[1])
        size = max((size for _, size, _ in job.sizes), default=1) * (program.tasks or 1 if program.each else 1)
        hosts = (job.hosts if used & {b"N", b"n"} else job.hosts[:1]) or ("",)
        if b"t" in used and len(hosts) * size > MAX_FILES:
            raise UsageError(
                f"job {job.id} may have over {MAX_FILES} output files; look in {readable(program.workdir)}"
            )
        places = [(node, at, task) for at, node in enumerate(hosts) for task in range(size if b"t" in used else 1)]
        paths = [[outputs.path(entry, pattern, *place) for pattern in patterns] for place in places]
        return list(dict.fromkeys((output, error) for output, error in paths))

    def _worker_exit(self, call: calls.WaitWorker) -> int | NotYet:
        entry = self._ledger.find(call.id)
        if any(process.command and process.rank == call.rank for process in entry.work.processes.values()):
            return NotYet(entry.job)
        if call.rank not in entry.work.exits:
            raise UsageError(f"job {call.id} has started no worker of rank {call.rank}")
        return entry.work.exits[call.rank]

    def _running(self, id: str) -> tuple[Job, Run]:
        job = self._ledger.find(id).job
        if job.run is None:
            raise UsageError(f"job {id} is {job.state}, not running")
        return job, job.run

    def _node(self, node: Node) -> calls.NodeInfo:
        presence = self._links.nodes.get(node.name)
        return calls.NodeInfo(
            node.name,
            _state(node),
            node.total.cpus,
            presence.hello.pid if presence else None,
            node.free.cpus,
            node.total.memory,
            node.free.memory,
            node.gpus,
            node.free_gpus,
            "; ".join(filter(None, [node.drained, node.fault, self._absence(node)])),
            node.gpu_types,
            sorted(node.features),
            presence.enforces if presence else [],
            self._ledger.nodes[node.name].joined,
            presence.hello.parent or None if presence else None,
        )

    def _absence(self, node: Node) -> str:
        if node.up:
            return ""
        seconds = self._links.silence(node.name)
        return "its lease has run out" if seconds is None else f"no word from its agent for {duration(seconds)}"

    def _parts(self) -> Parts:
        inventory, nodes = self._inventory, self._ledger.state.machine.nodes.values()
        return Parts(
            {name: replace(entity, check="") for name, entity in inventory.entities.items()},  # it may hold a password
            inventory.faults | {node.name: node.fault for node in nodes if node.fault},
            [
                NodeParts(
                    node.name,
                    _state(node),
                    inventory.hardware(node.name),
                    node.gpu_types,
                    sorted(node.features),
                    node.free_gpus,
                )
                for node in nodes
            ],
        )

    def _status(self) -> calls.ClusterInfo:
        state = self._ledger.state
        up = [node for node in state.machine.nodes.values() if node.up]
        return calls.ClusterInfo(
            controller_pid=os.getpid(),
            nodes=len(up),
            cpus=sum(node.total.cpus for node in up),
            pending=state.pending,
            running=state.running,
            free_cpus=state.machine.free_cpus,
            gpus=sum(node.total.gpus for node in up),
            nodes_down=len(state.machine.nodes) - len(up),
            problem=self.problem or "; ".join(self._ledger.policy.problems.values()),
            policy=self._ledger.policy.terms.policy,
            version=__version__,
            listening=self._listening,
            multi_user=self._settings.multi_user,
        )


def _state(node: Node) -> str:
    if not node.up:
        return "down"
    if node.drained is not None:
        return "draining" if node.busy else "drained"
    if node.fault:
        return "failed"
    return "idle" if not node.busy else "mixed" if node.free.cpus else "allocated"


def _tasks(array: Array) -> dict[str, int]:
    counts = {
        PENDING: array.waiting + len(array.active) - array.running,
        RUNNING: array.running,
    } | array.outcomes
    return {state: count for state, count in counts.items() if count}


def _size(job: Job, run: Run) -> calls.SizeInfo:
    notice = run.notice
    hosts = [node.name for node in run.allocation.layout(run.target)]
    cause = notice.cause if notice else job.sizes[-1][2]
    deadline = notice.deadline if notice and notice.deadline < inf else None
    return calls.SizeInfo(run.notices, run.target, hosts, cause, deadline, run.asked, job.request.malleable)
