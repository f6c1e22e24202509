"""Makes a share of a log's rigid jobs moldable, malleable or evolving."""

from functools import partial
from math import ceil, floor

from msgspec import Struct
from msgspec.structs import replace

from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import EVOLVING, MALLEABLE, MOLDABLE, Scaling, amdahl


class Elasticity(Struct, frozen=True):
    malleable: float = 0.0  # shares of the jobs
    moldable: float = 0.0
    evolving: float = 0.0
    shrink: float = 4.0  # a job may go down to its size over this
    grow: float = 4.0  # and up to its size times this
    efficiency: float = 0.8  # at its logged size, by Amdahl's law
    pause: float = 10.0  # seconds for which a resize stops it
    evolve: float = 2.0  # an evolving job starts at its size over this, and asks for its size times this
    evolve_from: float = 0.3  # shares of its work
    evolve_until: float = 0.8
    random: bool = False  # the jobs are drawn by the seed, and not spread evenly by number
    seed: int = 0

    @property
    def applies(self) -> bool:
        return bool(self.malleable or self.moldable or self.evolving)

    def kind(self, number: int) -> str:
        """Each share is spread evenly over the job numbers that the shares before it have left."""
        if self.random:
            from hashlib import blake2b

            number = int.from_bytes(blake2b(f"{self.seed} {number}".encode(), digest_size=4).digest())
        left = 1.0
        for kind, share in ((MALLEABLE, self.malleable), (MOLDABLE, self.moldable), (EVOLVING, self.evolving)):
            part = min(share / left, 1.0) if left > 0 else 0.0
            part = 1.0 if part > 1 - 1e-9 else part
            if floor(number * part) > floor((number - 1) * part):
                return kind
            number, left = number - floor(number * part), left - share
        return ""

    def scaling(self, job: LoggedJob, cpus: int) -> Scaling | None:
        """What the log says of the job, or else what these settings make of it."""
        if job.scaling:
            scaling, size = job.scaling, min(job.scaling.largest, cpus)
            asks = tuple((share, min(asked, size)) for share, asked in scaling.asks)
            return replace(scaling, largest=size, preferred=min(scaling.preferred, size), asks=asks)
        size, kind = job.size, self.kind(job.number)
        if size == 1 or not kind:
            return None
        speed = partial(amdahl, size, self.efficiency)
        if kind != EVOLVING:
            return Scaling(kind, ceil(size / self.shrink), min(floor(size * self.grow), cpus), size, speed)
        low, high = ceil(size / self.evolve), min(floor(size * self.evolve), cpus)
        return Scaling(kind, low, high, low, speed, ((self.evolve_from, high), (self.evolve_until, low)))
