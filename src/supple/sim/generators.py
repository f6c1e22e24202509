"""Workloads that need no data. The same seed gives the same jobs."""

from collections.abc import Sequence
from functools import partial
from math import exp, floor, log2
from random import Random

from msgspec.structs import replace

from supple.core.terms import ServiceClass, Terms, User
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import EVOLVING, Scaling, amdahl
from supple.formats.logs.workload import Workload

# NERSC's ESP-2. For each type: its share of the machine, how many there are, and their seconds.
ESP_TYPES = {
    "A": (0.03125, 75, 267),
    "B": (0.0625, 9, 322),
    "C": (0.5, 3, 534),
    "D": (0.25, 3, 616),
    "E": (0.5, 3, 315),
    "F": (0.0625, 9, 1846),
    "G": (0.125, 6, 1334),
    "H": (0.1582, 6, 1067),
    "I": (0.03125, 24, 1432),
    "J": (0.0625, 24, 725),
    "K": (0.0957, 15, 487),
    "L": (0.125, 36, 366),
    "M": (0.25, 15, 187),
}
ESP_AT_ONCE = 50
ESP_FULL_MACHINE = "Z"
ESP_FULL_MACHINE_AT = (2400.0, 7200.0)
ESP_EVOLVING = ("F", "G", "H", "I", "J")
ESP_MORE = 4
ESP_ASKS_AT = 0.16
ESP_LAST_PAUSE = 1800.0

MONDAY = 1704067200.0  # 2024-01-01, midnight in UTC
LIMITS = [60.0 * minutes for minutes in (10, 15, 30, 60, 120, 240, 360, 480, 720, 1440, 2880)]
BY_HOUR = (3, 2, 2, 2, 2, 2, 3, 4, 7, 9, 10, 10, 8, 9, 10, 10, 10, 9, 7, 5, 5, 5, 4, 4)
WEEKEND = 0.45


def esp(processors: int, seed: int, throughput: bool) -> Workload:
    """With seed 0, the gaps between arrivals are exactly 30 s. A job's user is its type."""
    rng, left = Random(seed), [name for name, (_, count, _) in ESP_TYPES.items() for _ in range(count)]
    workload = Workload("ESP-2", processors=processors)
    state, submit = 142, 0.0
    for number in range(1, len(left) + 1):
        state = (3476221 * state + 1) % 10**6
        name = left.pop(state % len(left))
        share, _, seconds = ESP_TYPES[name]
        if number > ESP_AT_ONCE:
            submit += max(round(rng.gauss(30, 5)), 0) if seed else 30
        size = max(floor(share * processors + 0.5), 1)
        workload.add(LoggedJob(number, submit, float(seconds), size, 1.5 * seconds, name))
    workload.assumptions.append("The jobs are generated. Their time limits are 1.5 times their run times.")
    _add_full_machine(workload, () if throughput else ESP_FULL_MACHINE_AT)
    return workload


def evolving_esp(processors: int, seed: int) -> Workload:
    """Dynamic ESP (Prabhakaran and others, 2014). The jobs that evolve are one user's."""
    workload = esp(processors, seed, throughput=True)
    workload.format, workload.pause = "ESP-2 with evolving jobs", 0.0
    for job in workload.jobs:
        if job.user in ESP_EVOLVING:
            size, larger = job.size, min(job.size + ESP_MORE, processors)
            job.scaling = Scaling(EVOLVING, size, larger, size, partial(amdahl, size, 1.0), ((ESP_ASKS_AT, larger),))
            job.user = "evolving"
    _add_full_machine(workload, [workload.jobs[-1].submit + ESP_LAST_PAUSE] * 2)
    workload.assumptions.append(
        f"Types F to J ask for {ESP_MORE} more processors after {ESP_ASKS_AT:.0%} of their work, take them when "
        "they can be had, and speed up in proportion."
    )
    return workload


def esp_terms(terms: Terms) -> Terms:
    """With ESP's rule for its jobs on the whole machine."""
    classes = terms.classes | {ESP_FULL_MACHINE: ServiceClass(exclusive=True)}
    return replace(terms, classes=classes, users=terms.users | {ESP_FULL_MACHINE: User(service=ESP_FULL_MACHINE)})


def _add_full_machine(workload: Workload, times: Sequence[float]) -> None:
    for submit in times:
        workload.add(LoggedJob(len(workload.jobs) + 1, submit, 100.0, workload.processors, 150.0, ESP_FULL_MACHINE))
    workload.rows = len(workload.jobs)
    if times:
        workload.assumptions.append("While one of the two jobs for the whole machine waits, no other starts.")


def mix(processors: int, seed: int, jobs: int, load: float) -> Workload:
    """A few users submit most jobs, in bursts, by day, from a few habits each, with limits that are too long."""
    rng = Random(seed)
    users = [[_habit(rng, processors) for _ in range(rng.randint(1, 4))] for _ in range(max(round(jobs**0.5), 1))]
    weights = [1 / rank for rank in range(2, len(users) + 2)]
    bursts: list[list[LoggedJob]] = []
    while jobs:
        user = rng.choices(range(len(users)), weights)[0]
        count = min(floor(rng.paretovariate(1.6)), 40, jobs)
        bursts.append(_burst(rng, f"user{user + 1}", rng.choice(users[user]), count))
        jobs -= count
    span = sum(job.size * job.run for burst in bursts for job in burst) / (processors * load)
    workload = Workload("generated mix", processors=processors, epoch=MONDAY)
    for burst in bursts:
        time = _arrival(rng, span)
        for job in burst:
            job.submit += time
            workload.add(job)
    workload.jobs.sort(key=lambda job: job.submit)
    for number, job in enumerate(workload.jobs, 1):
        job.number = number
    workload.rows = len(workload.jobs)
    workload.assumptions.append(f"The jobs are generated, to offer a load of {load:.0%}. They stand for no real site.")
    return workload


def _habit(rng: Random, processors: int) -> tuple[int, float, float]:
    """A size, a usual run time and a time limit."""
    power = rng.triangular(0, log2(processors), log2(processors) / 3) if rng.random() > 0.2 else 0.0
    size = min(round(2 ** (floor(power) if rng.random() < 0.8 else power)), processors)
    usual = min(exp(rng.gauss(7.3 + 0.1 * power, 1.7)), LIMITS[-2])
    wanted = usual * exp(rng.uniform(0.2, 2.2))
    return size, usual, next((limit for limit in LIMITS if limit >= wanted), LIMITS[-1])


def _burst(rng: Random, user: str, habit: tuple[int, float, float], count: int) -> list[LoggedJob]:
    size, usual, limit = habit
    jobs, submit = [], 0.0
    for _ in range(count):
        run = exp(rng.uniform(0, 5)) if rng.random() < 0.12 else usual * exp(rng.gauss(0, 0.5))  # some fail at once
        jobs.append(LoggedJob(0, submit, min(float(max(round(run), 1)), limit), size, limit, user))
        submit += round(rng.expovariate(1 / 30))
    return jobs


def _arrival(rng: Random, span: float) -> int:
    while True:
        time = floor(rng.random() * span)
        weight = BY_HOUR[time // 3600 % 24] * (WEEKEND if time // 86400 % 7 >= 5 else 1)
        if rng.random() * max(BY_HOUR) < weight:
            return time
