from mypy_extensions import mypyc_attr

SavedBill = tuple[float, float, float, bool, tuple[float, float, float, float]]  # part of the store's format


@mypyc_attr(acyclic=True)
class Bill:
    """What one job has held, in CPU-seconds, and what it holds now. Revocable CPUs are those above its minimum."""

    __slots__ = ("discount", "firm", "firm_cpus", "forfeited", "price", "revocable", "revocable_cpus", "since")

    def __init__(self, price: float, discount: float, since: float) -> None:
        self.price = price
        self.discount = discount  # the share of the price that revocable CPUs are spared
        self.forfeited = False
        self.since = since  # the sums go up to this time
        self.firm = 0.0
        self.revocable = 0.0
        self.firm_cpus = 0.0
        self.revocable_cpus = 0.0

    def saved(self) -> SavedBill:
        held = self.firm, self.revocable, self.firm_cpus, self.revocable_cpus
        return self.price, self.discount, self.since, self.forfeited, held

    @staticmethod
    def restored(saved: SavedBill) -> "Bill":
        price, discount, since, forfeited, held = saved
        bill = Bill(price, discount, since)
        bill.forfeited = forfeited
        bill.firm, bill.revocable, bill.firm_cpus, bill.revocable_cpus = held
        return bill

    def advance(self, time: float) -> None:
        self.firm += self.firm_cpus * (time - self.since)
        self.revocable += self.revocable_cpus * (time - self.since)
        self.since = time

    def waive(self, seconds: float) -> None:
        self.firm -= self.firm_cpus * seconds
        self.revocable -= self.revocable_cpus * seconds

    def amount(self, now: float) -> float:
        return self._priced(self.firm, self.revocable) + self.rate * (now - self.since)

    @property
    def rate(self) -> float:
        return self._priced(self.firm_cpus, self.revocable_cpus)

    def _priced(self, firm: float, revocable: float) -> float:
        return self.price * (firm + revocable * (1.0 if self.forfeited else 1.0 - self.discount))
