"""Leaves CPUs free where a long job would shut out the short ones that other users are expected to bring."""

from bisect import bisect_left
from math import sqrt
from typing import Final

from supple.core.job import Job
from supple.policy.demand import CPUS, HOUR, Demand
from supple.policy.draft import Draft

HOLD_SCALE: Final = 200000.0  # seconds; a job that would fill the machine for so long is taken to be put off as long
BORROWED: Final = 0.35  # of the cost of putting a job off, if elastic jobs use its CPUs meanwhile
HORIZON: Final = 48 * HOUR


class Headroom:
    def __init__(self, demand: Demand) -> None:
        self._demand = demand

    def is_needed(self, draft: Draft, job: Job, work: float, urgency: float) -> bool:
        """Whether starting now, with so many seconds of work, would cost those jobs more than waiting costs it."""
        request = job.request
        harm = self._harm(draft, job, min(work / request.slowest_pace(request.smallest), HORIZON))
        delay = sqrt(HOLD_SCALE * work * request.least_cpus / draft.state.machine.cpus)
        return harm > urgency * delay * (BORROWED if draft.state.flexible else 1.0)

    def _harm(self, draft: Draft, job: Job, seconds: float) -> float:
        """Jobs arrive evenly while there is no room for them, and wait for half of that time."""
        demand, free, cpus, harm = self._demand, draft.reach.cpus, job.request.least_cpus, 0.0
        if not demand.kinds or CPUS[demand.kinds - 1] + cpus <= free:
            return harm
        for kind, rate in enumerate(demand.rates(job.user, draft.now)):
            lacking = CPUS[kind] + cpus - free
            if rate > 0 and lacking > 0 and (without := _wait_for(draft, lacking - cpus, seconds)) < seconds:
                wait = _wait_for(draft, lacking, seconds)
                rush = demand.busyness(draft.now, wait)  # counted twice: what is put off in a rush can run after it
                harm += rate * rush * rush * (wait * wait - without * without) / 2
        return harm


def _wait_for(draft: Draft, cpus: int, most: float) -> float:
    """The seconds until running jobs have returned so many CPUs."""
    if cpus <= 0:
        return 0.0
    if draft.returns is None:
        total, draft.returns = 0, []
        for job in draft.ends.jobs:
            total += draft.returned(job)
            draft.returns.append(total)
    position = bisect_left(draft.returns, cpus)
    return min(draft.ends.sorted_times[position] - draft.now, most) if position < len(draft.returns) else most
