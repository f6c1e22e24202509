"""How the CPUs that waiting jobs leave over are divided among the malleable ones."""

from abc import abstractmethod

from mypy_extensions import mypyc_attr

from supple.core.job import Job, Run
from supple.policy.draft import Admission, Draft
from supple.policy.growth import Grower
from supple.policy.stages import Stage


@mypyc_attr(acyclic=True)
class Share:
    """A job whose size is left to the scheduler: running, or admitted in this plan."""

    __slots__ = ("admission", "grower", "job", "least", "most", "run", "size", "target", "turn", "unit")

    def __init__(self, job: Job, run: Run | None, admission: Admission | None, size: int) -> None:
        request = job.request
        self.job = job
        self.run = run
        self.admission = admission
        self.grower: Grower | None = None
        self.size = size
        self.least = min(request.smallest, size)
        self.most = request.largest if run is None or run.growable else size
        self.unit = request.cpus  # how much of the pool one unit takes
        self.target = self.least
        self.turn = 0  # among the jobs above their targets, the lowest gives first


class Division(Stage):
    @abstractmethod
    def divide(self, draft: Draft, shares: list[Share], pool: int) -> None:
        """Set the targets, which start at the least. A job goes down to its target only if another takes the rest."""

    def pays(self, draft: Draft, share: Share, size: int) -> bool:
        """Whether growing a running job to this size is worth the resize."""
        return True

    def lends(self, draft: Draft) -> bool:
        """Whether the waiting job in hand may have others shrunk."""
        return True


class Equipartition(Division):
    """Every job gets its smallest size, and the rest is dealt out evenly."""

    def divide(self, draft: Draft, shares: list[Share], pool: int) -> None:
        deal(shares, pool - sum([share.target * share.unit for share in shares]))


def deal(shares: list[Share], amount: int) -> int:
    """Raise the targets evenly by this much in all, and return what is left."""
    for done, share in enumerate(sorted(shares, key=_room)):
        units = max(min(share.most - share.target, amount // (len(shares) - done) // share.unit), 0)
        share.target += units
        amount -= units * share.unit
    return amount


def _room(share: Share) -> tuple[int, int]:
    """An odd unit goes to the last, which should be the job that has it already."""
    return (share.most - share.target) * share.unit, share.size
