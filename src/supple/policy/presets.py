"""The policies that have names."""

from collections.abc import Callable
from typing import Final

from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.policy.backfill import Deep, Easy
from supple.policy.basic import Arrival
from supple.policy.conservative import Bookings
from supple.policy.dbes import RESERVATIONS, Loans
from supple.policy.division import Equipartition
from supple.policy.experience import Experience
from supple.policy.headroom import Headroom
from supple.policy.kit import Kit
from supple.policy.marginal import Marginal
from supple.policy.mc import Cycles
from supple.policy.plugins import load
from supple.policy.policy import Policy
from supple.policy.prediction import LastTwo, ShortestBehindFirst
from supple.policy.published import AtPresentSize, PromisedFirst, Promises, Strategy
from supple.policy.ranking import Ranking
from supple.policy.rules import Avg, Min, Pref, Rule
from supple.policy.stages import Admit, Factor, Forecast, Order
from supple.policy.weighing import OverdueFirst, Weighing

# These could keep a reservation's own job waiting behind others.
WITHOUT_RESERVATIONS: Final = ("fcfs", "conservative", "mc-backfill", "dbes")

# In days of waiting.
WEIGHTS: Final = {
    "expansion": 1.0,
    "size": 0.5,
    "fit": 0.5,
    "class": 2.0,
    "share": 2.0,
    "flexibility": 1 / 24,
    "brevity": 0.0,
}
ADAPTIVE_WEIGHTS: Final = WEIGHTS | {
    "expansion": 0.0,
    "size": 0.0,
    "fit": 0.0,
    "class": 10.0,
    "share": 0.25,
    "brevity": 10.0,
}


def _plain(kit: Kit, forecast: Forecast, order: Order, admit: Admit) -> Policy:
    return kit.policy(forecast, order, admit, kit.sharing(Equipartition(), order))


def _fcfs(kit: Kit) -> Policy:
    return _plain(kit, Forecast(), Arrival(), Easy(kit.place, backfills=False))


def _easy(kit: Kit) -> Policy:
    policy = _equipartition(kit)
    policy.eager = policy.personal
    return policy


def _conservative(kit: Kit) -> Policy:
    return _plain(kit, Forecast(), Bookings(), Easy(kit.place))


def _easy_plus_plus(kit: Kit) -> Policy:
    return _plain(kit, LastTwo(), ShortestBehindFirst(), Easy(kit.place))


def _mc_backfill(kit: Kit) -> Policy:
    admit = Deep(kit.place, 1)
    return _plain(kit, Forecast(), Cycles(admit), admit)


def _priority(kit: Kit) -> Policy:
    return _plain(kit, Forecast(), Ranking(kit.priority(WEIGHTS)), Easy(kit.place))


def _equipartition(kit: Kit) -> Policy:
    return _plain(kit, Forecast(), Arrival(), Easy(kit.place))


def _dbes(kit: Kit) -> Policy:
    order, admit = Arrival(), Deep(kit.place, RESERVATIONS)
    return kit.policy(Forecast(), order, admit, kit.sharing(Loans(admit), order))


def _published(kit: Kit, rule: Rule) -> Policy:
    promised = Promises()
    order = PromisedFirst(promised)
    size = Strategy(rule, promised, kit.fairness(order), kit.place, kit.limits)
    return kit.policy(AtPresentSize(), order, Easy(kit.place), size)


def _adaptive(kit: Kit) -> Policy:
    order = OverdueFirst(kit.priority(ADAPTIVE_WEIGHTS), kit.experience, kit.limits)
    admit = Weighing(kit.place, order, Headroom(kit.experience.demand) if kit.terms.headroom else None)
    return kit.policy(Forecast(), order, admit, kit.sharing(Marginal(kit.experience, kit.terms.levels), order))


class Preset:
    def __init__(self, make: Callable[[Kit], Policy], summary: str, elastic: bool = False) -> None:
        self.make = make
        self.summary = summary
        self.elastic = elastic  # otherwise it stands for a system that knows only one size for each job


PRESETS: Final = {
    "fcfs": Preset(_fcfs, "Jobs start strictly in order of arrival."),
    "easy": Preset(_easy, "In order of arrival, but a job may go first if it cannot delay the first that waits."),
    "conservative": Preset(_conservative, "In order of arrival, but a job may go first if it can delay no other."),
    "easy-plus-plus": Preset(
        _easy_plus_plus, "As easy, with run times predicted from each user's last two, and the shortest going first."
    ),
    "mc-backfill": Preset(_mc_backfill, "As easy, but it backfills in cycles, whose depth and pace follow the queue."),
    "min": Preset(
        lambda kit: _published(kit, Min()),
        "Jobs start at their smallest, and the least grown goes to its largest.",
        elastic=True,
    ),
    "pref": Preset(
        lambda kit: _published(kit, Pref()), "Jobs start at their preferred size, and are kept near it.", elastic=True
    ),
    "avg": Preset(
        lambda kit: _published(kit, Avg()),
        "Jobs start at their smallest, and are kept equally far into their ranges.",
        elastic=True,
    ),
    "dbes": Preset(_dbes, "Idle CPUs are lent to the jobs that the first waiting ones wait for.", elastic=True),
    "equipartition": Preset(
        _equipartition, "As easy, but elastic jobs shrink to let others start, and share the rest evenly.", elastic=True
    ),
    "priority": Preset(_priority, "As equipartition, in order of the site's priority factors.", elastic=True),
    "adaptive": Preset(
        _adaptive,
        "Supple's own: jobs that are expected to be short go first, and each CPU goes where it helps the most.",
        elastic=True,
    ),
}


def build(terms: Terms, experience: Experience | None = None) -> Policy:
    if terms.policy not in PRESETS:
        raise UsageError(f"there is no policy {terms.policy!r}; the policies are {', '.join(PRESETS)}")
    if terms.reservations and terms.policy in WITHOUT_RESERVATIONS:
        raise UsageError(f"the policy {terms.policy} cannot keep advance reservations; choose another, such as easy")
    return PRESETS[terms.policy].make(Kit(terms, experience))


def check(terms: Terms) -> None:
    """Refuse terms that do not work, or that their own policy would ignore."""
    if isinstance(build(terms).order, Ranking):
        return
    ignored = [f"the factor {name}" for name in terms.stages if isinstance(load(name), Factor)]
    ignored += [f"classes.{name}" for name, service in terms.classes.items() if service.level]
    if ignored := ignored + ["[priority]"] * bool(terms.priority):
        raise UsageError(f"the policy {terms.policy} has no priorities, so it would ignore {ignored[0]}")
