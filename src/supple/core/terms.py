"""A site's terms of use: who may run what and where, who goes first, and at what price.

Clients import this file, so it stays free of the rest of the core. Times are in seconds, and None is no bound.
"""

from math import inf
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from supple.core.errors import UsageError
from supple.core.spec import Spec

Amount = Annotated[float, Meta(ge=0, le=1e10)]
Positive = Annotated[float, Meta(gt=0, le=1e10)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=10**9)]


class Table(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Offer(Table):
    """Something that a job can ask for by name."""

    users: list[str] = []  # empty for all


class Tier(Offer):
    default: bool = False
    max_time: Positive | None = None


class ServiceClass(Tier):
    level: Fraction = 0.0
    price: Amount = 1.0
    preempts: bool = False  # the jobs of lower classes
    exclusive: bool = False  # while one of its jobs waits, no other starts
    requeue: bool = False  # its jobs allow it, unless they say otherwise


class Partition(Tier):
    nodes: list[str] = []  # empty for all


class Account(Offer):
    parent: str = ""
    shares: Positive = 1.0


class Reservation(Offer, kw_only=True):
    start: float
    end: float
    nodes: list[str] = []  # empty for all
    cpus: Count | None = None  # on each of them


class Limits(Table):
    """On what a user's running jobs hold that cannot be taken back."""

    max_jobs: Count | None = None
    max_cpus: Count | None = None
    max_gpus: Annotated[int, Meta(ge=0, le=10**9)] | None = None


class User(Limits):
    account: str = ""
    service: str = field(default="", name="class")
    shares: Positive = 1.0
    undelayable: bool = False


class Fairness(Table):
    """Bounds on the delay that requests for more may cause to other users."""

    job_delay_seconds: Amount | None = 600.0
    user_delay_seconds: Amount | None = None
    interval_seconds: Positive = 3600.0
    decay: Fraction = 0.2


class Billing(Table):
    revocable_price: Fraction = 0.5
    gpu_cpus: Amount = 0.0  # a GPU is billed as so many CPUs
    max_grace_seconds: Amount = 300.0  # a job that takes longer to give way has nothing revocable
    half_life_days: Positive = 7.0


class Terms(Table):
    policy: str = "adaptive"
    stages: list[str] = []
    headroom: bool = True
    priority: dict[str, Annotated[float, Meta(ge=0, le=1000)]] = {}
    limits: Limits = field(default_factory=Limits)
    fairness: Fairness = field(default_factory=Fairness)
    billing: Billing = field(default_factory=Billing)
    users: dict[str, User] = {}
    accounts: dict[str, Account] = {}
    classes: dict[str, ServiceClass] = {}
    partitions: dict[str, Partition] = {}
    reservations: dict[str, Reservation] = {}

    @property
    def levels(self) -> dict[str, float]:
        return {name: service.level for name, service in self.classes.items()}

    @property
    def has_limits(self) -> bool:
        return any(self.limits_of(user) != Limits() for user in ("", *self.users))

    @property
    def restricts(self) -> bool:
        """Whether `applied` can change or refuse a job that names nothing."""
        return bool(self.users or self.classes or self.partitions) or self.has_limits

    def limits_of(self, user: str) -> Limits:
        own = self.users.get(user, self.limits)
        named = {name: getattr(own, name) for name in Limits.__struct_fields__}
        return replace(self.limits, **{name: most for name, most in named.items() if most is not None})

    def applied(self, spec: Spec, user: str) -> Spec:
        """The request with the site's defaults, or UsageError. A name of a kind that the site lacks is dropped."""
        own = self.users.get(user) or User()
        service, terms = _choose("class", self.classes, spec.service or own.service or _default(self.classes), user)
        partition, area = _choose("partition", self.partitions, spec.partition or _default(self.partitions), user)
        account, _ = _choose("account", self.accounts, spec.account or own.account, user)
        if spec.reservation and not self.reservations:
            raise UsageError(f"there is no reservation {spec.reservation!r}: this cluster has none")
        _, window = _choose("reservation", self.reservations, spec.reservation, user)
        spec = replace(spec, service=service, partition=partition, account=account)
        if terms:
            spec = _within_time(spec, f"class {service}", terms)
            spec = replace(spec, requeue=(terms.requeue or None) if spec.requeue is None else spec.requeue)
        if area:
            spec = _on_nodes(_within_time(spec, f"partition {partition}", area), f"partition {partition}", area.nodes)
        if window:
            spec = _on_nodes(spec, f"reservation {spec.reservation}", window.nodes)
        limits, most = self.limits_of(user), self.billing.max_grace_seconds
        if spec.malleable and spec.grace > most and (limits.max_cpus or limits.max_gpus):
            raise UsageError(f"an elastic job may grow past its user's limits, so its --grace may be at most {most:g}")
        return _within_limits(spec, user, limits)


T = TypeVar("T", bound=Offer)


def _default(tiers: dict[str, ServiceClass] | dict[str, Partition]) -> str:
    return next((name for name, tier in tiers.items() if tier.default), "")


def _choose(kind: str, offers: dict[str, T], name: str, user: str) -> tuple[str, T | None]:
    if not (offers and name):
        return "", None
    if name not in offers:
        raise UsageError(f"there is no {kind} {name!r}; this cluster has {', '.join(offers)}")
    if offers[name].users and user not in offers[name].users:
        raise UsageError(f"{kind} {name} is for {', '.join(offers[name].users)}, not for user {user}")
    return name, offers[name]


def _within_time(spec: Spec, what: str, tier: Tier) -> Spec:
    if tier.max_time is None:
        return spec
    if tier.max_time < spec.limit < inf:
        raise UsageError(f"the time limit is {spec.limit:g} s, and {what} allows {tier.max_time:g} s")
    return replace(spec, limit=min(spec.limit, tier.max_time))


def _on_nodes(spec: Spec, what: str, nodes: list[str]) -> Spec:
    if not nodes:
        return spec
    inside = set(nodes)
    only = tuple(name for name in spec.only if name in inside) if spec.only else tuple(nodes)
    if not only:
        raise UsageError(f"none of the nodes that the job may use is in {what}")
    return replace(spec, only=only)


def _within_limits(spec: Spec, user: str, limits: Limits) -> Spec:
    for noun, needed, most in (
        ("CPUs", spec.smallest * spec.cpus, limits.max_cpus),
        ("GPUs", spec.smallest * spec.gpus + spec.fewest_nodes * spec.node_gpus, limits.max_gpus),
    ):
        if most is not None and needed > most:
            raise UsageError(f"this job can never run: it needs {needed} {noun}, and user {user} may hold {most}")
    if spec.node_gpus and limits.max_gpus:
        return replace(
            spec, max_nodes=min(spec.max_nodes, (limits.max_gpus - spec.smallest * spec.gpus) // spec.node_gpus)
        )
    return spec
