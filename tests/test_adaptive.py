"""What `adaptive` does with what it has learned, on a virtual clock."""

import random
from math import inf

import pytest
from world import World, size, sizes

from supple.core import events
from supple.core.job import Array
from supple.core.measures import Measures
from supple.policy.preview import estimate_start

HOUR, DAY = 3600, 86400


def run(world, options, user, seconds, times=1):
    for _ in range(times):
        job = world.submit(options, user)
        world.advance(seconds)
        world.finish(job)


def seasoned(cpus=4, terms=""):
    """It has seen that `quick` runs for seconds and `slow` for ten hours, under the same limit."""
    world = World(cpus=cpus, terms=f"priority.share = 0\n{terms}")
    run(world, "-t 720", "slow", 10 * HOUR, 3)
    run(world, "-t 720", "quick", 20, 20)
    return world


def test_the_job_that_is_expected_to_be_short_goes_first():
    world = seasoned(cpus=1)
    running = world.submit("-t 720", "slow")
    slow, quick = world.submit("-t 720", "slow"), world.submit("-t 720", "quick")
    world.finish(running)
    assert (size(slow), size(quick)) == (0, 1)


def test_with_nothing_learned_jobs_go_in_order_of_arrival():
    world = World(cpus=1)
    running, long, short = world.submit(""), world.submit("-t 720"), world.submit("-t 1")
    world.finish(running)
    assert (size(long), size(short)) == (1, 0)


@pytest.mark.parametrize(("user", "starts"), [("quick", True), ("slow", False)])
def test_a_job_backfills_past_its_limit_only_if_it_is_likely_to_end_in_time(user, starts):
    world = seasoned()
    world.submit("-n 3 -t 10", "other")
    world.submit("-n 4 -t 30", "other")
    assert bool(world.submit("-t 240", user).run) == starts


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_of_short_jobs_cannot_keep_a_wide_one_past_its_patience(seed):
    rng = random.Random(seed)
    world = seasoned()
    world.submit("-t 30", "quick")
    wide = world.submit("-n 4 -t 720", "slow")
    patience = world.policy.experience.patience(world.now)
    while wide.started is None:
        assert world.now <= wide.submitted + patience
        world.submit(f"-t {rng.randint(5, 60)}", "quick")
        world.advance(rng.randint(60, 240))
    assert wide.started > wide.submitted + HOUR


def with_daily_rush(terms="", rusher="quick"):
    """For weeks, short jobs have come at nine and waited behind a long one."""
    world = seasoned(cpus=8, terms=terms)
    for _ in range(20):
        world.advance(DAY - world.now % DAY + 8.9 * HOUR)
        world.submit("-n 8 -t 60", "other")
        world.submit("-t 0:10", rusher, array=Array([range(40)], 0))
    world.advance(DAY - world.now % DAY + 8.5 * HOUR)
    return world


@pytest.mark.parametrize(
    ("terms", "rusher", "held"), [("", "quick", True), ("headroom = false", "quick", False), ("", "slow", False)]
)
def test_a_long_job_leaves_room_for_the_short_ones_that_other_users_bring(terms, rusher, held):
    world = with_daily_rush(terms, rusher)
    world.submit("-t 600", "other")
    long = world.submit("-n 7 -t 720", "slow")
    assert (long.run is None) == held
    if held:
        assert world.core.plan.waits[long].kind == "headroom"
        world.advance(6 * HOUR)
        assert long.run


def report(world, job, speed):
    """As a job does that has all the time in the world."""
    world.advance(100)
    world.send(events.Reported(job, size(job), speed(size(job)) * 1e-5, 100, 0.9))
    world.rest()


@pytest.mark.parametrize("flat_first", [False, True])
def test_a_job_that_reports_no_gain_loses_its_extra_cpus_to_one_that_scales(flat_first):
    world = World(cpus=8)
    blocker = world.submit("-n 8")
    first, second = (world.submit("-n 1-8 --elastic=managed") for _ in range(2))
    world.finish(blocker)
    flat, scaling = (first, second) if flat_first else (second, first)
    assert (size(flat), size(scaling)) == (4, 4)
    for _ in range(6):
        report(world, flat, lambda units: 4)
        report(world, scaling, lambda units: units)
    assert (size(flat), size(scaling)) == (1, 7)
    world.finish(scaling)
    world.advance(HOUR)
    assert size(flat) == 1


@pytest.mark.parametrize("seed", range(60))
def test_it_does_so_in_whatever_order_the_two_report(seed):
    rng = random.Random(seed)
    world = World(cpus=8)
    flat, scaling = (world.submit("-n 1-8 --elastic=managed") for _ in range(2))
    rate = rng.choice([0.4, 4, 40])
    for _ in range(40):
        if rng.random() < 0.5:
            report(world, flat, lambda units: rate * rng.uniform(0.995, 1.005))
        else:
            report(world, scaling, lambda units: units * rng.uniform(0.97, 1))
    assert (size(flat), size(scaling)) == (1, 7)
    assert len(flat.sizes) < 10


@pytest.mark.parametrize("seed", range(20))
def test_the_serial_share_is_recovered_from_reports(seed):
    rng = random.Random(seed)
    serial, measures = rng.random(), Measures()
    for units in rng.sample(range(1, 65), rng.randint(2, 12)):
        seconds = rng.uniform(1, 100)
        measures.add_report(units, seconds * units / (1 + serial * (units - 1)), seconds)
    assert measures.serial == pytest.approx(serial)


@pytest.mark.parametrize(("cost", "grows"), [(1, True), (200, False)])
def test_a_job_grows_only_if_it_gains_more_than_a_resize_costs_it(cost, grows):
    world = World()
    job = world.submit("-n 1-4 --elastic=restart -t 20")
    other = world.send(events.Submit(world.request("")))[0].job
    world.send(events.Schedule())
    world.now += cost
    world.rest()
    world.advance(100)
    world.finish(other)
    world.advance(10)
    assert (job.measures.cost > 0, sizes(job)) == (True, [4, 3, 4] if grows else [4, 3])


def test_the_job_that_is_nearer_its_end_gets_the_cpus():
    world = World(cpus=8)
    long, short = (world.submit(f"-n 1-8 --elastic=workers -t {minutes}") for minutes in (2000, 2))
    assert (size(long), size(short)) == (1, 7)


def test_gpus_are_divided_too():
    world = World(cpus=64, gpus=4)
    jobs = [world.submit("-n 1-4 --gpus-per-task 1 --elastic=workers") for _ in range(2)]
    assert [size(job) for job in jobs] == [2, 2]


def estimate(world, job):
    return estimate_start(world.policy, world.state, job, world.now)


@pytest.mark.parametrize("policy", ["fcfs", "easy", "equipartition", "priority", "adaptive"])
@pytest.mark.parametrize("seed", range(8))
def test_with_exact_limits_and_no_arrivals_every_estimate_is_the_real_start(policy, seed):
    rng = random.Random(seed)
    world = World(nodes=2, policy=policy, terms="limits.max_jobs = 3")
    jobs = []
    for _ in range(16):
        after = [("afterany", rng.choice(jobs))] if jobs and rng.random() < 0.2 else None
        options = f"-n {rng.randint(1, 8)} --mem {rng.randint(1, 600)} -t {rng.randint(1, 60)}"
        jobs.append(world.submit(options, rng.choice("ab"), dependencies=after))
    expected = {job: estimate(world, job).time for job in jobs if job.waiting}
    world.advance(DAY)
    assert len(expected) > 8
    assert {job: job.started for job in expected} == pytest.approx(expected)


def test_an_estimate_goes_by_earlier_runs_and_is_withheld_where_nothing_is_known():
    world = World(cpus=1)
    running, waiting = world.submit(""), world.submit("", "bob")
    assert estimate(world, waiting).time == inf
    world.advance(500)
    world.finish(running)
    world.finish(waiting)
    world.submit("")
    assert estimate(world, world.submit("", "bob")).time == 1000


def test_a_job_too_deep_to_run_ahead_to_gets_a_rough_estimate():
    world = World()
    world.submit("-t 10", array=Array([range(100_000)], 0))
    found = estimate(world, world.submit("-t 10"))
    assert (found.rough, found.time) == (True, pytest.approx(100_000 * 600 / 4, rel=0.01))


def test_of_more_elastic_jobs_than_a_round_takes_all_give_way_and_all_grow_again():
    world = World(cpus=1500)
    world.send = lambda event: world.core.handle(event, world.now)  # the invariants would take minutes
    world.submit("-n 1-3 --elastic=workers", array=Array([range(500)], 0))
    wide = world.submit("-n 1000")
    assert (size(wide), {size(job) for job in world.running if job is not wide}) == (1000, {1})
    world.finish(wide)
    world.advance(60)
    assert {size(job) for job in world.running} == {3}


def test_an_estimate_keeps_the_work_that_a_reporting_job_does_between_resizes():
    world = World(terms="priority.brevity = 0")
    world.submit("-t 10")
    job = world.submit("-n 2-3 --elastic=workers")
    world.send(events.Reported(job, 3, 0.1, 100, 1.0))
    world.submit("-n 2 -t 1")
    assert 1000 < estimate(world, world.submit("-n 4")).time < 1030
