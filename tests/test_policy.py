"""What the default policy decides, case by case, on a virtual clock."""

import pytest
from world import World, request, size, sizes

from supple import UsageError
from supple.core import events
from supple.core.job import Array
from supple.core.plan import Plan, Planner
from supple.core.queue import Sieve
from supple.core.terms import Terms
from supple.policy.basic import Throttle
from supple.policy.presets import build


@pytest.mark.parametrize(("limit", "starts"), [("10:00", True), ("10:01", False), ("0", False)])
def test_a_job_exactly_as_long_as_a_gap_fits_it(limit, starts):
    world = World()
    world.submit("-n 3 -t 10")
    wide = world.submit("-n 4 -t 1")
    assert bool(world.submit(f"-t {limit}").run) == starts
    world.advance(600)
    assert wide.started == 600


def test_a_long_job_backfills_onto_what_the_reserved_job_leaves_spare():
    world = World(cpus=8)
    world.submit("-n 4 -t 10")
    world.submit("-n 6")
    assert [size(world.submit("-n 1")) for _ in range(3)] == [1, 1, 0]


def test_jobs_without_limits_cannot_starve_a_wide_one():
    world = World()
    small = [world.submit("") for _ in range(4)]
    wide = world.submit("-n 4")
    later = [world.submit("") for _ in range(4)]
    for job in small:
        world.finish(job)
    assert size(wide) == 4
    assert not any(job.run for job in later)


def test_a_job_for_drained_nodes_reserves_nothing():
    world = World(nodes=2)
    world.send(events.Drain(world.state.machine.nodes["n2"], ""))
    assert not world.submit("-N 2").run
    assert size(world.submit("-n 4")) == 4


@pytest.mark.parametrize(("options", "chosen"), [("-n 2-16", 5), ("-n 2,4,8", 4), ("-n 1-4 -c 2", 2), ("-n 6-8", 0)])
def test_a_moldable_job_takes_the_largest_size_that_is_free(options, chosen):
    world = World(cpus=8)
    world.submit("-n 3")
    assert size(world.submit(options)) == chosen


def test_a_moldable_job_keeps_its_size():
    world = World()
    other = world.submit("-n 2")
    moldable = world.submit("-n 1-4")
    world.finish(other)
    assert not world.submit("-n 3").run
    assert sizes(moldable) == [2]


def test_malleable_jobs_share_equally_and_take_back_what_is_left():
    world = World(nodes=3)
    jobs = [world.submit("-n 1-12 --elastic=workers") for _ in range(3)]
    assert [size(job) for job in jobs] == [4, 4, 4]
    world.finish(jobs.pop())
    assert [size(job) for job in jobs] == [6, 6]


def test_a_job_is_shrunk_only_to_its_listed_sizes():
    world = World(cpus=8)
    job = world.submit("-n 2,4,8 --elastic=workers")
    world.finish(world.submit("-n 1"))
    assert sizes(job) == [8, 4, 8]


def test_nobody_is_shrunk_for_a_job_that_still_could_not_start():
    world = World()
    job = world.submit("-n 2-4 --elastic=workers")
    assert not world.submit("-n 3").run
    assert sizes(job) == [4]


def test_only_the_holder_of_the_scarce_resource_is_shrunk():
    world = World(cpus=8, gpus=2)
    on_cpus = world.submit("-n 1-5 --elastic=workers")
    on_gpus = world.submit("-n 1-2 --gpus-per-task 1 --elastic=workers")
    assert world.submit("--gpus 1").run
    assert (sizes(on_cpus), sizes(on_gpus)) == ([5], [2, 1])


def test_departing_units_are_not_reused_until_the_job_has_settled():
    world = World()
    job = world.submit("-n 1-4 --elastic=managed --grace 5")
    waiting = world.send(events.Submit(request("-n 3")))[0].job
    assert [type(effect) for effect in world.send(events.Schedule())] == [events.Resize]
    assert world.core.next_pass(0) == 5
    world.now = 5
    assert [type(effect) for effect in world.send(events.Schedule())] == [events.Overdue]
    assert (size(job), size(waiting)) == (4, 0)
    world.rest()
    assert (size(job), size(waiting)) == (1, 3)


def test_a_stream_of_short_jobs_does_not_restart_a_job_for_each():
    world = World()
    job = world.submit("-n 1-4 --elastic=restart")
    for _ in range(100):
        short = world.submit("")
        world.advance(1)
        world.finish(short)
        world.advance(1)
    assert len(job.sizes) < 25
    world.advance(100)
    assert size(job) == 4


def test_a_restart_stops_the_clock():
    world = World()
    job = world.submit("-n 1-4 --prefer 1 --elastic=restart -t 1")
    world.advance(10)
    world.send(events.Ask(job, 2, inside=False))
    world.now += 25  # spent on its checkpoint
    world.advance(1000)
    assert (job.state, job.ended) == ("timeout", 85)


def test_an_evolving_job_gets_its_request_from_malleable_jobs():
    world = World(cpus=8)
    evolving = world.submit("-n 1-6 --prefer 1 --evolving")
    malleable = world.submit("-n 1-8 --elastic=workers")
    for asked in (6, 2):
        world.send(events.Ask(evolving, asked, inside=True))
        world.rest()
    assert (sizes(evolving), sizes(malleable)) == ([1, 6, 2], [7, 2, 6])


def test_one_failure_cancels_a_chain_of_any_length():
    world = World()
    chain = [world.submit("")]
    for _ in range(3000):
        event = events.Submit(chain[0].request, dependencies=[("afterok", chain[-1])])
        chain.append(world.core.handle(event, 0)[0].job)
    world.finish(chain[0], exit_code=1)
    assert {job.state for job in chain[1:]} == {"cancelled"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("-n 9", "needs 9 CPUs, and the nodes that it may use have 8"),
        ("-N 3", "needs 3 nodes, and the cluster has 2"),
        ("-c 5", "needs 5 CPUs on one node, and the largest node has 4"),
        ("--mem 2G", "needs 2048 MiB of memory on one node, and the largest node has 1000"),
        ("--gpus 1", "needs 1 GPU on one node, and the largest node has 0"),
        ("-n 5 -x n1", "needs 5 CPUs, and the nodes that it may use have 4"),
        ("-n 3 --mem-per-cpu 600", "holds at most 2"),
        ("-w n7", "no node 'n7'"),
    ],
)
def test_a_request_that_can_never_run_is_refused_with_the_numbers(options, reason):
    world = World(nodes=2)
    with pytest.raises(UsageError, match=reason):
        world.submit(options)
    assert world.state.next_number == 1


class Counting(Throttle):
    checks = 0

    def check(self, draft, job):
        self.checks += 1
        return super().check(draft, job)


def test_a_pass_does_not_look_at_every_job_of_a_long_queue():
    policy = build(Terms())
    world = World(policy=policy)
    world.submit("-n 3")
    world.submit("-n 4", array=Array([range(10**6)], 0))
    for wanted in [request("-n 2"), request("-n 1")] * 2500:
        world.core.handle(events.Submit(wanted), 0)
    policy.limits = [counting := Counting()]
    world.send(events.Schedule())
    assert counting.checks == 2


class Broken(Throttle):
    def check(self, draft, job):
        return 1 / 0 if job.request.cpus == 2 else None


def test_a_stage_that_raises_on_one_job_holds_it_and_the_others_start():
    policy = build(Terms())
    policy.limits.append(Broken())
    world = World(policy=policy)
    before, victim, after = (world.send(events.Submit(request(each)))[0].job for each in ("", "-c 2", ""))
    world.rest()
    assert (size(before), size(victim), size(after)) == (1, 0, 1)
    assert victim.held
    assert "ZeroDivisionError" in victim.reason


class Greedy(Planner):
    def plan(self, state, now):
        plan = Plan()
        node = state.machine.nodes["n1"]
        plan.starts = [(job, {node: job.request.largest}) for job in state.queue.walk(Sieve())]
        plan.shrinks = {job: (1, "") for job in state.timeline.times if job.run.growable}
        return plan


def test_no_policy_can_overbook_a_node_or_shrink_a_rigid_job():
    world = World(policy=Greedy())
    first, second = world.submit("-n 3"), world.submit("-n 3")
    assert (sizes(first), sizes(second)) == ([3], [])
    assert "cannot be shrunk" in first.reason
    assert "n1 has no room for 3 units" in second.reason


def test_a_later_shrink_does_not_put_off_the_deadline_of_an_earlier_one():
    world = World()
    job = world.submit("-n 1-4 --elastic=workers --grace 5")
    for world.now in (0, 3):
        world.send(events.Submit(request("")))
        world.send(events.Schedule())
    assert (job.run.notice.size, job.run.notice.deadline) == (3, 5)
    world.rest()
    assert sizes(job) == [4, 3, 2]


def test_a_malleable_job_starts_on_what_is_free_while_others_shrink():
    world = World(policy="equipartition")
    world.submit("-n 1-3 --elastic=managed")
    job = world.send(events.Submit(request("-n 1-4 --elastic=workers")))[0].job
    world.send(events.Schedule())
    assert size(job) == 1
    world.rest()
    assert size(job) == 2


def test_a_task_that_is_named_does_not_fall_behind_its_array():
    world = World(cpus=1)
    blocker = world.submit("")
    array = world.submit("", array=Array([range(1000)], 0))
    task = world.send(events.Split(array, 1))[-1].job
    world.finish(blocker)
    assert world.running == [task]


def test_any_number_of_jobs_for_a_drained_node_leaves_the_others_in_use():
    world = World(nodes=2)
    world.send(events.Drain(world.state.machine.nodes["n2"], ""))
    for memory in range(1, 600):
        world.core.handle(events.Submit(request(f"-w n2 --mem {memory}")), 0)
    assert world.submit("").run


def test_an_evolving_job_backfills_only_if_it_would_end_in_time_at_its_smallest():
    world = World(cpus=8)
    world.submit("-n 4 -t 60")
    world.submit("-n 8")
    assert not world.submit("-n 1-4 --evolving -t 16").run
    assert world.submit("-n 1-4 --evolving -t 15").run


def test_the_clock_slows_when_workers_finish():
    world = World()
    job = world.submit("-n 2-4 --elastic=workers -t 1")
    for rank in (1, 2, 3):
        world.send(events.UnitDone(job, rank))
    world.advance(1000)
    assert (job.state, job.ended) == ("timeout", 120)
