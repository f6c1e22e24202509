"""The checks that the published policies come with."""

import random

import pytest
from test_replay import random_jobs
from world import World, size

from supple.core.terms import Terms
from supple.formats.logs.job import LoggedJob
from supple.formats.site import pool
from supple.policy.presets import build
from supple.sim.elasticity import Elasticity
from supple.sim.replay import Replay


def starts(policy, seed):
    return Replay(random_jobs(random.Random(seed), 16), pool(16, ""), policy, None).run().starts


@pytest.mark.parametrize("seed", range(10))
def test_mc_backfill_with_no_bounds_and_a_cycle_for_each_event_is_easy(seed):
    policy = build(Terms(policy="mc-backfill"))
    cycles = policy.order
    cycles.depth, cycles.depths, cycles.interval, cycles.intervals = 1000, (1000, 1000), 0.0, (0.0, 0.0)
    assert starts(policy, seed) == starts(build(Terms(policy="equipartition")), seed)


def test_mc_backfill_looks_deeper_and_sooner_while_cpus_idle_and_less_once_a_job_starves():
    world = World(policy="mc-backfill")
    world.submit("-n 3 -t 2000")
    for minutes in range(1, 150):
        world.submit(f"-n 4 -t {minutes}")
    small, cycles = world.submit("-t 1"), world.policy.order
    world.advance(400)
    assert small.started > 0
    depth, interval = cycles.depth, cycles.interval
    world.advance(86400)
    world.submit("")
    assert (cycles.depth, cycles.interval, world.policy.admit.depth) == (depth // 2, min(interval * 2, 300), 5)


@pytest.mark.parametrize("seed", range(10))
def test_dbes_with_one_reservation_and_only_rigid_jobs_is_easy(seed):
    policy = build(Terms(policy="dbes"))
    policy.admit.depth = 1
    assert starts(policy, seed) == starts(build(Terms(policy="equipartition")), seed)


@pytest.mark.parametrize(("policy", "starts"), [("dbes", False), ("equipartition", True)])
def test_dbes_also_protects_the_jobs_behind_the_first(policy, starts):
    world = World(cpus=8, policy=policy)
    for options in ("-n 6 -t 10", "-n 6 -t 10", "-n 8 -t 10"):
        world.submit(options)
    assert bool(world.submit("-n 2 -t 30").run) == starts


def test_dbes_lends_idle_cpus_to_the_job_that_a_waiting_one_depends_on():
    world = World(cpus=8, policy="dbes")
    blocker = world.submit("-n 4")
    sooner, later = (world.submit(f"-n 2-8 --prefer 2 --elastic=workers -t {minutes}") for minutes in (10, 20))
    world.submit("-n 6 -t 5")
    world.finish(blocker)
    assert (size(sooner), size(later)) == (6, 2)


@pytest.mark.parametrize("policy", ["dbes", "equipartition", "min", "avg", "adaptive"])
def test_with_linear_speedup_and_free_resizing_no_cpu_time_is_lost(policy):
    rng = random.Random(1)
    jobs = [LoggedJob(number, 0, rng.randint(10, 999), 4, 999) for number in range(1, 41)]
    model = Elasticity(malleable=1, efficiency=1, pause=0)
    ends = Replay(jobs, pool(16, ""), build(Terms(policy=policy)), model).run().ends
    assert max(ends) == pytest.approx(sum(job.run for job in jobs) * 4 / 16)
