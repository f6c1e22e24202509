"""The rows of `supple usage`."""

from collections import defaultdict

from supple.core.state import State
from supple.core.usage import Holder, Usage
from supple.protocol.calls import UsageInfo


def usage_rows(state: State, usage: Usage, now: float) -> list[UsageInfo]:
    """Each account comes before what lies under it. Running jobs count up to now."""
    firm, revocable = defaultdict[Holder, float](float), defaultdict[Holder, float](float)
    for job in state.jobs.values():
        holder: Holder | None = usage.holder_of(job) if job.bill else None
        while holder and (bill := job.bill):
            firm[holder] += bill.firm + bill.firm_cpus * (now - bill.since)
            revocable[holder] += bill.revocable + bill.revocable_cpus * (now - bill.since)
            holder = holder.parent
    everyone, rows, waiting = usage.recent(usage.root, now), [], _children(usage.root)
    while waiting:
        each = waiting.pop()
        totals, waiting = each.totals, waiting + _children(each)
        row = UsageInfo(
            account=each.account,
            user=each.user or None,
            parent=each.parent.account if each.parent and not each.user else each.account,
            share=each.share,
            recent_use=usage.recent(each, now) / everyone if everyone > 0 else 0.0,
            fair_share=usage.fair_share(each, now),
            ended_jobs=totals.jobs,
            firm_cpu_s=max(totals.firm + firm[each], 0.0),
            revocable_cpu_s=max(totals.revocable + revocable[each], 0.0),
            billed_cpu_s=totals.billed + each.running(now),
            no_credit_until=totals.forfeited_until if totals.forfeited_until > now else None,
        )
        rows.append(row)
    return rows


def _children(holder: Holder) -> list[Holder]:
    return sorted(holder.children, key=lambda child: (not child.user, child.user, child.account), reverse=True)
