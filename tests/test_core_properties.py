"""Seeded random events. `World.send` checks the invariants after each one."""

import random
import re
from contextlib import suppress
from itertools import pairwise
from math import inf

import pytest
from world import World, size

from supple import UsageError
from supple.core import events
from supple.core.job import TIMEOUT, Array
from supple.core.machine import room
from supple.core.plan import BUSY
from supple.core.queue import Sieve
from supple.core.spec import DEPENDENCY_KINDS, MODES, WORKERS
from supple.policy.presets import PRESETS, WITHOUT_RESERVATIONS


def random_options(rng):
    low = rng.choice([1, 1, 1, 2, 3, 5])
    shape = rng.choice([f"{low}", f"{low}", f"{low}-{low + rng.randint(1, 9)}", f"{low},{low + 2},{low + 6}"])
    words = [rng.choice(["-n", "-n", "-n", "-N"]), shape]
    for chance, option in [
        (0.5, f"--elastic={rng.choice(MODES)}"),
        (0.1, "--evolving"),
        (0.1, f"--prefer {low}"),
        (0.3, f"-c {rng.randint(1, 3)}"),
        (0.1, f"--ntasks-per-node {rng.randint(1, 3)}"),
        (0.1, f"-N {rng.randint(1, 2)}"),
        (0.3, f"{rng.choice(['--mem', '--mem-per-cpu'])} {rng.randint(1, 500)}"),
        (0.3, f"{rng.choice(['--gpus', '--gpus-per-task', '--gpus-per-node'])} {rng.randint(1, 2)}"),
        (0.1, f"{rng.choice(['-w', '-x'])} n{rng.randint(1, 2)}"),
        (0.7, f"-t 0:{rng.randint(1, 200)}"),
    ]:
        if rng.random() < chance:
            words.append(option)
    return " ".join(words)


TERMS = """
limits = { max_jobs = 4, max_cpus = 9, max_gpus = 3 }
fairness = { job_delay_seconds = 20, user_delay_seconds = 50, interval_seconds = 100 }
accounts = { a = {}, b.parent = "a" }
partitions.first.nodes = "n1"
classes = { low.requeue = true, urgent = { level = 1, preempts = true }, alone.exclusive = true }
reservations.part = { start = 1970-01-01T00:05:00Z, end = 1970-01-01T00:10:00Z, cpus = 1 }
reservations.node = { start = 1970-01-01T00:08:00Z, end = 1970-01-01T00:15:00Z, nodes = "n2", cpus = 8 }
"""
NAMES = ["", "-q low", "-q low", "-q urgent", "-A b", "-p first", "--reservation node", "--requeue", "-q alone"]


def random_demanding_options(rng):
    words = [re.sub(r"--gpus\S* \d", "", random_options(rng))]
    if rng.random() < 0.8:
        option = rng.choice(["--gpus ", "--gpus-per-task ", "--gpus-per-task ", "--gres gpu:"])
        words.append(f"{option}{rng.choice(['', '', 'a100:', 't4:'])}{rng.choice([1, 1, 2])}")
    if rng.random() < 0.3:
        words.append(f"-C {rng.choice(['ib', 'scratch', 'ib&scratch', 'ib|big', 'big|ib&scratch'])}")
    if rng.random() < 0.2:
        words.append("--gres-flags enforce-binding")
    return " ".join(words)


def equip_at_random(rng, world):
    for name, node in list(world.state.machine.nodes.items()):
        features = " ".join(rng.sample(["ib", "scratch", "big"], rng.randint(1, 3)))
        types = " ".join(rng.choices(["a100", "a100", "t4", "t4", "v100"], k=len(node.gpus)))
        world.equip(name, features, gpu_types=types, near_cpus=rng.randint(0, 4))


def equipped(node, features, fault):
    return events.Equip(node, frozenset(features), node.all_features, node.gpu_types, node.near_cpus, fault)


def random_failure(rng, world):
    node = rng.choice(list(world.state.machine.nodes.values()))
    working = [name for name in sorted(node.all_features) if rng.random() < 0.7]
    return equipped(node, working, rng.choice(["", "", "switch leaf has failed"]))


def random_submission(rng, world, known, options):
    user, names = rng.choice("abc"), rng.choice(NAMES) if world.terms.classes else ""
    event = events.Submit(world.request(f"{options(rng)} {names}", user), user, held=rng.random() < 0.1)
    if rng.random() < 0.2:
        event.array = Array([range(rng.randint(1, 6))], rng.randint(0, 2))
    if known and rng.random() < 0.2:
        event.dependencies = [(rng.choice(DEPENDENCY_KINDS), rng.choice(known)) for _ in range(rng.randint(1, 2))]
        event.any_dependency = rng.random() < 0.3
    return event


def random_report(rng, job, now):
    """Something that a running job's driver could truthfully say next."""
    run = job.run
    if run.ending:
        return events.Ended(job, now)
    possible = [events.Began(job, now), events.Exited(job, rng.choice([0, 0, 1]))]
    possible += [events.Settled(job)] * 6 * bool(run.notice)
    possible.append(events.Ask(job, rng.randint(0, job.request.largest + 1), inside=rng.random() < 0.5))
    possible.append(events.Reported(job, run.target, rng.uniform(1e-6, 0.1), rng.uniform(0.2, 9), rng.random()))
    if job.request.mode == WORKERS and rng.random() < 0.3:
        possible.append(events.UnitDone(job, rng.randrange(run.allocation.size)))
    return rng.choice(possible)


def node_up(node):
    return events.NodeUp(node.name, node.total.cpus, node.total.memory, node.gpus)


def random_event(rng, world, known, options=random_options):
    jobs, roll = list(world.state.jobs.values()), rng.random()
    if roll < 0.3:
        return events.Schedule()
    if roll < 0.7 and world.running:
        return random_report(rng, rng.choice(world.running), world.now)
    if roll < 0.88 or not jobs:
        return random_submission(rng, world, known, options)
    if roll < 0.96:
        job = rng.choice(jobs)
        if job.array and job.array.waiting and rng.random() < 0.5:
            return events.Split(job, job.array.unsplit[-1][-1])
        return rng.choice([events.Cancel(job), events.Hold(job, True), events.Hold(job, False)])
    node = rng.choice(list(world.state.machine.nodes.values()))
    return rng.choice([events.Drain(node, "x"), events.Drain(node, None), events.NodeDown(node), node_up(node)])


def firm(job):
    return min(size(job), job.request.smallest) if job.request.malleable else size(job)


def check_limits(world):
    for user in "abc":
        own = [(job, firm(job)) for job in world.running if job.user == user]
        assert len(own) <= 4
        assert sum(units * job.request.cpus for job, units in own) <= 9
        assert sum(job.run.allocation.gpu_count(units) for job, units in own) <= 3


def drain_everything(world):
    """With the faults over and every hold lifted, each job must come to an end."""
    for node in list(world.state.machine.nodes.values()):
        world.send(equipped(node, node.all_features, ""))
        world.send(node_up(node))
        world.send(events.Drain(world.state.machine.nodes[node.name], None))
    for job in list(world.state.jobs.values()):
        if job.waiting:
            world.send(events.Hold(job, False))
    world.rest()
    while world.running or world.core.plan.wake < inf:
        if world.running:
            world.finish(world.running[0])
        else:
            world.advance(world.core.plan.wake - world.now)
    assert not world.state.jobs
    for node in world.state.machine.nodes.values():
        free, total = node.free, node.total
        assert (free.cpus, free.memory, free.gpus, free.by_type) == (
            total.cpus,
            total.memory,
            total.gpus,
            total.by_type,
        )
        assert node.free_gpus == node.gpus


@pytest.mark.parametrize(
    ("policy", "seed"), [(name, seed) for name in PRESETS for seed in range(150 if name == "adaptive" else 15)]
)
def test_random_events_keep_the_invariants_and_every_job_ends(policy, seed):
    rng = random.Random(seed)
    terms = (TERMS.partition("reservations")[0] if policy in WITHOUT_RESERVATIONS else TERMS) if seed % 2 else ""
    world = World(rng.randint(2, 4), rng.choice([2, 4, 8]), gpus=rng.choice([0, 2, 4]), policy=policy, terms=terms)
    known = []
    for _ in range(400):
        world.now += rng.choice([0, 0, 0.1, 1, 15])
        with suppress(UsageError):
            effects = world.send(random_event(rng, world, known))
            known += [effect.job for effect in effects if isinstance(effect, events.Accepted)]
        assert not world.core.plan.faults
        if terms:
            check_limits(world)
    drain_everything(world)
    assert len(known) > 10
    assert len({job.id for job in known}) == len(known)


@pytest.mark.parametrize(
    ("policy", "seed"), [(name, seed) for name in PRESETS for seed in range(80 if name == "adaptive" else 6)]
)
def test_jobs_get_the_features_and_gpus_that_they_ask_for_through_random_failures(policy, seed):
    rng = random.Random(seed)
    terms = TERMS.partition("reservations")[0].replace("max_gpus = 3", "max_gpus = 9") if seed % 2 else ""
    world = World(rng.randint(2, 3), rng.choice([4, 8]), gpus=rng.choice([2, 4, 6]), policy=policy, terms=terms)
    equip_at_random(rng, world)
    known = []
    for _ in range(400):
        world.now += rng.choice([0, 0, 0.1, 1, 15])
        with suppress(UsageError):
            if rng.random() < 0.03:
                world.send(random_failure(rng, world))
            effects = world.send(random_event(rng, world, known, random_demanding_options))
            known += [effect.job for effect in effects if isinstance(effect, events.Accepted)]
        assert not world.core.plan.faults
    drain_everything(world)
    assert any(job.sizes for job in known)


@pytest.mark.parametrize("seed", range(60))
def test_backfill_never_delays_a_job_that_waits_for_a_type_of_gpu(seed):
    rng = random.Random(seed)
    world = World(nodes=rng.randint(1, 2), cpus=16, gpus=6, policy="easy")
    equip_at_random(rng, world)
    promised = {}
    for _ in range(80):
        with suppress(UsageError):
            gpus = f"{rng.choice(['', '', 'a100:', 't4:'])}{rng.choice([1, 1, 2, 3])}"
            world.submit(f"--gpus {gpus} --grace 0 -t 0:{rng.randint(1, 90)}")
        if first := next(world.state.queue.walk(Sieve()), None):
            wait = world.core.planner.explain(world.state, world.now, first)
            assert wait.kind == BUSY
            promised[first] = min(promised.get(first, inf), wait.until)
        world.advance(rng.randint(0, 15))
    world.advance(10**6)
    assert promised
    assert all(job.started <= time + 1e-6 for job, time in promised.items())


@pytest.mark.parametrize("seed", range(60))
def test_no_cpu_idles_while_a_malleable_job_could_use_it(seed):
    rng = random.Random(seed)
    world = World(nodes=rng.randint(1, 4), cpus=8, gpus=2)
    for _ in range(40):
        if world.running and rng.random() < 0.4:
            world.finish(rng.choice(world.running))
        with suppress(UsageError):
            world.submit(random_options(rng))
        world.advance(100)
        for job in world.running:
            asked, held = job.request, job.run.allocation.held
            if asked.malleable and not asked.choices and size(job) < asked.largest and world.core.plan.wake == inf:
                nodes = held if len(held) == asked.max_nodes else world.state.machine.nodes.values()
                assert not any(room(asked, node, node.free, held.get(node, 0)) for node in nodes)


@pytest.mark.parametrize("seed", range(60))
def test_backfill_never_delays_the_first_waiting_job(seed):
    rng = random.Random(seed)
    world = World(nodes=rng.randint(1, 3), cpus=4, policy="easy")
    promised = {}
    for _ in range(60):
        cpus = rng.randint(1, len(world.state.machine.nodes) * 4)
        shape = rng.choice([f"-n {cpus}", f"-n {cpus}", f"-n {cpus}-12", f"-n {cpus}-12 --elastic=workers"])
        with suppress(UsageError):
            world.submit(f"{shape} --grace 0 -t 0:{rng.randint(1, 60)}")
        first = next(world.state.queue.walk(Sieve()), None)
        if first:
            wait = world.core.planner.explain(world.state, world.now, first)
            assert wait.kind == BUSY
            promised[first] = min(promised.get(first, inf), wait.until)
        world.advance(rng.randint(0, 15))
    world.advance(10**6)
    assert promised
    assert all(job.started <= time + 1e-6 for job, time in promised.items())


@pytest.mark.parametrize("seed", range(40))
def test_a_job_times_out_exactly_when_its_paced_clock_reaches_the_limit(seed):
    rng = random.Random(seed)
    world = World(cpus=8)
    preferred = rng.randint(1, 8)
    job = world.submit(f"-n 1-8 --elastic={rng.choice(MODES)} --prefer {preferred} -t 2")
    while job.ended is None:
        world.submit(f"-n {rng.randint(1, 7)} -t 0:{rng.randint(1, 30)}")
        world.advance(rng.randint(1, 40))
    steps = [*job.sizes, (job.ended, 0, "")]
    used = sum((end - start) * min(1, held / preferred) for (start, held, _), (end, _, _) in pairwise(steps))
    assert job.state == TIMEOUT
    assert used == pytest.approx(120)
