"""The part of `why` that looks ahead: a job's priority, and when it is expected to start."""

from math import inf

from supple.controller.ledger import Ledger
from supple.core.job import Job
from supple.core.plan import PREEMPTING, SHRINKING
from supple.formats.text import duration, moment
from supple.policy.preview import estimate_start
from supple.policy.ranking import Ranking
from supple.protocol.calls import Explanation, Factor


def add_prospects(why: Explanation, ledger: Ledger, job: Job, now: float) -> None:
    if not why.waiting_helps:
        why.estimate = "No start can be estimated until that changes."
        return
    order = ledger.policy.order
    if isinstance(order, Ranking) and not job.dependencies:
        terms = order.priority.explain(ledger.state, job, now)
        why.factors = [Factor(name, value, weight, value * weight) for name, value, weight in terms]
        why.priority = sum(factor.days for factor in why.factors)
    if why.reason in (SHRINKING, PREEMPTING) and why.until:
        why.expected_start, why.estimate = why.until, "It starts as soon as they have given way."
        return
    estimate = estimate_start(ledger.policy, ledger.state, job, now)
    if estimate.time == inf:
        unknown = "jobs that have no time limit, report no progress, and have had no run as long before"
        why.estimate = (
            f"No start can be estimated: it waits for {'a failure, or for ' * bool(job.dependencies)}{unknown}."
        )
        return
    why.expected_start = estimate.time
    when = f"{moment(estimate.time)} (in {duration(max(estimate.time - now, 0))})"
    if estimate.rough:
        why.estimate = f"By the amount of work before it, it starts at roughly {when}."
    else:
        why.estimate = f"If no other job arrives, it is expected to start at {when}."
