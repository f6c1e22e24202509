"""The policies that have names."""

from collections.abc import Callable
from typing import Final

from supple.policy.backfill import Easy
from supple.policy.basic import Arrival, Pack, Throttle
from supple.policy.conservative import Bookings
from supple.policy.policy import Policy
from supple.policy.prediction import LastTwo, ShortestBehindFirst
from supple.policy.published import AtPresentSize, PromisedFirst, Promises, Strategy
from supple.policy.rules import Avg, Min, Pref, Rule
from supple.policy.sharing import EqualShares
from supple.policy.stages import Forecast, Order

LIVE_DEPTH: Final = 500


def _policy(forecast: Forecast, order: Order, backfills: bool = True) -> Policy:
    place = Pack()
    return Policy(forecast, order, [Throttle()], Easy(place, backfills), EqualShares(place))


def fcfs() -> Policy:
    return _policy(Forecast(), Arrival(), backfills=False)


def easy() -> Policy:
    policy = _policy(Forecast(), Arrival())
    policy.eager = False
    return policy


def conservative() -> Policy:
    return _policy(Forecast(), Bookings())


def easy_plus_plus() -> Policy:
    return _policy(LastTwo(), ShortestBehindFirst())


def _published(rule: Rule) -> Policy:
    place, promised = Pack(), Promises()
    return Policy(AtPresentSize(), PromisedFirst(promised), [Throttle()], Easy(place), Strategy(rule, promised, place))


def adaptive() -> Policy:
    policy = _policy(Forecast(), Arrival())
    policy.depth = LIVE_DEPTH
    return policy


class Preset:
    def __init__(self, make: Callable[[], Policy], summary: str, elastic: bool = False) -> None:
        self.make = make
        self.summary = summary
        self.elastic = elastic  # otherwise it stands for a system that knows only one size for each job


PRESETS: Final = {
    "fcfs": Preset(fcfs, "Jobs start strictly in order of arrival."),
    "easy": Preset(easy, "In order of arrival, but a job may go first if it cannot delay the first that waits."),
    "conservative": Preset(conservative, "In order of arrival, but a job may go first if it can delay no other."),
    "easy-plus-plus": Preset(
        easy_plus_plus, "As easy, with run times predicted from each user's last two, and the shortest going first."
    ),
    "min": Preset(
        lambda: _published(Min()),
        "Jobs start at their smallest, and the least grown goes to its largest.",
        elastic=True,
    ),
    "pref": Preset(
        lambda: _published(Pref()), "Jobs start at their preferred size, and are kept near it.", elastic=True
    ),
    "avg": Preset(
        lambda: _published(Avg()),
        "Jobs start at their smallest, and are kept equally far into their ranges.",
        elastic=True,
    ),
    "adaptive": Preset(
        adaptive,
        "Supple's own: as easy, but elastic jobs shrink to let others start, and share what is idle equally.",
        elastic=True,
    ),
}
