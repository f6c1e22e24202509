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
            self.flexible[job] = run
        self.retime(job, run, now)

    def remove_run(self, job: Job) -> None:
        if job.parent and job.parent.array:
            job.parent.array.running -= 1
        self.flexible.pop(job, None)
        self.timeline.discard(job)
        self.expiries.discard(job)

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
