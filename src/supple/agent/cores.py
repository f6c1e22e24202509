"""Decides which of a node's CPUs each unit of each job runs on.

A job has a claim if its CPUs are at most `near_cpus` for each of its GPUs. It then gets them in its GPUs' NUMA
domains, and jobs without a claim move aside. No claim is given more of a domain than its GPUs there stand for, so
all claims can be met together.

A set of CPUs is an integer with a bit for each, in which those of a core are neighbours.
"""

from collections import Counter
from collections.abc import Iterator

from supple.protocol.hardware import Hardware


class Zone:
    """The CPUs of a NUMA domain in one socket."""

    def __init__(self, numa: int, cores: list[int]) -> None:
        self.numa = numa
        self.cores = cores
        self.cpus = sum(cores)

    def pick(self, free: int, count: int, beside: int) -> int:
        """Whole cores, and for the rest a core that is broken already, best by the CPUs in `beside`."""
        picked = whole = 0
        for core in self.cores:
            if core & free == core:
                if core.bit_count() <= count:
                    picked, count = picked | core, count - core.bit_count()
                else:
                    whole |= core
            if not count:
                return picked
        left = free & self.cpus & ~picked
        own = sum(core for core in self.cores if core & beside) if beside else 0
        return picked | _first(count, left & own, left & ~whole, left)


class Unit:
    def __init__(self, gpus: list[str]) -> None:
        self.gpus = gpus
        self.cpus = 0
        self.borrowed = 0  # from others, while too few are free


class Holding:
    """One job's."""

    def __init__(self) -> None:
        self.units: dict[int, Unit] = {}
        self.each = 0  # CPUs for a unit
        self.cpus = 0  # of all its units
        self.shared: list[str] = []
        self.gpus: Counter[int] = Counter()  # in each NUMA domain
        self.claims = False

    def bound(self) -> dict[int, int]:
        return {rank: unit.cpus | unit.borrowed for rank, unit in self.units.items()}


class Cores:
    """On a node whose CPUs are only declared, it assigns none."""

    def __init__(self, hardware: Hardware) -> None:
        self._bits: dict[int, int] = {}
        self._zones: list[Zone] = []
        self._domains: dict[int, int] = {}  # the CPUs of each NUMA domain
        for domain in hardware.domains:
            cores = [sum(self._bits.setdefault(cpu, 1 << len(self._bits)) for cpu in core) for core in domain.cores]
            self._zones.append(Zone(domain.numa, cores))
            self._domains[domain.numa] = self._domains.get(domain.numa, 0) | sum(cores)
        self._numbers = list(self._bits)
        self._all = self._free = sum(self._domains.values())
        self._near = hardware.near_cpus
        # Where there is only one domain, no CPU is nearer than another.
        placed = [gpu for gpu in hardware.gpus if gpu.numa in self._domains and len(self._domains) > 1]
        self._numa_of = {gpu.name: gpu.numa for gpu in placed}
        self._free_gpus = Counter(self._numa_of.values())
        self._per_gpu = {numa: self._domains[numa].bit_count() / count for numa, count in self._free_gpus.items()}
        self._jobs: dict[int, Holding] = {}
        self._short: dict[int, None] = {}  # the jobs that lack CPUs, as an ordered set
        self._before: dict[int, dict[int, int]] = {}  # what the jobs had that the call in hand has touched

    def of(self, job: int) -> dict[int, list[int]]:
        """The CPUs of each rank."""
        bound = self._jobs[job].bound() if job in self._jobs else {}
        return {rank: sorted(self._numbers[bit.bit_length() - 1] for bit in _each(bound[rank])) for rank in bound}

    def assign(self, job: int, units: dict[int, list[str]], cpus: int, shared_gpus: list[str]) -> set[int]:
        """Give the job these ranks, each with its own GPUs and `cpus` CPUs. Returns the jobs whose CPUs changed."""
        if self._zones:
            holding = self._declare(job, units, cpus, shared_gpus)
            if holding.claims:
                self._trim(holding)
        return self._settle()

    def release(self, job: int) -> set[int]:
        """Returns the other jobs whose CPUs changed, because they had to share some until now."""
        if job not in self._jobs:
            return set()
        self._declare(job, {}, 0, [])
        del self._jobs[job], self._short[job], self._before[job]
        return self._settle()

    def restore(
        self, job: int, units: dict[int, list[str]], cpus: int, shared_gpus: list[str], held: dict[int, list[int]]
    ) -> None:
        """Take note of what `of` said before a restart. Nothing moves until the next `assign` or `release`."""
        if not self._zones:
            return
        holding = self._declare(job, units, cpus, shared_gpus)
        for rank, unit in holding.units.items():
            self._give_up(holding, unit, unit.cpus)
            bound = _first(cpus, sum({self._bits.get(cpu, 0) for cpu in held.get(rank, [])}))
            unit.borrowed = bound & ~self._free
            self._take(holding, unit, bound & self._free)
        self._before.clear()

    def _declare(self, job: int, units: dict[int, list[str]], cpus: int, shared: list[str]) -> Holding:
        holding = self._jobs.setdefault(job, Holding())
        self._touch(job)
        for rank, unit in list(holding.units.items()):
            if units.get(rank) != unit.gpus or cpus != holding.each:
                self._give_up(holding, holding.units.pop(rank), unit.cpus)
        holding.units = {rank: holding.units.get(rank) or Unit(list(units[rank])) for rank in sorted(units)}
        holding.each, holding.shared = cpus, list(shared)
        gpus = [*shared, *(gpu for own in units.values() for gpu in own)]
        if gpus or holding.gpus:
            self._free_gpus.update(holding.gpus)
            holding.gpus = self._count(gpus)
            self._free_gpus.subtract(holding.gpus)
            holding.claims = 0 < len(units) * cpus <= self._near * holding.gpus.total()
        return holding

    def _count(self, gpus: list[str]) -> Counter[int]:
        return Counter(self._numa_of[gpu] for gpu in gpus if gpu in self._numa_of)

    def _touch(self, job: int) -> None:
        if job not in self._before:
            self._before[job] = self._jobs[job].bound()
        self._short[job] = None

    def _allowance(self, holding: Holding, numa: int) -> int:
        """How many more CPUs of a domain the job's GPUs there stand for."""
        return self._near * holding.gpus[numa] - (holding.cpus & self._domains[numa]).bit_count()

    def _trim(self, holding: Holding) -> None:
        """A job that shrinks may gain a claim, or lose the GPUs that stood for some of its CPUs."""
        for numa, cpus in self._domains.items():
            for unit in reversed(holding.units.values()):
                if (excess := -self._allowance(holding, numa)) <= 0:
                    break
                self._give_up(holding, unit, _first(excess, unit.cpus & cpus))

    def _settle(self) -> set[int]:
        for claims in (True, False):  # claims first, since they make others short
            for job in [job for job in self._short if self._jobs[job].claims == claims]:
                self._touch(job)
                holding = self._jobs[job]
                for unit in holding.units.values():
                    self._fill(holding, unit)
                if holding.cpus.bit_count() == len(holding.units) * holding.each:
                    del self._short[job]
        before, self._before = self._before, {}
        return {job for job, bound in before.items() if self._jobs[job].bound() != bound}

    def _fill(self, holding: Holding, unit: Unit) -> None:
        if holding.gpus and _missing(holding, unit):
            for numa, share in self._shares(holding, unit).items():
                self._fill_near(holding, unit, numa, share - (unit.cpus & self._domains[numa]).bit_count())
            for numa in holding.gpus:
                self._fill_near(holding, unit, numa, holding.each)
        if not holding.claims:
            self._fill_from(holding, unit, self._all, _missing(holding, unit))
        if unit.borrowed or _missing(holding, unit):
            self._borrow(holding, unit)

    def _shares(self, holding: Holding, unit: Unit) -> dict[int, int]:
        """The CPUs that the unit should have in each domain. Units that share GPUs stay whole if there are enough."""
        gpus = self._count(unit.gpus or holding.shared)
        if gpus and not unit.gpus and len(holding.units) >= len(gpus):
            load = {
                numa: ((holding.cpus & self._domains[numa]).bit_count() + holding.each) / gpus[numa] for numa in gpus
            }
            return {min(load, key=load.__getitem__): holding.each}
        shares, cpus, left = {}, holding.each, gpus.total()
        for numa, count in gpus.items():
            shares[numa] = -(-cpus * count // left)
            cpus, left = cpus - shares[numa], left - count
        return shares

    def _fill_near(self, holding: Holding, unit: Unit, numa: int, count: int) -> None:
        count, cpus = min(count, _missing(holding, unit)), self._domains[numa]
        if holding.claims:
            count = min(count, self._allowance(holding, numa))
            self._clear(cpus, count)
        self._fill_from(holding, unit, cpus, count)

    def _clear(self, cpus: int, count: int) -> None:
        """Have so many of these CPUs free, at the cost of jobs without a claim: first the newest without GPUs."""
        if (self._free & cpus).bit_count() >= count:
            return
        others = [job for job, holding in reversed(self._jobs.items()) if holding.cpus & cpus and not holding.claims]
        for job in sorted(others, key=lambda job: bool(self._jobs[job].gpus)):
            self._touch(job)
            for unit in reversed(self._jobs[job].units.values()):
                lacking = count - (self._free & cpus).bit_count()
                self._give_up(self._jobs[job], unit, _first(lacking, unit.cpus & cpus))
                if (self._free & cpus).bit_count() >= count:
                    return

    def _fill_from(self, holding: Holding, unit: Unit, cpus: int, count: int) -> None:
        while count > 0 and (free := self._free & cpus):
            zones = [zone for zone in self._zones if zone.cpus & free]
            zone = max(zones, key=lambda zone: self._merit(zone, holding, unit, count)) if zones[1:] else zones[0]
            picked = zone.pick(free, count, holding.cpus)
            self._take(holding, unit, picked)
            count -= picked.bit_count()

    def _merit(self, zone: Zone, holding: Holding, unit: Unit, count: int) -> tuple[float, ...]:
        free = (self._free & zone.cpus).bit_count()
        kept = max(self._free_gpus[zone.numa], 0) * self._per_gpu.get(zone.numa, 0)  # for the free GPUs
        spare = (self._free & self._domains[zone.numa]).bit_count() - kept
        holds_job = free >= len(holding.units) * holding.each - holding.cpus.bit_count()
        return (
            free >= count,
            spare >= min(count, free),
            bool(zone.cpus & unit.cpus),
            bool(zone.cpus & holding.cpus),
            holds_job,
            -free if holds_job and spare >= count else spare,  # the tightest fit leaves room for wide jobs
        )

    def _borrow(self, holding: Holding, unit: Unit) -> None:
        near = sum(self._domains[numa] for numa in holding.gpus) or self._all
        shared = holding.cpus
        for job in self._short:
            for other in self._jobs[job].units.values():
                shared |= other.borrowed
        choices = (unit.borrowed & near, near & ~shared, near, self._all)
        unit.borrowed = _first(_missing(holding, unit), *(cpus & ~unit.cpus for cpus in choices))

    def _take(self, holding: Holding, unit: Unit, cpus: int) -> None:
        self._free &= ~cpus
        holding.cpus |= cpus
        unit.cpus |= cpus

    def _give_up(self, holding: Holding, unit: Unit, cpus: int) -> None:
        self._free |= cpus
        holding.cpus &= ~cpus
        unit.cpus &= ~cpus


def _missing(holding: Holding, unit: Unit) -> int:
    return holding.each - unit.cpus.bit_count()


def _each(cpus: int) -> Iterator[int]:
    while cpus:
        yield cpus & -cpus
        cpus &= cpus - 1


def _first(count: int, *choices: int) -> int:
    """Up to so many CPUs, from each set in turn."""
    picked = 0
    for cpus in choices:
        for bit in _each(cpus & ~picked):
            if picked.bit_count() >= count:
                return picked
            picked |= bit
    return picked
