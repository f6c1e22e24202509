"""Batsim's workloads. A job's run time is that of its profile."""

from math import isqrt

import msgspec
from msgspec import Struct

from supple.formats.logs.hardware import Hardware
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.workload import UNREADABLE, ReadOptions, Workload

NO_PROFILE = "its profile is missing, or of a type that has no run time by itself"


class BatsimJob(Struct):
    id: int | str
    subtime: float
    res: int
    profile: str | int
    walltime: float = -1.0
    user: str | int = ""


class Profile(Struct):
    type: str
    delay: float = 0.0
    cpu: float | list[float] = 0.0
    com: float | list[float] = 0.0
    generation_strategy: str = ""
    seq: list[str] = []
    repeat: int = 1
    nb: int = 1  # the old name of repeat


class Document(Struct):
    jobs: list[object]
    profiles: dict[str, Profile]
    nb_res: int = 0


def read_batsim(data: object, options: ReadOptions) -> Workload:
    document = msgspec.convert(data, Document, strict=False)
    workload = Workload("Batsim", rows=len(document.jobs), processors=max(document.nb_res, 0), in_nodes=True)
    profiles = Profiles(document.profiles, Hardware(options))
    for row in document.jobs:
        try:
            job = msgspec.convert(row, BatsimJob, strict=False)
            run = profiles.seconds(str(job.profile), max(job.res, 1))
        except msgspec.ValidationError:
            workload.skip(UNREADABLE)
        except KeyError:
            workload.skip(NO_PROFILE)
        else:
            limit, number = max(job.walltime, 0.0), len(workload.jobs) + 1
            workload.add(LoggedJob(number, job.subtime, run, job.res, limit, str(job.user), name=str(job.id)))
    profiles.hardware.account_for(workload)
    return workload


class Profiles:
    def __init__(self, profiles: dict[str, Profile], hardware: Hardware) -> None:
        self.hardware = hardware
        self._profiles = profiles
        self._known: dict[tuple[str, int], float] = {}

    def seconds(self, name: str, nodes: int) -> float:
        if (name, nodes) not in self._known:
            self._known[name, nodes] = self._work_out(self._profiles[name], nodes)
        return self._known[name, nodes]

    def _work_out(self, profile: Profile, nodes: int) -> float:
        kind = profile.type.lower().replace("_", "").removesuffix("profile")
        if kind == "delay":
            return profile.delay
        if kind in ("sequentialcomposition", "composed"):
            return profile.repeat * profile.nb * sum(self.seconds(name, nodes) for name in profile.seq)
        if not kind.startswith(("parallel", "ptask", "msgpar")) or kind.endswith(("pfs", "storage", "staging")):
            raise KeyError(kind)
        spread = kind.endswith(("total", "tot")) or "spread" in profile.generation_strategy.lower()
        share = 1 / nodes if spread else 1.0
        flops = max(profile.cpu, default=0.0) if isinstance(profile.cpu, list) else profile.cpu * share
        sent = _most_sent(profile.com) if isinstance(profile.com, list) else profile.com * share * (nodes - 1)
        return max(self.hardware.compute(flops), self.hardware.transfer(sent))


def _most_sent(matrix: list[float]) -> float:
    """By any one node to the others."""
    side = isqrt(len(matrix))
    return max(
        (sum(matrix[row * side : (row + 1) * side]) - matrix[row * (side + 1)] for row in range(side)), default=0.0
    )
