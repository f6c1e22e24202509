"""What a log's users submit, whatever the scheduler."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from statistics import median
from typing import Any
from zoneinfo import ZoneInfo

from supple.formats.logs.job import LoggedJob
from supple.formats.logs.workload import Workload
from supple.sim.series import PERCENTILES, peak_cpus, percentiles, size_class, size_class_name

TOP_USERS = 10
BURST_SECONDS = 60
QUARTER_HOUR = 900  # every zone's offset is a multiple

Section = dict[str, Any]


def zone_of(workload: Workload) -> tuple[tzinfo, str]:
    """The zone in which to show the log's times, and its name."""
    try:
        return ZoneInfo(workload.zone), workload.zone
    except (KeyError, ValueError, OSError):
        zone = timezone(timedelta(seconds=workload.zone_offset))
    if workload.zone in ("", "UTC") and not workload.zone_offset:
        return UTC, workload.zone or "the log's own time"
    return zone, f"{zone}, since {workload.zone!r} names no zone" if workload.zone else str(zone)


def describe(workload: Workload, processors: int) -> Section:
    jobs = workload.jobs
    work = sum(job.size * job.run for job in jobs)
    span = jobs[-1].submit - jobs[0].submit
    return {
        "format": workload.format,
        "jobs": len(jobs),
        "span_s": span,
        "processors": processors or None,
        "unit": "node" if workload.in_nodes else "CPU",
        "cpu_hours": work / 3600,
        "load": work / (processors * span) if processors and span else None,
        "peak_cpus": peak_cpus(jobs),
        "run_time_s": _spread([job.run for job in jobs]),
        "recorded_wait_s": _spread([job.wait for job in jobs if job.wait >= 0]),
        "sizes": _sizes(jobs, work),
        "arrivals": _arrivals(workload),
        "users": _users(jobs, work),
        "estimates": _estimates(jobs),
    }


def _spread(values: list[float]) -> Section | None:
    if not values:
        return None
    ranks = {f"p{percent}": value for percent, value in zip(PERCENTILES, percentiles(values), strict=True)}
    return {"mean": sum(values) / len(values), **ranks, "max": max(values)}


def _shares(part: list[LoggedJob], jobs: list[LoggedJob], work: float) -> Section:
    cpu_time = sum(job.size * job.run for job in part)
    return {"jobs": len(part), "job_share": len(part) / len(jobs), "cpu_time_share": cpu_time / work}


def _sizes(jobs: list[LoggedJob], work: float) -> list[Section]:
    classes = defaultdict(list)
    for job in jobs:
        classes[size_class(job.size)].append(job)
    return [{"size": size_class_name(number), **_shares(part, jobs, work)} for number, part in sorted(classes.items())]


def _arrivals(workload: Workload) -> Section:
    jobs, (zone, zone_name) = workload.jobs, zone_of(workload)
    by_hour, by_weekday = [0] * 24, [0] * 7
    for quarter, count in Counter(((workload.epoch or 0) + job.submit) // QUARTER_HOUR for job in jobs).items():
        time = datetime.fromtimestamp(quarter * QUARTER_HOUR, zone)
        by_hour[time.hour] += count
        by_weekday[time.weekday()] += count
    last: dict[str, float] = {}
    in_bursts = 0
    for job in jobs:
        in_bursts += job.user in last and job.submit - last[job.user] <= BURST_SECONDS
        last[job.user] = job.submit
    dated = workload.epoch is not None
    return {
        "zone": zone_name if dated else None,
        "by_hour": by_hour,
        "by_weekday": by_weekday if dated else None,
        "burst_share": in_bursts / len(jobs) if any(last) else None,
    }


def _users(jobs: list[LoggedJob], work: float) -> Section:
    users = defaultdict(list)
    for job in jobs:
        if job.user:
            users[job.user].append(job)
    rows = [
        {"user": user, **_shares(part, jobs, work), "median_used_share": _used(part)} for user, part in users.items()
    ]
    return {"count": len(users), "top": sorted(rows, key=lambda row: -row["cpu_time_share"])[:TOP_USERS]}


def _used(jobs: list[LoggedJob]) -> float | None:
    shares = [min(job.run / job.limit, 1.0) for job in jobs if job.limit]
    return median(shares) if shares else None


def _estimates(jobs: list[LoggedJob]) -> Section | None:
    limited = [job for job in jobs if job.limit]
    if not limited:
        return None
    tenths = Counter(min(int(10 * job.run / job.limit), 10) for job in limited)
    common = Counter(job.limit for job in limited).most_common(5)
    return {
        "jobs": len(limited),
        "median_used_share": _used(limited),
        "by_tenth_used": [tenths[tenth] for tenth in range(10)],
        "reached_limit": tenths[10],
        "commonest_limits": [{"limit_s": limit, "jobs": count} for limit, count in common],
    }
