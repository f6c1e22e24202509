"""Puts into words why a job waits. The judgement itself is the policy's."""

from bisect import bisect_left
from math import inf

from msgspec.structs import replace

from supple.controller.ledger import Ledger
from supple.controller.prospects import add_prospects
from supple.core.feasibility import impossibility, units_when_mended
from supple.core.job import Job
from supple.core.machine import Node, units_when_empty
from supple.core.plan import BUSY, HEADROOM, LIMITED, PREEMPTING, RESERVED, SHRINKING, THROTTLED, UNAVAILABLE, Wait
from supple.core.request import Request, request_for
from supple.core.spec import SINGLETON
from supple.core.state import State
from supple.formats.text import counted, duration, listed, moment
from supple.protocol.calls import Amounts, Explanation

HELD = "held"
DEPENDENCY = "dependency"
DRAINED = "drained"
DOWN = "down"
FAILED = "failed"
IMPOSSIBLE = "impossible"
NO_NODES = "no nodes"

REJOIN = "`supple agent` there with the present join file, or `supple up` for the controller's own nodes,"


class Reasons:
    """One word for each waiting job, from the last pass: cheap enough for a whole listing."""

    def __init__(self, ledger: Ledger) -> None:
        self._state = ledger.state
        self._waits = ledger.core.plan.waits
        own = (BUSY, UNAVAILABLE, THROTTLED, SHRINKING, PREEMPTING)  # any other kind holds for all the jobs of a lane
        self._by_request = {job.request: wait.kind for job, wait in self._waits.items() if wait.kind not in own}
        self._limited = ledger.core.plan.limited_users or ()

    def of(self, job: Job) -> str:
        if job.held:
            return HELD
        if job.dependencies:
            return DEPENDENCY
        array = (job.parent or job).array
        if array and 0 < array.throttle <= array.running:
            return THROTTLED
        if job in self._waits and self._waits[job].kind in (SHRINKING, PREEMPTING):
            return self._waits[job].kind
        if job.user in self._limited:
            return LIMITED
        reason = self._by_request.get(job.request)
        if reason is None:
            reason = self._by_request[job.request] = _node_trouble(self._state, job.request) or BUSY
        return reason


def _node_trouble(state: State, request: Request) -> str:
    machine = state.machine
    if machine.usable_for(request):
        return ""
    if not machine.nodes:
        return NO_NODES
    if impossibility(machine, request):
        return IMPOSSIBLE
    undrained = [node for node in machine.nodes.values() if node.drained is None]
    if units_when_mended(request, undrained) < request.smallest:
        return DRAINED
    sound = [node for node in undrained if not node.fault]
    return DOWN if units_when_empty(request, sound) >= request.smallest else FAILED


def explain(ledger: Ledger, job: Job, now: float) -> Explanation:
    if not job.waiting:
        task = next((task for task in job.array.active.values() if task.waiting), None) if job.array else None
        return explain(ledger, task, now) if task else _not_waiting(ledger, job)
    state, request, reason = ledger.state, job.request, Reasons(ledger).of(job)
    usable = [node.free for node in state.machine.nodes.values() if node.usable]
    nodes = request.spec.fewest_nodes
    why = Explanation(
        job.id, "pending", reason, "", waiting_helps=reason not in (HELD, DRAINED, DOWN, FAILED, IMPOSSIBLE, NO_NODES)
    )
    why.free = Amounts(state.machine.free_cpus, sum(free.memory for free in usable), sum(free.gpus for free in usable))
    why.needs = Amounts(
        request.smallest * request.cpus,
        request.smallest * request.memory + nodes * request.node_memory,
        request.smallest * request.gpus + nodes * request.node_gpus,
    )
    if reason == HELD:
        why.message = f"It is held: {job.reason}." if job.reason else "It is held."
        locked = job.number in ledger.entries and ledger.entries[job.number].work.locked
        why.advice = f"`supple release {job.id}`{' by an administrator' * locked} lets it start."
    elif reason == DEPENDENCY:
        _dependencies(why, job)
    elif reason == THROTTLED:
        _throttle(why, job.parent or job)
    elif why.waiting_helps:
        _resources(why, ledger, job, now)
    else:
        _nodes(why, state, request)
    add_prospects(why, ledger, job, now)
    return why


def _not_waiting(ledger: Ledger, job: Job) -> Explanation:
    why = Explanation(job.id, job.state, job.state, f"It is {job.state}.", waiting_helps=False)
    if job.ended is not None:
        why.message = f"It ended as {job.state} at {moment(job.ended)}" + (f": {job.reason}." if job.reason else ".")
    elif run := job.run:
        why.message = f"It is running at size {run.allocation.size} of {job.request.spec.describe_sizes()}."
        if run.ending:
            why.message += f" It will be {run.ending} once its processes are gone."
        elif run.notice:
            why.message += f" It has been told to go to size {run.notice.size}: {run.notice.cause}."
        elif run.asked:
            why.message += f" Size {run.asked} was requested."
        if down := [node.name for node in run.allocation.held if not node.up]:
            why.nodes, why.advice = down, f"There is no word from {listed(down)}; {REJOIN} brings it back."
    return why


def _dependencies(why: Explanation, job: Job) -> None:
    pairs = sorted(job.dependencies or (), key=lambda pair: pair[1].number)
    verbs = {"after": "start", "afterok": "complete", "afternotok": "fail", "afterany": "end", SINGLETON: "end"}
    why.jobs = [other.id for _, other in pairs]
    conditions = [f"job {other.id} ({other.state}) to {verbs[kind]}" for kind, other in pairs]
    which = "any one of " if job.any_dependency and len(pairs) > 1 else ""
    noun = "dependencies" if len(pairs) > 1 else "dependency"
    why.message = f"It waits on {which}{len(pairs)} {noun}: {listed(conditions)}."
    why.advice = f"`supple why {why.jobs[0]}` says what that job is doing."
    if held := _held_ancestor(job):
        why.waiting_helps = False
        why.advice = f"It cannot start while job {held.id} is held; `supple release {held.id}`."


def _held_ancestor(job: Job) -> Job | None:
    found, seen = [job], {job}
    for each in found:
        if each.held:
            return each
        if not each.any_dependency:
            others = {other for _, other in each.dependencies or ()} - seen
            found += sorted(others, key=lambda other: other.number)
            seen |= others
    return None


def _throttle(why: Explanation, parent: Job) -> None:
    assert parent.array is not None
    array = parent.array
    why.jobs = [task.id for task in array.active.values() if task.run]
    why.message = (
        f"Array {parent.id} is throttled to {counted(array.throttle, 'task')} at once, and has "
        f"{array.running} running ({listed(why.jobs)}) and {array.waiting + len(array.active) - array.running} waiting."
    )
    why.advice = f"The next starts when one ends; a throttle above %{array.throttle} would run more at once."


def _nodes(why: Explanation, state: State, request: Request) -> None:
    if why.reason == NO_NODES:
        why.message, why.advice = (
            "The cluster has no nodes.",
            "`supple up --nodes 1` uses its own machine, and `supple agent` adds another.",
        )
    elif why.reason == IMPOSSIBLE:
        why.message = f"The cluster has changed, and {impossibility(state.machine, request)}."
        why.advice = "Cancel it and ask for less, or add nodes with `supple up --nodes`."
    else:
        _out_of_service(why, list(state.machine.nodes.values()), request)


def _out_of_service(why: Explanation, nodes: list[Node], request: Request) -> None:
    alone = request_for(replace(request.spec, min_nodes=1))
    blamed = [node for node in nodes if _trouble(node, request) == why.reason and units_when_mended(alone, [node])]
    why.nodes = [node.name for node in blamed]
    most = units_when_empty(request, (node for node in nodes if node.usable))
    why.message = f"It needs size {request.smallest}, and the nodes in service hold at most {most}, even when idle. "
    if why.reason == FAILED:
        causes = list(dict.fromkeys(cause for node in blamed for cause in _failures(node, request)))
        why.message += f"It is kept off {listed(why.nodes)} because {listed(causes)}."
        why.advice = "It can start once that works again; `supple nodes --tree` shows what is out."
        return
    named = [f"{node.name} ({node.drained})" if node.drained else node.name for node in blamed]
    why.message += f"{why.reason.capitalize()}: {listed(named)}."
    fix = f"`supple resume {' '.join(why.nodes[:5])}`" if why.reason == DRAINED else REJOIN
    why.advice = f"{fix} puts them back in service."


def _trouble(node: Node, request: Request) -> str:
    if node.drained is not None:
        return DRAINED
    if _failures(node, request):
        return FAILED
    return "" if node.up else DOWN


def _failures(node: Node, request: Request) -> list[str]:
    """Those that keep the job off the node."""
    if node.fault:
        return [node.fault]
    if request.constraint is None or request.constraint.met_by(node.features):
        return []
    lost = node.all_features - node.features
    # The name of what has failed is itself among the lost features.
    unexplained = f"{', '.join(sorted(lost))} cannot be reached"
    return [node.outages.get(name, unexplained) for name in sorted(lost & request.constraint.names)]


def _resources(why: Explanation, ledger: Ledger, job: Job, now: float) -> None:
    assert why.needs is not None and why.free is not None
    wait = ledger.policy.explain(ledger.state, now, job)
    if wait is None:
        why.reason, why.message = (
            "queued",
            "It fits now, and starts when the scheduler reaches its place in the queue.",
        )
        return
    why.reason, why.jobs = wait.kind, [other.id for other in wait.jobs]
    why.until = wait.until if wait.until < inf else None
    by = f"{moment(wait.until)} (in {duration(max(wait.until - now, 0))})" if why.until else ""
    amounts = f"It needs {_amounts(why.needs, why.needs)}; free now: {_amounts(why.free, why.needs)}"
    others = f"job{'s' * (len(why.jobs) > 1)} {listed(why.jobs)}"
    if wait.kind in (SHRINKING, PREEMPTING):
        why.message = f"{amounts}. Room is being made by {wait.kind} {others}" + (f", by {by}." if by else ".")
    elif wait.kind == HEADROOM:
        why.message = (
            f"{amounts}. That is left for the short jobs that others bring at these hours, at most until {by}."
        )
        why.advice = "A shorter time limit (-t), or a range of sizes with --elastic, makes a job easier to start."
    elif wait.kind not in (BUSY, RESERVED):
        why.message = f"That lasts until {by}." if by else ""
        if wait.kind == LIMITED and not (by or wait.jobs):
            why.waiting_helps, why.advice = (
                False,
                "The terms have changed since it was submitted; cancel it, and ask for less.",
            )
        if limit := _limit_advice(why, wait):
            why.advice = f"With {limit} it could start now."
    elif wait.kind == RESERVED:
        when = f"by {by}" if by else "when other jobs end"
        room = "That is" if _covers(why.free, why.needs) else "What elastic jobs could give up is"
        why.message = f"{amounts}. {room} reserved for {others}, which starts {when}."
        if limit := _limit_advice(why, wait):
            why.advice = f"With {limit} it would start now."
    else:
        spread = ", but not on the nodes where it needs them" if _covers(why.free, why.needs) else ""
        running = [other.id for other in wait.jobs if other.run] or why.jobs
        busy = f"The cluster is busy with job{'s' * (len(running) > 1)} {listed(running)}"
        why.message = f"{amounts}{spread}. {busy}. {_outlook(ledger.state, wait, by)}."
        _size_advice(why, ledger, job, now)
    parts = [why.message, wait.message] if wait.kind in (BUSY, RESERVED) else [wait.message, why.message]
    why.message = " ".join(part for part in parts if part)


def _outlook(state: State, wait: Wait, by: str) -> str:
    if by:
        return f"By their time limits there is room by {by}{', unless another job takes it' * (state.queue.length > 1)}"
    if wait.jobs and wait.jobs[-1].waiting:
        return f"The waiting job {wait.jobs[-1].id} comes first"
    return "Not all have a time limit"


def _amounts(amounts: Amounts, needs: Amounts) -> str:
    parts = [counted(amounts.cpus, "CPU")]
    parts += [f"{amounts.memory_mib} MiB of memory"] if needs.memory_mib else []
    parts += [counted(amounts.gpus, "GPU")] if needs.gpus else []
    return " and ".join(parts)


def _covers(free: Amounts, needs: Amounts) -> bool:
    return free.cpus >= needs.cpus and free.memory_mib >= needs.memory_mib and free.gpus >= needs.gpus


def _limit_advice(why: Explanation, wait: Wait) -> str:
    if wait.limit == inf:
        return "any time limit (-t)"
    # The gap narrows while the user reads this, so leave time to act on it.
    seconds = int((wait.limit - 30) // 60 * 60 if wait.limit >= 120 else wait.limit * 0.75)
    if seconds < 1:
        return ""
    why.start_now_limit_s = seconds
    return f"a time limit of at most {duration(seconds)} (-t {duration(seconds)})"


def _size_advice(why: Explanation, ledger: Ledger, job: Job, now: float) -> None:
    """Ask the policy about smaller jobs, submitted now."""

    def judge(size: int) -> Wait | None:
        smaller = replace(job.request.spec, smallest=size, largest=size, preferred=size, choices=(), min_nodes=1)
        other = Job(ledger.state.next_number, Request(smaller), now, job.user)
        other.habit = job.habit
        return ledger.policy.explain(ledger.state, now, other)

    def blocked(size: int) -> bool:
        wait = judge(size)
        return wait is not None and wait.kind not in (SHRINKING, RESERVED)

    if size := bisect_left(range(1, job.request.smallest), True, key=blocked):
        wait = judge(size)
        limit = _limit_advice(why, wait) if wait and wait.kind == RESERVED else None
        if limit != "":
            why.start_now_size = size
            why.advice = f"In its place, a job of size {size}{f' with {limit}' if limit else ''} would start now."
