"""The one resize protocol: a notice, then the job settles or is forced at the deadline.

New units are held from the notice on. Departing units are held until the job has settled.
A request to shrink replaces a notice. The scheduler's next resize waits until there is none.
"""

from math import inf

from supple.core.errors import UsageError
from supple.core.events import Ask, Changed, Overdue, Reported, Resize
from supple.core.job import Job, Notice, Run
from supple.core.lifecycle import record_size
from supple.core.machine import Layout
from supple.core.measures import Measures, serial_share
from supple.core.plan import Plan
from supple.core.spec import MANAGED, RESTART
from supple.core.state import State


class Resizing:
    def __init__(self, state: State) -> None:
        self.state = state

    def ask(self, event: Ask, now: float) -> None:
        job, size = event.job, event.size
        run = _check_ask(event)
        # A job that has yet to acknowledge a shrink would wait for itself. It has its answer: no more for now.
        refused = event.inside and job.request.mode == MANAGED and run.notice is not None and size > run.target
        run.asked, run.asking = size, size > 0 and not refused
        self.state.refile(job, run)
        if 0 < size < run.target:
            self.shrink(job, run, size, "given back" if event.inside else "requested", now)
        self.state.effects.append(Changed(job))

    def answer_requests(self, plan: Plan) -> None:
        """A request is answered once a pass has given all that it can."""
        for job, run in self.state.unsettled.items():
            if run.asking and not run.notice and job not in plan.waits:
                run.asking = False
                if not job.request.mode:
                    run.asked = run.target  # it would never hear of units that came later
                self.state.effects.append(Changed(job))

    def grow(self, job: Job, run: Run, layout: Layout, now: float) -> None:
        cause = "requested" if run.asked else "idle resources"
        run.allocation.grow(self.state.machine, layout)
        record_size(job, run, now, cause)
        self._notify(job, run, run.allocation.size, cause, now)

    def shrink(self, job: Job, run: Run, size: int, cause: str, now: float) -> None:
        self._notify(job, run, size, cause, now)

    def settle(self, job: Job, run: Run, now: float) -> bool:
        """Returns whether that could change a plan."""
        notice, run.notice = run.notice, None
        matters = notice is None or notice.was_seen or notice.size < run.allocation.size or run.asked > 0
        if notice and notice.size < run.allocation.size:
            run.allocation.shrink(self.state.machine, notice.size)
            record_size(job, run, now, notice.cause)
        self.state.refile(job, run)
        if job.request.mode == RESTART:
            run.paused = now
        elif job.measures:
            job.measures.end_resize(now)
        self.state.effects.append(Changed(job))
        return matters

    def retire_unit(self, job: Job, run: Run, rank: int, now: float) -> None:
        run.growable = False
        if run.target > 1 and rank in run.allocation.ranks(run.target):
            if run.notice:
                run.notice.size -= 1
            run.allocation.drop(self.state.machine, rank)
            record_size(job, run, now, "a worker finished")
            self._set_pace(job, run, max(run.target, job.request.smallest), now)
        self.state.effects.append(Changed(job))

    def begin(self, job: Job, run: Run, time: float, now: float) -> None:
        restarting = run.notice is not None and job.request.mode == RESTART
        if run.clock_since == inf and not restarting:
            run.clock_since = time
            self.state.retime(job, run, now)
            self.state.effects.append(Changed(job))
            if job.measures and job.request.mode == RESTART:
                job.measures.end_resize(time)
                if self.state.usage and not run.asked:
                    self.state.usage.waive(job, max(time - run.paused, 0.0), now)
                run.paused = inf

    def take_report(self, event: Reported) -> bool:
        """Returns whether that could change a plan."""
        measures, preferred = _measures(event.job), event.job.request.preferred
        before = serial_share(measures, preferred)
        measures.add_report(event.size, event.work, event.seconds)
        measures.left = event.left
        self.state.effects.append(Changed(event.job))
        return event.left >= 0 or abs(serial_share(measures, preferred) - before) > before / 10

    def force_overdue(self, now: float) -> None:
        for job, run in self.state.unsettled.items():
            if run.notice is None:
                continue
            run.notice.was_seen = True
            if run.notice.deadline <= now:
                run.notice.deadline = inf
                self.state.effects.append(Overdue(job))
                # A job that asks for no grace gives way at once, which is all that it has promised.
                if self.state.usage and run.target < run.allocation.size and job.request.grace and not run.ending:
                    self.state.usage.forfeit(job, now)

    @property
    def next_deadline(self) -> float:
        first = inf
        for run in self.state.unsettled.values():
            if run.notice:
                first = min(first, run.notice.deadline)
        return first

    def _notify(self, job: Job, run: Run, size: int, cause: str, now: float) -> None:
        deadline = now + job.request.grace
        if run.notice and run.target < run.allocation.size:  # a further notice does not put off a shrink
            deadline = now if run.notice.deadline == inf else min(run.notice.deadline, deadline)
        run.notice = Notice(size, cause, deadline)
        run.notices += 1
        self.state.refile(job, run)
        measures = _measures(job)
        if measures.noticed < 0:
            measures.noticed = now
        self._set_pace(job, run, size, now)
        self.state.effects.append(Resize(job))

    def _set_pace(self, job: Job, run: Run, size: int, now: float) -> None:
        run.clock_used = run.clock(now)
        # A restart is a pause that Supple imposes, so the clock stops until the program is back.
        run.clock_since = inf if job.request.mode == RESTART else max(run.clock_since, now)
        run.pace = job.request.pace(size)
        self.state.retime(job, run, now)


def must_settle_first(job: Job, run: Run) -> bool:
    """A new notice would put off the deadline of the last, unless one restart is to serve for both."""
    return run.notice is not None and run.target < run.allocation.size and job.request.mode != RESTART


def _measures(job: Job) -> Measures:
    if job.measures is None:
        job.measures = Measures()
    return job.measures


def _check_ask(event: Ask) -> Run:
    job, size, request = event.job, event.size, event.job.request
    if job.array:
        raise UsageError(f"job {job.id} is an array; name one of its tasks, such as {job.id}_INDEX")
    if job.run is None or job.run.ending:
        raise UsageError(f"job {job.id} is {'ending' if job.run else job.state}; only a running job can be resized")
    if not request.mode and not event.inside:
        raise UsageError(f"job {job.id} was submitted without --elastic, so only the job itself can resize it")
    # A job that named one size has stated no minimum, and may hand back what it likes.
    hands_back = event.inside and request.smallest == request.largest and 0 < size <= request.largest
    if size < 0 or (size and request.at_most(size) != size and not hands_back):
        raise UsageError(f"job {job.id} allows the sizes {request.spec.describe_sizes()}, not {size}")
    return job.run
