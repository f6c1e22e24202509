"""What jobs pay, and what flexibility earns them."""

import random

import pytest
from harness import kill, until
from world import World, size

from supple.core import events


def bill(world, job):
    return job.bill.amount(world.now)


def credit(world, job):
    return {
        name: value * weight for name, value, weight in world.policy.order.priority.explain(world.state, job, world.now)
    }["flexibility"]


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("-n 4", 4),
        ("-n 4 --elastic=workers", 4),
        ("-n 1-4", 4),
        ("-n 1-4 --evolving", 4),
        ("-n 2-4 --elastic=workers", 3),
        ("-n 1-4 --elastic=workers", 2.5),
        ("-n 1-4 --elastic=workers --grace 301", 4),
        ("-n 1-2 -c 2 --gpus-per-task 1 --elastic=workers -q dear", 3 * (12 + 6)),
    ],
)
def test_only_what_can_be_taken_back_in_good_time_is_at_half_price(options, cpus):
    world = World(gpus=2, terms="classes.dear.price = 3\nbilling.gpu_cpus = 10")
    job = world.submit(options)
    world.advance(100)
    world.finish(job)
    assert bill(world, job) == world.state.usage.root.totals.billed == pytest.approx(cpus * 100)


def test_a_pause_that_the_scheduler_imposes_is_free():
    world = World()
    job = world.submit("-n 2-4 --elastic=restart")
    world.advance(100)
    world.send(events.Submit(world.request("-n 2")))
    world.send(events.Schedule())
    world.send(events.Settled(job))
    world.now += 20
    world.rest()
    world.advance(100)
    assert bill(world, job) == pytest.approx(100 * 3 + 100 * 2)


def test_flexibility_earns_up_to_an_hour():
    world = World()
    running = world.submit("-n 4")
    rigid = world.submit("-n 4")
    world.advance(2600)
    flexible = world.submit("-n 1-4 --elastic=workers")
    assert credit(world, flexible) == pytest.approx(0.75 / 24)
    assert credit(world, rigid) == 0
    world.finish(running)
    assert (size(rigid), size(flexible)) == (0, 4)


@pytest.mark.parametrize("seed", range(30))
def test_claiming_a_range_and_not_honouring_it_never_pays(seed):
    rng = random.Random(seed)
    world = World(cpus=8)
    least, mode, grace = rng.randint(1, 7), rng.choice(["workers", "managed", "restart"]), rng.choice([1, 30, 9999])
    options = f"-n {least}-8 --elastic={mode} --grace {grace}"
    job = world.submit(options)
    world.advance(rng.randint(1, 5000))
    world.send(events.Submit(world.request(f"-n {rng.randint(1, 8 - least)}"), "bob"))
    world.send(events.Schedule())
    world.now += grace
    world.send(events.Schedule())
    world.rest()
    world.advance(rng.randint(1, 5000))
    world.finish(job)
    times = [time for time, _, _ in job.sizes[1:]] + [job.ended]
    as_rigid = sum((end - start) * held for (start, held, _), end in zip(job.sizes, times, strict=True))
    assert bill(world, job) == pytest.approx(as_rigid)
    later = [world.submit(f"-H {options.partition(' --grace')[0]}", user) for user in ("ann", "bob")]
    assert [credit(world, each) > 0 for each in later] == [False, True]
    world.advance(7 * 86400)
    assert credit(world, later[0]) > 0


def test_a_job_that_asks_for_no_grace_has_missed_nothing():
    world = World()
    job = world.submit("-n 1-4 --elastic=workers --grace 0")
    world.send(events.Submit(world.request("")))
    world.send(events.Schedule())
    world.send(events.Schedule())
    world.rest()
    assert (size(job), job.bill.forfeited) == (3, False)


def test_usage_adds_up_the_bills_and_outlasts_a_crash(site):
    site.up(terms="[accounts]\nscience.shares = 3\nphysics.parent = 'science'\narts = {}")
    ended = [site.wait(site.submit(f"-n 2 -A {account}", "true")) for account in ("physics", "physics", "arts")]
    running, _ = site.start("-n 1-4 --elastic=managed -A arts")
    kill(site.controller())
    site.run("up")
    rows = {(row["account"], bool(row["user"])): row for row in site.json("usage")}
    assert [rows[name, False]["share"] for name in ("science", "physics", "arts")] == [0.75, 0.75, 0.25]
    for job in ended:
        assert job["billed_cpu_s"] == pytest.approx(2 * (job["ended"] - job["started"]), abs=1e-4)
    assert rows["science", False]["billed_cpu_s"] == pytest.approx(sum(job["billed_cpu_s"] for job in ended[:2]))
    arts = rows["arts", True]
    assert arts["billed_cpu_s"] == pytest.approx(arts["firm_cpu_s"] + arts["revocable_cpu_s"] / 2)
    assert arts["revocable_cpu_s"] == pytest.approx(3 * (arts["firm_cpu_s"] - ended[2]["billed_cpu_s"]))
    assert arts["billed_cpu_s"] < ended[2]["billed_cpu_s"] + site.show(running)["billed_cpu_s"]
    assert "\n  physics/" in site.out("usage")


def test_a_missed_deadline_shows_in_the_job_and_in_usage(cluster):
    id, _ = cluster.start("-n 1-4 --elastic=managed --grace 0.1")
    cluster.run("wait", cluster.submit("-n 2", "true"))
    until(lambda: cluster.show(id)["forfeited"])
    assert "in full since it missed a deadline" in cluster.out("show", id)
    assert cluster.json("usage")[0]["no_credit_until"]


def test_a_job_pays_for_as_long_as_it_keeps_running_after_a_notice():
    world = World()
    job = world.submit("-n 2-4 --elastic=restart --grace 300")
    world.send(events.Submit(world.request("-n 2")))
    world.send(events.Schedule())
    world.now += 299
    world.rest()
    assert bill(world, job) == pytest.approx(299 * 3)


def test_handing_back_a_little_does_not_put_off_a_deadline():
    world = World(cpus=8)
    job = world.submit("-n 1-8 --elastic=managed --grace 300")
    world.send(events.Submit(world.request("-n 2")))
    world.send(events.Schedule())
    world.now += 299
    world.send(events.Ask(job, 5, inside=True))
    assert job.run.notice.deadline == 300
