"""Turns the work that simulators' files state, in flops and bytes, into seconds."""

from supple.core.errors import UsageError
from supple.formats.logs.workload import ReadOptions, Workload


class Hardware:
    def __init__(self, options: ReadOptions) -> None:
        self._rates = {"--flops": options.flops, "--bandwidth": options.bandwidth}
        self._used: set[str] = set()

    def compute(self, flops: float) -> float:
        return self._seconds("--flops", flops)

    def transfer(self, size: float) -> float:
        return self._seconds("--bandwidth", size)

    def account_for(self, workload: Workload) -> None:
        """Call when all has been read, so that one message names all that is missing."""
        units = {"--flops": "flops", "--bandwidth": "bytes"}
        used = [option for option in units if option in self._used]
        if missing := [option for option in used if not self._rates[option]]:
            raise UsageError(
                f"its jobs are given in {' and '.join(units[option] for option in missing)}, not in seconds; say how "
                f"many a node does in a second with {' and '.join(missing)}, as in {missing[0]} 1e10"
            )
        if used:
            rates = " and ".join(f"{self._rates[option]:g} {units[option]}" for option in used)
            workload.assumptions.append(f"Run times are modelled: {rates} a second on each node, with no contention.")

    def _seconds(self, option: str, amount: float) -> float:
        if amount:
            self._used.add(option)
        return amount / (self._rates[option] or 1.0)
