"""Leaves CPUs free where a long job would shut out the short ones that other users are expected to bring."""

from bisect import bisect_left
from typing import Final

from supple.core.job import Job
from supple.policy.demand import CPUS, HOUR, Demand
from supple.policy.draft import Draft

PRICE: Final = 1.5
HORIZON: Final = 48 * HOUR


class Headroom:
    def __init__(self, demand: Demand) -> None:
        self._demand = demand

    def is_needed(self, draft: Draft, job: Job, units: int, seconds: float, worth: float) -> bool:
        """Whether running for so many seconds from now would cost those jobs more than the start is worth."""
        demand, free, cpus = self._demand, draft.reach.cpus, units * job.request.cpus
        if not demand.kinds or CPUS[demand.kinds - 1] + cpus <= free:
            return False
        harm, seconds = 0.0, min(seconds, HORIZON)
        for kind, rate in enumerate(demand.rates(job.user, draft.now)):
            lacking = CPUS[kind] + cpus - free
            if rate > 0 and lacking > 0:
                without = _wait_for(draft, lacking - cpus, seconds)
                if without < seconds:
                    # Jobs arrive evenly while there is no room for them, and wait for half of that time.
                    wait = _wait_for(draft, lacking, seconds)
                    harm += rate * (wait * wait - without * without) / 2 * demand.busyness(draft.now, wait)
        return PRICE * harm > worth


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
