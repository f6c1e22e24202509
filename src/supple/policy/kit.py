"""The stages that a site's terms call for, its own among them. Every preset is built around these."""

from typing import Final

from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.policy.basic import Pack, Throttle
from supple.policy.division import Division
from supple.policy.experience import Experience
from supple.policy.fairness import Fairness
from supple.policy.limits import Exclusion, UserLimits, Windows
from supple.policy.plugins import CheckedPlace, Listener, load
from supple.policy.policy import Policy
from supple.policy.preemption import Preempting
from supple.policy.priority import (
    BREVITY,
    SHARE,
    Brevity,
    Expansion,
    FairShare,
    Fit,
    Flexibility,
    Priority,
    Service,
    Width,
)
from supple.policy.ranking import Ranking
from supple.policy.sharing import Sharing
from supple.policy.stages import Admit, Factor, Forecast, Limit, Order, Place, Size, Stage

LIVE_DEPTH: Final = 500
SHARE_WITH_ACCOUNTS: Final = 2.0


class Kit:
    def __init__(self, terms: Terms, experience: Experience | None) -> None:
        self.terms = terms
        self.experience = experience or Experience()
        self.own = {name: load(name) for name in terms.stages}
        self.place: Place = Pack()
        self.limits: list[Limit] = [Throttle()]
        self._fairness: Fairness | None = None
        if terms.has_limits:
            self.limits.append(UserLimits(terms))
        if terms.reservations:
            self.limits.append(Windows(terms.reservations))
        for name, stage in self.own.items():
            if isinstance(stage, Limit):
                self.limits.append(stage)
            elif isinstance(stage, Place):
                self.place = CheckedPlace(name, stage)
        if exclusive := {name for name, service in terms.classes.items() if service.exclusive}:
            self.limits.append(Exclusion(exclusive, list(self.limits)))

    def priority(self, weights: dict[str, float]) -> Priority:
        terms = self.terms
        factors: dict[str, Factor] = {
            "expansion": Expansion(),
            "size": Width(),
            "fit": Fit(),
            "class": Service(terms),
            SHARE: FairShare(),
            "flexibility": Flexibility(),
            BREVITY: Brevity(self.experience.history),
        }
        factors |= {name: stage for name, stage in self.own.items() if isinstance(stage, Factor)}
        if unknown := terms.priority.keys() - factors.keys():
            raise UsageError(f"there is no priority factor {min(unknown)!r}; the factors are {', '.join(factors)}")
        weights = dict.fromkeys(self.own, 1.0) | weights
        if terms.accounts or any(user.shares != 1 for user in terms.users.values()):
            weights[SHARE] = SHARE_WITH_ACCOUNTS
        if not terms.classes:
            weights["class"] = 0.0
        return Priority(terms, factors, weights | terms.priority)

    def fairness(self, order: Order) -> Fairness:
        undelayable = {name for name, user in self.terms.users.items() if user.undelayable}
        self._fairness = Fairness(self.terms.fairness, undelayable, order, self.limits)
        return self._fairness

    def sharing(self, division: Division, order: Order) -> Sharing:
        return Sharing(division, self.fairness(order), self.place, self.limits)

    def policy(self, forecast: Forecast, order: Order, admit: Admit, size: Size) -> Policy:
        terms, ranks = self.terms, isinstance(order, Ranking)
        if ranks and any(service.preempts for service in terms.classes.values()):
            admit = Preempting(admit, terms, self.place)
        policy = Policy(forecast, order, self.limits, admit, size)
        for stage in self.own.values():
            if isinstance(stage, Forecast):
                policy.forecast = stage
            elif isinstance(stage, Order):
                policy.order = stage
            elif isinstance(stage, Admit):
                policy.admit = stage
            elif isinstance(stage, Size):
                policy.size = stage
        policy.terms, policy.experience, policy.fairness = terms, self.experience, self._fairness
        policy.personal = ranks or len(self.limits) > 1 or bool(self.own)
        own = list(self.own.values())
        stages: list[Stage] = [policy.forecast, policy.order, policy.size, *self.limits[1:]]
        stages += [admit] if isinstance(admit, Preempting) else []
        policy.listeners = [stage for stage in stages if stage not in own]
        policy.listeners += [Listener(name, stage, policy.problems) for name, stage in self.own.items()]
        if ranks:
            policy.depth = LIVE_DEPTH
            policy.listeners.append(self.experience)
        return policy
