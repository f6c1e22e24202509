"""Fits a workload to a machine: which jobs can run there, and with what limits."""

from collections import Counter
from math import inf
from operator import attrgetter
from typing import Final

from supple.core.errors import UsageError
from supple.core.feasibility import impossibility
from supple.core.machine import Machine, Node
from supple.core.terms import Terms
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.workload import Workload
from supple.formats.site import Site
from supple.formats.text import duration
from supple.sim.requests import Requests

LONGEST: Final = -1.0  # the two rules for a missing limit that are not a number of seconds
EXACT: Final = 0.0

TOO_LARGE: Final = "larger than the machine"
NO_PLACE: Final = "no nodes have what it needs"
REFUSED: Final = "the terms refuse it"
NO_LIMIT: Final = "no time limit: one is assumed"
OVERRAN: Final = "ran past its time limit: it is stopped there"
UNKNOWN_PARTITION: Final = "its partition is not in the cluster file: any node will do"


def build_machine(site: Site) -> Machine:
    machine = Machine()
    for each in site.nodes:
        node = Node(each.name, each.cpus, each.memory, [str(gpu) for gpu in range(each.gpus)], each.network)
        machine.nodes[each.name], node.up = node, True
    machine.refresh()
    return machine


def fit_to_site(workload: Workload, site: Site, missing_limit: float, terms: Terms) -> dict[str, int]:
    """Leave only the jobs that can be replayed, in order of submission. Returns the repairs made to those."""
    keep_those_that_fit(workload, site)
    if unlimited := [job for job in workload.jobs if not job.limit]:
        _assume_limits(workload, unlimited, site, missing_limit)
    if not site.pooled:
        _keep_those_with_a_place(workload, site)
    if terms.restricts:
        _keep_those_allowed(workload, site, terms)
    jobs = workload.jobs
    put_in_order(jobs)
    for job in jobs:
        if job.run > job.limit:
            job.run = job.limit
            job.repairs += (OVERRAN,)
    return count_repairs(jobs)


def put_in_order(jobs: list[LoggedJob]) -> None:
    if any(jobs[position - 1].submit > jobs[position].submit for position in range(1, len(jobs))):
        jobs.sort(key=attrgetter("submit"))


def keep_those_that_fit(workload: Workload, site: Site) -> None:
    cpus, jobs = site.cpus, workload.jobs
    workload.jobs = [job for job in jobs if job.size <= cpus and job.held <= cpus]
    if too_large := len(jobs) - len(workload.jobs):
        workload.skipped[TOO_LARGE] = too_large
    if too_large > len(jobs) / 20 and not workload.in_nodes:
        workload.assumptions.append(
            f"{too_large / len(jobs):.0%} of the jobs are larger than the machine. If its {cpus:,} processors are "
            "nodes, give the number of its CPUs, or name the column of nodes with --columns cpus=NAME."
        )


def count_repairs(jobs: list[LoggedJob]) -> dict[str, int]:
    return dict(Counter([repair for job in jobs for repair in job.repairs]))


def _assume_limits(workload: Workload, unlimited: list[LoggedJob], site: Site, rule: float) -> None:
    """By default they all get the same, as from a site: a limit of its own would give a job's run time away."""
    longest = max([max(job.run, job.limit) for job in workload.jobs if job.limit < inf])
    from_partition = 0
    for job in unlimited:
        partition = site.partitions.get(job.needs.partition) if job.needs else None
        if rule == LONGEST and partition and job.run <= partition.limit < inf:
            job.limit = partition.limit
            from_partition += 1
        else:
            job.limit = longest if rule == LONGEST else rule or job.run
        job.repairs += (NO_LIMIT,)
    if rule == EXACT:
        assumed = "its true run time, which flatters backfilling"
    elif rule == LONGEST:
        assumed = f"{duration(longest)}, the longest time in the log"
    else:
        assumed = duration(rule)
    first = "its partition's, if it ran within that, or else " if from_partition else ""
    workload.assumptions.append(f"A job without a time limit gets {first}{assumed} (--missing-limit).")


def _keep_those_allowed(workload: Workload, site: Site, terms: Terms) -> None:
    machine, requests = build_machine(site), Requests(site)
    jobs, workload.jobs = workload.jobs, []
    for job in jobs:
        try:
            if reason := impossibility(machine, requests.under(terms, requests.rigid(job), job.user)):
                raise UsageError(reason)
            workload.jobs.append(job)
        except UsageError as error:
            if REFUSED not in workload.skipped:
                workload.assumptions.append(f"The first job that the terms refuse is {job.id}: {error}.")
            workload.skip(REFUSED)


def _keep_those_with_a_place(workload: Workload, site: Site) -> None:
    machine, requests = build_machine(site), Requests(site)
    jobs, workload.jobs = workload.jobs, []
    for job in jobs:
        if job.needs and job.needs.partition and site.partitions and job.needs.partition not in site.partitions:
            job.repairs += (UNKNOWN_PARTITION,)
        if machine.usable_for(requests.rigid(job)):
            workload.jobs.append(job)
        else:
            if NO_PLACE not in workload.skipped:
                reason = impossibility(machine, requests.rigid(job))
                workload.assumptions.append(f"The first job that no nodes can hold is {job.id}: {reason}.")
            workload.skip(NO_PLACE)
