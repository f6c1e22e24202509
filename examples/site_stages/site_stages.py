"""Two stages of a site's own. After `pip install` of this directory, a cluster file can name them:

stages = ["one-wide-job", "gpus-first"]
"""

from supple.core.job import Job
from supple.core.plan import Wait
from supple.core.state import State
from supple.policy.draft import Draft
from supple.policy.stages import Factor, Limit


class OneWideJob(Limit):
    """Only one job that needs over a quarter of the CPUs runs at a time."""

    def check(self, draft: Draft, job: Job) -> Wait | None:
        quarter = draft.state.machine.cpus / 4
        if job.request.least_cpus <= quarter:
            return None
        others = draft.state.timeline.jobs + [admission.job for admission in draft.admitted]
        wide = [other for other in others if other.request.least_cpus > quarter]
        return Wait("wide", wide, message=f"Job {wide[0].id} is as wide, and runs alone.") if wide else None


class GpusFirst(Factor):
    """GPUs cost the most to leave idle."""

    def value(self, state: State, job: Job, now: float) -> float:
        return float(job.request.gpus_for(1) > 0)
