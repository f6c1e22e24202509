"""The report of a study: one page of HTML that needs no script and no network."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from supple import __version__
from supple.experiments.description import zone_of
from supple.experiments.study import ALL_RIGID, Outcome, Study
from supple.formats.logs.job import LoggedJob
from supple.formats.text import printable, rough_duration
from supple.policy.presets import PRESETS
from supple.report.axes import WIDTH, TimeAxis, line_chart
from supple.report.comparison import RECORDED, comparison
from supple.report.gantt import busy_window, gantt_chart
from supple.sim import series
from supple.sim.schedule import Schedule

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for all eyes
RECORDED_COLOUR = "#8a8f98"
MODELLED = "This supposes that some jobs could run at other sizes than they did, at a modelled speed."
BUCKETS = 172
TOP_USERS = 12


class Shown(NamedTuple):
    label: str
    colour: str
    jobs: list[LoggedJob]
    schedule: Schedule


def page(study: Study, outcomes: list[Outcome]) -> str:
    workload, cpus = study.workloads[0], study.site.cpus
    runs = _shown(study, outcomes)
    known, history = series.recorded(workload.jobs)
    shown = runs + [Shown(RECORDED, RECORDED_COLOUR, known, history)] * bool(study.recorded_figures)
    zone, zone_name = zone_of(workload)
    whole = TimeAxis(workload.jobs[0].submit, max(max(run.schedule.ends) for run in runs), workload.epoch, zone)
    window = TimeAxis(
        *busy_window(workload.jobs, [run.schedule for run in runs], whole.start, whole.end), workload.epoch, zone
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        name=printable(study.name),
        version=__version__,
        width=WIDTH,
        study=study,
        workload=workload,
        whole=whole,
        window=window,
        zone=zone_name if workload.epoch is not None else "",
        findings=_findings(study, outcomes),
        table=comparison(study, outcomes),
        policies={run.policy: PRESETS[run.policy].summary for run in study.runs},
        shown=shown,
        left_out=len({run.trial for run in study.runs}) > len(runs),
        has_recorded=len(shown) > len(runs),
        gantts=[(run.label, gantt_chart(window, run.jobs, run.schedule, cpus)) for run in runs],
        utilisation=line_chart(whole, _lines(shown, whole, series.cpus_in_use, cpus), "{:.0%}".format, top=1.0),
        queue=line_chart(whole, _lines(shown, whole, series.jobs_waiting, 1), "{:,.0f}".format, top=5.0),
        spread=_spread(shown),
        by_size=_by_size(shown),
        by_user=_by_user(shown),
        assumptions=[printable(each) for each in study.assumptions()],
    )


def _shown(study: Study, outcomes: list[Outcome]) -> list[Shown]:
    """The first few different runs of the first workload. More would not be told apart."""
    first: dict[object, tuple[str, Schedule]] = {}
    for run, outcome in zip(study.runs, outcomes, strict=True):
        if run.workload == 0 and outcome.schedule:
            first.setdefault(run.trial, (study.label(run), outcome.schedule))
    jobs = study.workloads[0].jobs
    return [
        Shown(label, colour, jobs, schedule) for (label, schedule), colour in zip(first.values(), COLOURS, strict=False)
    ]


def _findings(study: Study, outcomes: list[Outcome]) -> list[str]:
    """The first run, beside the one on the same jobs whose users have their results soonest."""
    pairs = zip(study.runs, outcomes, strict=True)
    (name, first), *others = {study.label(run): outcome.figures for run, outcome in pairs if not run.workload}.items()
    wait, turnaround = "mean_wait_s", "mean_turnaround_s"
    found = [
        f"Under {name}, a job waits {rough_duration(first[wait])} on average, and its user has the result "
        f"{rough_duration(first[turnaround])} after submitting it."
    ]
    if others:
        name, best = min(others, key=lambda row: row[1][turnaround])
        lead = f"Of the other runs of the same jobs, {name} is quickest:" if len(others) > 1 else f"Under {name},"
        found.append(
            f"{lead} the mean wait is {_change(first[wait], best[wait])}, the time to a result "
            f"{_change(first[turnaround], best[turnaround])}, and the longest wait "
            f"{_change(first['max_wait_s'], best['max_wait_s'])}."
        )
    if any(run.trial.elasticity for run in study.runs):
        found.append(MODELLED if study.has_elastic_jobs else ALL_RIGID)
    return found


def _change(before: float, after: float) -> str:
    if abs(after - before) <= 0.005 * before:
        return "the same"
    if not before:
        return rough_duration(after)
    ratio = after / before
    if ratio >= 2:
        words = f"{ratio:,.1f} times as long"
    else:
        words = "over 99% shorter" if ratio < 0.01 else f"{abs(ratio - 1):.0%} {'longer' if ratio > 1 else 'shorter'}"
    return f"{rough_duration(after, before if 0.1 < ratio < 10 else 0)} ({words})"


def _lines(
    shown: list[Shown], axis: TimeAxis, measure: Callable[..., list[float]], unit: int
) -> list[tuple[str, list[float]]]:
    """The recorded line comes first, so that it lies beneath the others."""
    width = (axis.end - axis.start) / BUCKETS
    return [
        (
            each.colour,
            [value / unit for value in measure(each.jobs, each.schedule, series.Buckets(axis.start, width, BUCKETS))],
        )
        for each in sorted(shown, key=lambda each: each.label != RECORDED)
    ]


def _bars(columns: list[list[float]], show: Callable[[float], str]) -> list[list[tuple[float, str]]]:
    """For each row, each run's value as a length and in words."""
    longest = max(map(max, columns)) or 1.0
    return [[(round(100 * value / longest, 1), show(value)) for value in row] for row in zip(*columns, strict=True)]


def _spread(shown: list[Shown]) -> list[tuple[int, list[tuple[float, str]]]]:
    waits = ([start - job.submit for start, job in zip(each.schedule.starts, each.jobs, strict=True)] for each in shown)
    return list(zip(series.PERCENTILES, _bars(list(map(series.percentiles, waits)), rough_duration), strict=True))


def _by_size(shown: list[Shown]) -> list[dict[str, Any]]:
    count = max(series.size_class(job.size) for job in shown[0].jobs) + 1
    return _by_group(
        shown, [series.size_class_name(number) for number in range(count)], lambda job: series.size_class(job.size)
    )


def _by_user(shown: list[Shown]) -> list[dict[str, Any]]:
    busiest = Counter(job.user for job in shown[0].jobs if job.user).most_common(TOP_USERS)
    top = {user: position for position, (user, _) in enumerate(busiest)}
    names = [*(printable(user[:40]) for user in top), "all others"]
    return _by_group(shown, names, lambda job: top.get(job.user, len(top))) if top else []


def _by_group(shown: list[Shown], names: list[str], group: Callable[[LoggedJob], int]) -> list[dict[str, Any]]:
    groups = list(map(group, shown[0].jobs))
    means = [
        series.by_group(
            each.jobs,
            each.schedule,
            groups if len(each.jobs) == len(groups) else list(map(group, each.jobs)),
            len(names),
        )
        for each in shown
    ]
    waits = _bars([waits for waits, _ in means], rough_duration)
    slowdowns = _bars([slowdowns for _, slowdowns in means], "{:,.1f}".format)
    members = Counter(groups)
    rows = enumerate(zip(names, waits, slowdowns, strict=True))
    return [
        {"name": name, "jobs": members[number], "waits": wait, "slowdowns": slowdown}
        for number, (name, wait, slowdown) in rows
        if members[number]
    ]
