"""A set of replays to compare, and the assumptions behind them."""

from functools import cached_property

from msgspec import Struct

from supple.core.terms import Terms
from supple.formats.logs.traits import EVOLVING, MOLDABLE
from supple.formats.logs.workload import Workload
from supple.formats.site import Site
from supple.formats.text import counted
from supple.policy.presets import PRESETS
from supple.sim.elasticity import Elasticity
from supple.sim.schedule import Schedule
from supple.sim.series import recorded

ARRIVALS = "It is empty at the start and never fails. Jobs arrive as they did, however long others wait."
ALL_RIGID = "Every job is rigid, so none is resized; --malleable SHARE changes that."


class Trial(Struct, frozen=True):
    """What decides the outcome of a replay."""

    policy: str
    elasticity: Elasticity | None  # None for a policy that knows one size for each job
    workload: int  # which of the study's


class Outcome(Struct):
    figures: dict[str, float]
    schedule: Schedule | None


class Run(Struct):
    """One row of the comparison. Several may share a trial."""

    policy: str
    elasticity: Elasticity
    seed: int
    workload: int

    @property
    def trial(self) -> Trial:
        return Trial(self.policy, self.elasticity if PRESETS[self.policy].elastic else None, self.workload)

    @property
    def settings(self) -> dict[str, float]:
        shares = {kind: getattr(self.elasticity, kind) for kind in ("malleable", MOLDABLE, EVOLVING)}
        return shares | {"seed": self.seed}


class Study(Struct, dict=True):
    name: str
    site: Site
    workloads: list[Workload]  # one, or from a generator one for each seed
    repaired: dict[str, int]  # in the first
    runs: list[Run]
    terms: Terms

    def label(self, run: Run) -> str:
        """Its policy, and those settings that vary among the runs and matter to it."""
        names = [name for name in self._varied if run.trial.elasticity or (name == "seed" and len(self.workloads) > 1)]
        return ", ".join([run.policy, *(_setting(name, run.settings[name]) for name in names)])

    @cached_property
    def _varied(self) -> list[str]:
        return [name for name in self.runs[0].settings if len({run.settings[name] for run in self.runs}) > 1]

    @cached_property
    def recorded_figures(self) -> dict[str, float] | None:
        """With the waits that the log has, if it has nearly all."""
        jobs, schedule = recorded(self.workloads[0].jobs)
        return schedule.figures(jobs, self.site.cpus) if len(jobs) >= 0.9 * len(self.workloads[0].jobs) else None

    @property
    def has_elastic_jobs(self) -> bool:
        return any(run.elasticity.applies for run in self.runs) or any(job.scaling for job in self.workloads[0].jobs)

    def assumptions(self) -> list[str]:
        site, workload = self.site, self.workloads[0]
        if site.pooled:
            unit = "nodes" if workload.in_nodes else "processors"
            said = [
                f"The machine is one pool of {site.cpus:,} {unit} ({site.source}). Memory and GPUs are not counted."
            ]
        else:
            said = [f"The machine has {counted(len(site.nodes), 'node')} with {site.cpus:,} CPUs ({site.source})."]
        if self.recorded_figures and self.recorded_figures["utilization"] > 1:
            said.append("As recorded, the jobs used more than that, so the real machine was larger.")
        said += [*site.assumptions, ARRIVALS, *workload.assumptions]
        predicts = any(run.policy in ("easy-plus-plus", "adaptive") for run in self.runs)
        if predicts and not any(job.user for job in workload.jobs):
            said.append("The log names no users, so run times are predicted as if all jobs were one user's.")
        return said + self._elastic_assumptions()

    def _elastic_assumptions(self) -> list[str]:
        models = [run.elasticity for run in self.runs if run.elasticity.applies]
        elastic = any(PRESETS[run.policy].elastic for run in self.runs)
        if not self.has_elastic_jobs:
            return [ALL_RIGID] if elastic else []
        said = []
        if rigid := [
            policy for policy in dict.fromkeys(run.policy for run in self.runs) if not PRESETS[policy].elastic
        ]:
            said.append(f"Under {', '.join(rigid)}, every job keeps its logged size.")
        if elastic and models:
            said += _model_assumptions(models, self.site)
        if elastic:
            said.append(f"A resize stops a job for {self.runs[0].elasticity.pause:g} s.")
        return said


def _model_assumptions(models: list[Elasticity], site: Site) -> list[str]:
    model = models[0]
    shares = [
        f"{' or '.join(f'{share * 100:g}%' for share in sorted({getattr(each, kind) for each in models}))} {kind}"
        for kind in ("malleable", MOLDABLE, EVOLVING)
        if any(getattr(each, kind) for each in models)
    ]
    rigid = "of size 1" if site.pooled else "of size 1 or with GPUs"
    said = [
        f"Jobs are made {', '.join(shares)}, chosen {'at random' if model.random else 'evenly by number'}. "
        f"Those {rigid} stay rigid.",
        f"Their speed is modelled by Amdahl's law, {model.efficiency:.0%} efficient at the logged size. "
        "A job that shrinks gets more efficient, so part of any gain is the model's.",
    ]
    if not site.pooled:
        said.append("Their CPUs may lie on any number of nodes, which by itself helps to fill the machine.")
    if any(each.malleable or each.moldable for each in models):
        said.append(f"A job may run at from 1/{model.shrink:g} to {model.grow:g} times its logged size.")
    if any(each.evolving for each in models):
        said.append(
            f"An evolving job starts at 1/{model.evolve:g} of its logged size, and asks for {model.evolve:g} times "
            f"that size from {model.evolve_from:.0%} until {model.evolve_until:.0%} of its work."
        )
    return said


def _setting(name: str, value: float) -> str:
    return f"seed {value}" if name == "seed" else f"{value * 100:g}% {name}"
