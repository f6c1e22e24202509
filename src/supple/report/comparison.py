"""The table that compares a study's runs."""

from supple.experiments.study import Outcome, Study
from supple.formats.text import rough_duration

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
    """Its header, a row for each different run, and one for what really happened if the log says."""
    rows = {study.label(run): outcome.figures for run, outcome in zip(study.runs, outcomes, strict=True)}
    if study.recorded_figures:
        rows[RECORDED] = study.recorded_figures
    columns = [[title, *_cells([row[key] for row in rows.values()], form)] for key, (title, form) in COLUMNS.items()]
    return [list(row) for row in zip(["Policy", *rows], *columns, strict=True)]


def _cells(values: list[float], form: str) -> list[str]:
    middle = sorted(values)[len(values) // 2]
    return [form.format(value) if form else rough_duration(value, middle) for value in values]
