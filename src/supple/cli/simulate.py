"""`supple simulate`."""

import gc
import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from itertools import product
from math import inf, prod
from typing import Any

from msgspec.structs import replace

from supple.cli import logs
from supple.cli.output import parser, print_json, print_lines, print_table, say
from supple.core.errors import UsageError
from supple.core.terms import Terms
from supple.experiments.study import Outcome, Run, Study
from supple.experiments.sweep import distinct_trials, sweep
from supple.formats.logs.workload import Workload
from supple.formats.terms import policy_name
from supple.formats.text import printable
from supple.policy.presets import PRESETS, check
from supple.report.comparison import comparison
from supple.sim.elasticity import Elasticity
from supple.sim.scenario import EXACT, LONGEST, fit_to_site
from supple.sim.series import peak_cpus

MAX_RUNS = 10_000
QUIET_SECONDS = 1.0


def simulate(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    gc.disable()  # a replay makes millions of objects, and no cycles
    _check(given)
    study = _study(given)
    with Bar(sum(len(study.workloads[trial.workload].jobs) for trial in distinct_trials(study))) as bar:
        outcomes = sweep(study, bool(given.schedule or given.report), bar.tick, given.workers, given.dask)
    if given.schedule:
        _write_schedules(study, outcomes, given)
    if given.report:
        from supple.report.page import page

        text = page(study, outcomes)
        with logs.writing(given.report) as file:
            file.write(text)
    _print(study, outcomes, given.json)


def _parser() -> ArgumentParser:
    command = parser("simulate", json=True)
    share, factor = logs.bounded(float, 0, 1), logs.bounded(float, 1, 1e6)
    add = command.add_argument
    add(
        "--policy",
        type=_list_of(_policy),
        action="extend",
        metavar="NAME",
        help=f"any of {', '.join(PRESETS)} (default: easy and adaptive)",
    )
    add("--config", metavar="FILE", help="a cluster file whose terms apply: priorities, classes, limits, stages")
    add("--schedule", metavar="FILE", help="write job_id,time,size for each change of size")
    add("--report", metavar="FILE", help="write a page in HTML, with charts")
    add(
        "--missing-limit",
        type=_missing_limit,
        default=LONGEST,
        metavar="LIMIT",
        help="for a job with none: longest (the default), exact, or as for -t",
    )
    add("--exact-limits", action="store_true", help="make every time limit the true run time")
    logs.add_arguments(command)
    add = command.add_argument_group("elastic jobs").add_argument
    for kind in ("malleable", "moldable", "evolving"):
        add(
            f"--{kind}",
            type=_list_of(share),
            action="extend",
            metavar="SHARE",
            help=f"make this share of the jobs {kind}",
        )
    add("--pick", choices=("evenly", "random"), default="evenly", help="those jobs by number, or by the seed")
    usual = Elasticity()
    add(
        "--shrink",
        type=factor,
        default=usual.shrink,
        metavar="FACTOR",
        help="how far below its logged size a job may go (%(default)g)",
    )
    add("--grow", type=factor, default=usual.grow, metavar="FACTOR", help="and how far above (%(default)g)")
    add(
        "--efficiency",
        type=logs.bounded(float, 0.5, 1),
        default=usual.efficiency,
        metavar="SHARE",
        help="at its logged size (%(default)g)",
    )
    add("--pause", type=logs.bounded(float, 0, 1e6), metavar="SECONDS", help="that a resize costs (10)")
    add(
        "--evolve",
        type=factor,
        default=usual.evolve,
        metavar="FACTOR",
        help="how far below and above an evolving job goes (%(default)g)",
    )
    add(
        "--evolve-from",
        type=share,
        default=usual.evolve_from,
        metavar="SHARE",
        help="of its work, after which it grows (%(default)g)",
    )
    add(
        "--evolve-until",
        type=share,
        default=usual.evolve_until,
        metavar="SHARE",
        help="and after which it shrinks (%(default)g)",
    )
    add = command.add_argument_group("sweeps", "Policies, shares and seeds take lists, such as 0,0.5,1.").add_argument
    add("--seed", type=_list_of(logs.bounded(int, 0, 2**32)), action="extend", metavar="N", help="default 1")
    add(
        "--workers",
        type=logs.bounded(int, 1, 4096),
        default=0,
        metavar="N",
        help="processes (default: one for each core)",
    )
    add("--dask", default="", metavar="ADDRESS", help="replay on the Dask cluster whose scheduler is there")
    return command


def _list_of(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(item.strip()) for item in text.split(",")]


def _policy(text: str) -> str:
    name = policy_name(text)
    if name not in PRESETS:
        raise ArgumentTypeError(f"there is no policy {text!r}; the policies are {', '.join(PRESETS)}")
    return name


def _missing_limit(text: str) -> float:
    from supple.formats.values import time_limit

    try:
        limit = {"longest": LONGEST, "exact": EXACT}[text] if text in ("longest", "exact") else time_limit(text)
    except ValueError as error:
        raise ArgumentTypeError(f"give longest or exact, or {error}") from None
    if limit == inf:
        raise ArgumentTypeError("give longest, exact or a finite time")
    return limit


def _check(given: Namespace) -> None:
    if sum(max(shares or [0]) for shares in (given.malleable, given.moldable, given.evolving)) > 1 + 1e-9:
        raise UsageError("the shares of --malleable, --moldable and --evolving add up to more than 1")
    if given.evolve_from > given.evolve_until:
        raise UsageError("--evolve-from must not be above --evolve-until")
    paths = [path for path in (given.schedule, given.report) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UsageError("--schedule and --report name the same file")
    for path in paths:
        logs.check_target(path, given)


def _runs(given: Namespace, seeds: list[int], terms: Terms) -> list[Run]:
    lists = [given.malleable or [0.0], given.moldable or [0.0], given.evolving or [0.0]]
    *shares, policies = (list(dict.fromkeys(each)) for each in (*lists, given.policy or ["easy", terms.policy]))
    if len(seeds) * len(policies) * prod(map(len, shares)) > MAX_RUNS:
        raise UsageError(f"a sweep has at most {MAX_RUNS} runs")
    names = ("shrink", "grow", "efficiency", "pause", "evolve", "evolve_from", "evolve_until")
    model = Elasticity(random=given.pick == "random", **{name: getattr(given, name) for name in names})
    runs = []
    for (position, seed), (malleable, moldable, evolving), policy in product(
        enumerate(seeds), product(*shares), policies
    ):
        elasticity = replace(model, malleable=malleable, moldable=moldable, evolving=evolving, seed=seed * model.random)
        runs.append(Run(policy, elasticity, seed, position if logs.is_generated(given) else 0))
    if len(seeds) > 1 and given.pick != "random" and not logs.is_generated(given):
        say("nothing here is random, so every seed gives the same result; see --pick")
    return runs


def _study(given: Namespace) -> Study:
    seeds = list(dict.fromkeys(given.seed or [1]))
    workloads, site = logs.load(given, seeds)
    given.pause = workloads[0].pause if given.pause is None else given.pause
    terms = _terms(given, workloads[0])
    runs = _runs(given, seeds, terms)
    logs.require_jobs(given.log, workloads[0])
    if site is None:
        jobs, unit = workloads[0].jobs, "nodes" if workloads[0].in_nodes else "processors"
        raise UsageError(
            f"{given.log} does not say how large its machine is; give --processors N, or --cluster with its "
            f"slurm.conf. Its largest job has {max(job.size for job in jobs)} {unit}, and by its times up to "
            f"{peak_cpus(jobs)} were in use at once, which a log's errors can inflate"
        )
    repairs = []
    for workload in workloads:
        if given.exact_limits:
            _make_limits_exact(workload)
        repairs.append(fit_to_site(workload, site, given.missing_limit, terms))
        logs.require_jobs(given.log, workload)
    return Study(os.path.basename(os.path.abspath(given.log)), site, workloads, repairs[0], runs, terms)


def _terms(given: Namespace, workload: Workload) -> Terms:
    terms: Terms = given.terms or Terms()
    if given.config:
        from supple.client.config import checked, read_config

        terms = checked(read_config(given.config)).terms
    if terms.partitions or terms.reservations:
        workload.assumptions.append("The partitions and reservations of the cluster file are left out.")
        terms = replace(terms, partitions={}, reservations={})
    check(terms)
    if given.log in ("esp", "esp-evolving") and logs.is_generated(given):
        from supple.sim.generators import esp_terms

        return esp_terms(terms)
    return terms


def _make_limits_exact(workload: Workload) -> None:
    for job in workload.jobs:
        job.run = job.limit = min(job.run, job.limit or inf)
    workload.assumptions.append("Every time limit is the job's true run time (--exact-limits).")


class Bar:
    """Appears only on a terminal, and only once the work has proved long."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._done = jobs, 0
        self._show_at = time.monotonic() + QUIET_SECONDS if sys.stderr.isatty() else inf
        self._bar: Any = None

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def tick(self, jobs: int) -> None:
        self._done += jobs
        if self._bar is not None:
            self._bar.update(jobs)
        elif time.monotonic() > self._show_at:
            from tqdm import tqdm

            self._bar = tqdm(total=self._jobs, initial=self._done, unit=" jobs", unit_scale=True, leave=False)


def _print(study: Study, outcomes: list[Outcome], as_json: bool) -> None:
    if as_json:
        runs = [
            {"policy": run.policy, **outcome.figures, **run.settings}
            for run, outcome in zip(study.runs, outcomes, strict=True)
        ]
        account = logs.account(study.workloads[0], study.repaired)
        print_json(
            {
                "workload": account,
                "processors": study.site.cpus,
                "assumptions": study.assumptions(),
                "runs": runs,
                "recorded": study.recorded_figures,
            }
        )
        return
    header, *rows = comparison(study, outcomes)
    print_table([[title.upper() for title in header], *rows], right_from=1)
    print_lines(["", *logs.account_lines(study.workloads[0], study.repaired), "", *map(printable, study.assumptions())])


def _write_schedules(study: Study, outcomes: list[Outcome], given: Namespace) -> None:
    from supple.report.schedules import write_schedule

    stem, extension = os.path.splitext(given.schedule)
    pairs = zip(study.runs, outcomes, strict=True)
    for run, outcome in {study.label(pair[0]): pair for pair in pairs}.values():
        path = given.schedule
        if len(study.runs) > 1:
            path = f"{stem}.{study.label(run).replace(', ', '.').replace('%', '').replace(' ', '-')}{extension}"
            logs.check_target(path, given)
            say(f"the schedule of {study.label(run)} is in {path}")
        assert outcome.schedule is not None
        with logs.writing(path) as file:
            write_schedule(file, study.workloads[run.workload].jobs, outcome.schedule)
