"""The table that compares a study's runs."""

from supple.experiments.study import Outcome, Study
from supple.formats.text import rough_duration
from supple.sim.series import recorded

RECORDED = "as recorded"
# For each figure, its title and its format. Times have none.
COLUMNS: dict[str, tuple[str, str]] = {
    "mean_wait_s": ("Mean wait", ""),
    "max_wait_s": ("Longest wait", ""),
    "mean_turnaround_s": ("Turnaround", ""),
    "mean_bounded_slowdown": ("Slowdown", "{:,.2f}"),
    "utilization": ("Utilisation", "{:.1%}"),
    "makespan_s": ("Makespan", ""),
    "resizes_per_job": ("Resizes", "{:.2f}"),
}


def comparison(study: Study, outcomes: list[Outcome]) -> list[list[str]]:
    """Its header, a row for each run, and one for what really happened if the log has most of the waits."""
    rows = [(study.label(run), outcome.figures) for run, outcome in zip(study.runs, outcomes, strict=True)]
    jobs, schedule = recorded(study.workloads[0].jobs)
    if is_representative(len(jobs), study):
        rows.append((RECORDED, schedule.figures(jobs, study.site.cpus)))
    columns = [[title, *_cells([figures[key] for _, figures in rows], form)] for key, (title, form) in COLUMNS.items()]
    return [list(row) for row in zip(["Policy", *(label for label, _ in rows)], *columns, strict=True)]


def _cells(values: list[float], form: str) -> list[str]:
    least = min(filter(None, values), default=0.0)
    return [form.format(value) if form else rough_duration(value, least) for value in values]


def is_representative(recorded_jobs: int, study: Study) -> bool:
    return recorded_jobs >= 0.9 * len(study.workloads[0].jobs)
