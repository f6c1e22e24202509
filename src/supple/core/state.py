"""Everything that the core knows. Policies read it; only the core changes it."""

from math import inf

from supple.core.events import Effect
from supple.core.job import Job, Run
from supple.core.machine import Machine
from supple.core.queue import Queue
from supple.core.timeline import Timeline
from supple.core.usage import Usage


class State:
    def __init__(self) -> None:
        self.machine = Machine()
        self.next_number = 1
        self.jobs: dict[int, Job] = {}  # those that have not ended, by ascending number
        self.usage: Usage | None = None  # a replay keeps none for a policy that does not read it
        self.effects: list[Effect] = []  # of the event in hand

        # The rest is derived from the jobs.
        self.queue = Queue()
        self.arrays: set[Job] = set()
        self.dependents: dict[Job, list[tuple[str, Job]]] = {}
        self.timeline = Timeline()  # every running job, by the latest time at which it can end
        self.expiries = Timeline()  # jobs whose clock runs, by when it reaches their limit
        self.flexible: dict[Job, Run] = {}  # running jobs whose size may change
        self.unsettled: dict[Job, Run] = {}  # those with a notice, or with a size that was asked for
        self.giving: dict[Job, Run] = {}  # those, and all that hold more than their smallest

    def add(self, job: Job, now: float) -> None:
        """Take in a job, new or restored. An array comes before its tasks."""
        self.jobs[job.number] = job
        self.queue.update(job)
        if job.array:
            self.arrays.add(job)
        if job.parent and job.parent.array and job.index is not None:
            job.parent.array.active[job.index] = job
        if job.dependencies:
            for kind, other in job.dependencies:
                self.dependents.setdefault(other, []).append((kind, job))
        if job.run:
            self.add_run(job, job.run, now)

    def add_run(self, job: Job, run: Run, now: float) -> None:
        if job.parent and job.parent.array:
            job.parent.array.running += 1
        if job.request.mode or run.asked or run.notice:
            self.refile(job, run)
        self.retime(job, run, now)

    def remove_run(self, job: Job) -> None:
        if job.parent and job.parent.array:
            job.parent.array.running -= 1
        if self.flexible and job in self.flexible:
            del self.flexible[job]
            self.unsettled.pop(job, None)
            self.giving.pop(job, None)
        self.timeline.discard(job)
        self.expiries.discard(job)

    def refile(self, job: Job, run: Run) -> None:
        """Call after a change to a running job's notice, or to what it has asked for."""
        self.flexible[job] = run
        if run.notice or run.asked:
            self.unsettled[job] = self.giving[job] = run
            return
        self.unsettled.pop(job, None)
        if run.allocation.size > job.request.smallest:
            self.giving[job] = run
        else:
            self.giving.pop(job, None)

    def retime(self, job: Job, run: Run, now: float) -> None:
        """Call after a change to a running job's clock."""
        request = job.request
        self.expiries.discard(job)
        if run.ending:
            self.timeline.set(job, now + request.grace)
            return
        slowest = min(run.pace, request.slowest_pace(request.preferred))
        self.timeline.set(job, now + (request.limit - run.clock(now)) / slowest)
        if request.limit < inf and run.clock_since < inf:
            self.expiries.set(job, run.clock_since + (request.limit - run.clock_used) / run.pace)

    @property
    def running(self) -> int:
        return len(self.timeline.jobs)

    @property
    def pending(self) -> int:
        return len(self.jobs) - self.running + sum(array.waiting - 1 for array in self.arrays)
