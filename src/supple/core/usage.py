"""Bills jobs as they run, and adds the bills up for each user and each account above."""

from typing import Final

from supple.core.bill import Bill
from supple.core.job import Job, Run
from supple.core.terms import Terms

DAY: Final = 86400.0


class Totals:
    """Of the jobs that have ended. These are what is stored."""

    def __init__(self) -> None:
        self.jobs = 0
        self.firm = 0.0
        self.revocable = 0.0
        self.billed = 0.0
        self.recent = 0.0  # the bills, each faded by its age as of `time`
        self.time = 0.0
        self.forfeited_until = 0.0  # it has missed a deadline, and earns no credit for flexibility before this


class Holder:
    """An account, or one user within an account."""

    def __init__(self, account: str, user: str, parent: "Holder | None", shares: float) -> None:
        self.account = account
        self.user = user
        self.parent = parent
        self.shares = shares
        self.children: list[Holder] = []
        self.child_shares = 0.0
        self.totals = Totals()
        self.accrued = 0.0  # the bills of its running jobs, as of `since`
        self.rate = 0.0
        self.since = 0.0
        if parent:
            parent.children.append(self)
            parent.child_shares += shares

    @property
    def share(self) -> float:
        """Of the whole cluster."""
        return self.parent.share * self.shares / self.parent.child_shares if self.parent else 1.0

    def running(self, now: float) -> float:
        return max(self.accrued + self.rate * (now - self.since), 0.0)


class Usage:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.root = Holder("", "", None, 1.0)
        self.holders: dict[tuple[str, str], Holder] = {}  # of users, by account and user
        self.changed: dict[Holder, None] = {}  # those whose totals have yet to be stored
        self._accounts: dict[str, Holder] = {"": self.root}
        self._half_life: float = terms.billing.half_life_days * DAY
        self._discount: float = 1.0 - terms.billing.revocable_price
        self._gpu_cpus: float = terms.billing.gpu_cpus
        self._max_grace: float = terms.billing.max_grace_seconds
        self._prices = {name: service.price for name, service in terms.classes.items()}
        for name in terms.accounts:
            self._account(name)

    def holder(self, account: str, user: str) -> Holder:
        holder = self.holders.get((account, user))
        if holder is None:
            shares = self.terms.users[user].shares if user in self.terms.users else 1.0
            holder = self.holders[account, user] = Holder(account, user, self._account(account), shares)
        return holder

    def holder_of(self, job: Job) -> Holder:
        return self.holder(job.request.account, job.user)

    def recent(self, holder: Holder, now: float) -> float:
        return self._faded(holder.totals, now) + holder.running(now)

    def fair_share(self, holder: Holder, now: float) -> float:
        """1 with no use, 0.5 with just its share, and towards 0 above that."""
        everyone = self.recent(self.root, now)
        return float(0.5 ** (self._effective(holder, now) / everyone / holder.share)) if everyone > 0 else 1.0

    def is_flexible(self, job: Job) -> bool:
        return job.request.malleable and job.request.grace <= self._max_grace

    def meter(self, job: Job, now: float) -> None:
        """Call after any change to a job."""
        bill, run = job.bill, job.run
        if bill is None:
            if run is None:
                return
            bill = job.bill = Bill(self._prices.get(job.request.service, 1.0), self._discount, now)
        whole = self._cpus(job, run, run.allocation.size) if run else 0.0
        firm = self._cpus(job, run, job.request.smallest) if run and self.is_flexible(job) else whole
        if firm != bill.firm_cpus or whole - firm != bill.revocable_cpus:
            amount, rate = bill.amount(now), bill.rate
            bill.advance(now if run else max(job.ended or job.sizes[-1][0], bill.since))
            bill.firm_cpus, bill.revocable_cpus = firm, whole - firm
            self._charge(job, bill.amount(now) - amount, bill.rate - rate, now)

    def waive(self, job: Job, seconds: float, now: float) -> None:
        """A pause that the scheduler has imposed is free."""
        if (bill := job.bill) and not bill.forfeited:
            bill.waive(seconds)
            self._charge(job, -bill.rate * seconds, 0.0, now)

    def forfeit(self, job: Job, now: float) -> None:
        """The job has missed a deadline to shrink: it pays in full from its start, and its user loses the credit."""
        if bill := job.bill:
            amount, rate = bill.amount(now), bill.rate
            bill.forfeited = True
            self._charge(job, bill.amount(now) - amount, bill.rate - rate, now)
            holder = self.holder_of(job)
            holder.totals.forfeited_until = now + self._half_life
            self.changed[holder] = None

    def close(self, job: Job, now: float) -> None:
        """Move the bill of a job that has ended into the totals."""
        if bill := job.bill:
            ended = Totals()
            ended.jobs, ended.firm, ended.revocable, ended.time = 1, bill.firm, bill.revocable, now
            ended.billed = ended.recent = max(bill.amount(now), 0.0)
            self._charge(job, -bill.amount(now), 0.0, now)
            self.add(self.holder_of(job), ended)
            self.changed[self.holder_of(job)] = None

    def resume(self, job: Job, now: float) -> None:
        """Take in a job that was billed before a restart."""
        if job.bill:
            self._charge(job, job.bill.amount(now), job.bill.rate, now)
        self.meter(job, now)

    def add(self, holder: Holder, more: Totals) -> None:
        holder.totals.forfeited_until = max(holder.totals.forfeited_until, more.forfeited_until)
        each: Holder | None = holder
        while each:
            totals, time = each.totals, max(each.totals.time, more.time)
            totals.recent, totals.time = self._faded(totals, time) + self._faded(more, time), time
            totals.jobs += more.jobs
            totals.firm += more.firm
            totals.revocable += more.revocable
            totals.billed += more.billed
            each = each.parent

    def _account(self, name: str) -> Holder:
        """One that has left the terms keeps its place, under the root."""
        if name not in self._accounts:
            known = self.terms.accounts.get(name)
            parent = self._account(known.parent) if known else self.root
            self._accounts[name] = Holder(name, "", parent, known.shares if known else 1.0)
        return self._accounts[name]

    def _effective(self, holder: Holder, now: float) -> float:
        """Its own use, and its part of what the rest of its account has used."""
        own, parent = self.recent(holder, now), holder.parent
        if parent is None or parent is self.root:
            return own
        return own + (self._effective(parent, now) - own) * holder.shares / parent.child_shares

    def _faded(self, totals: Totals, now: float) -> float:
        return (
            totals.recent * float(0.5 ** ((now - totals.time) / self._half_life))
            if now > totals.time
            else totals.recent
        )

    def _cpus(self, job: Job, run: Run, size: int) -> float:
        size = min(size, run.allocation.size)
        cpus = float(size * job.request.cpus)
        if self._gpu_cpus:
            cpus += self._gpu_cpus * run.allocation.gpu_count(size)
        return cpus

    def _charge(self, job: Job, amount: float, rate: float, now: float) -> None:
        each: Holder | None = self.holder_of(job)
        while each:
            each.accrued += each.rate * (now - each.since) + amount
            each.rate, each.since = each.rate + rate, now
            each = each.parent
