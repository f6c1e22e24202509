"""Runs a study's replays: here, on all local cores, or on a Dask cluster."""

import gc
import os
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from supple.core.errors import SuppleError
from supple.experiments.study import Outcome, Study, Trial
from supple.policy.presets import build
from supple.sim.replay import Replay

Tick = Callable[[int], object]  # is told how many more jobs have been replayed

POOL_FROM_JOBS = 5000  # for fewer in all, starting processes costs more than it saves
CONNECT_SECONDS = 10

_worker: dict[str, Any] = {}  # what a process of the pool was given at its start


def replay(study: Study, trial: Trial, keep: bool, tick: Tick | None = None) -> Outcome:
    jobs = study.workloads[trial.workload].jobs
    policy = build(replace(study.terms, policy=trial.policy))
    schedule = Replay(jobs, study.site, policy, trial.elasticity).run(tick)
    if policy.problems:
        raise SuppleError(next(iter(policy.problems.values())))
    delay = policy.fairness.caused if policy.fairness else 0.0
    return Outcome(schedule.figures(jobs, study.site.cpus) | {"delay_granted_s": delay}, schedule if keep else None)


def sweep(study: Study, keep: bool, tick: Tick, workers: int = 0, dask: str = "") -> list[Outcome]:
    """An outcome for each of the study's runs. With `keep`, each has its schedule."""
    trials = distinct_trials(study)
    workers = min(workers or _cores(), len(trials))
    if dask:
        outcomes = _on_dask(study, trials, keep, tick, dask)
    elif workers > 1 and len(trials) * len(study.workloads[0].jobs) >= POOL_FROM_JOBS:
        outcomes = _on_cores(study, trials, keep, tick, workers)
    else:
        outcomes = [replay(study, trial, keep, tick) for trial in trials]
    by_trial = dict(zip(trials, outcomes, strict=True))
    return [by_trial[run.trial] for run in study.runs]


def distinct_trials(study: Study) -> list[Trial]:
    return list(dict.fromkeys(run.trial for run in study.runs))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_cores(study: Study, trials: list[Trial], keep: bool, tick: Tick, workers: int) -> list[Outcome]:
    import multiprocessing
    import sys
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")  # fork shares the jobs
    done, told = context.Value("q", 0), 0
    with ProcessPoolExecutor(workers, context, _start_worker, (study, done, os.getpid())) as pool:
        try:
            futures = [pool.submit(_replay_in_worker, trial, keep) for trial in trials]
            while wait(futures, 0.2).not_done:
                total = done.value
                tick(total - told)
                told = total
            return [future.result() for future in futures]
        except BrokenExecutor:
            raise SuppleError("a replay's process was killed, perhaps for its memory; try fewer --workers") from None
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise


def _start_worker(study: Study, done: Any, parent: int) -> None:
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    gc.disable()
    _worker.update(study=study, done=done, parent=parent)


def _replay_in_worker(trial: Trial, keep: bool) -> Outcome:
    def tick(jobs: int) -> None:
        if os.getppid() != _worker["parent"]:
            os._exit(1)
        with _worker["done"].get_lock():
            _worker["done"].value += jobs

    return replay(_worker["study"], trial, keep, tick)


def _on_dask(study: Study, trials: list[Trial], keep: bool, tick: Tick, address: str) -> list[Outcome]:
    import pickle

    try:
        import distributed
    except ImportError:
        raise SuppleError('--dask needs Dask; in a clone of Supple, run `pip install ".[dask]"`') from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SuppleError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            packed = client.scatter(pickle.dumps(study), hash=False, direct=False)  # or Dask would walk every job
            futures = [client.submit(_replay_packed, packed, trial, keep, pure=False) for trial in trials]
            for _ in distributed.as_completed(futures, loop=client.loop):
                tick(len(study.workloads[0].jobs))
            return [future.result() for future in futures]
        except (TimeoutError, ImportError, RuntimeError, distributed.KilledWorker) as error:
            raise SuppleError(f"the Dask cluster needs workers that have this release of Supple: {error}") from None


def _replay_packed(packed: bytes, trial: Trial, keep: bool) -> Outcome:
    import pickle

    return replay(pickle.loads(packed), trial, keep)
