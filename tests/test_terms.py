"""What a site's terms do to the schedule, case by case, on a virtual clock."""

import random
from math import inf

import pytest
from world import World, size, sizes

from supple import UsageError
from supple.core import events
from supple.core.job import Array
from supple.core.queue import Sieve

DAY = 86400
CLASSES = """
[classes]
low = { requeue = true }
normal = { default = true, level = 0.2 }
high = { level = 0.6 }
urgent = { level = 1, preempts = true, price = 3 }
"""


def first_to_start(world, *jobs):
    """Of jobs that wait for a machine of one CPU."""
    world.finish(world.running[0])
    (started,) = [job for job in jobs if job.run]
    return started


@pytest.mark.parametrize("policy", ["priority", "adaptive"])
def test_a_higher_class_goes_first(policy):
    world = World(cpus=1, policy=policy, terms=CLASSES)
    world.submit("")
    normal, high = world.submit("-t 1"), world.submit("-q high -t 600")
    assert first_to_start(world, normal, high) is high


@pytest.mark.parametrize("seed", range(20))
def test_a_job_that_is_a_week_older_always_ranks_higher(seed):
    rng = random.Random(seed)
    world = World(cpus=8, policy="priority", terms=CLASSES.replace(", preempts = true", ""))
    world.submit("-n 8", "hog")
    for _ in range(30):
        world.advance(rng.uniform(0, DAY))
        shape = rng.choice([f"-n {rng.randint(1, 8)}", "-n 1-8 --elastic=workers", "--mem 900"])
        world.submit(f"{shape} -t {rng.randint(1, 9999)} -q {rng.choice(['low', 'urgent'])}", rng.choice(["hog", "a"]))
    line = list(world.policy.order.line(world.state, world.now, Sieve()))
    assert line != sorted(line, key=lambda job: job.submitted)
    assert all(job.submitted - later.submitted < 7 * DAY for at, job in enumerate(line) for later in line[at:])


def test_fair_share_is_a_half_for_whoever_has_used_just_their_share():
    world = World(terms="[users]\nann.shares = 3\nbob.shares = 1")
    world.submit("-n 3 -t 10", "ann")
    world.submit("-n 1 -t 10", "bob")
    world.advance(9000)
    usage = world.state.usage
    assert [usage.fair_share(holder, world.now) for holder in usage.holders.values()] == pytest.approx([0.5, 0.5])


def test_a_user_shares_in_what_the_rest_of_the_account_has_used():
    terms = "[accounts]\nscience = {}\nphysics.parent = 'science'\noptics.parent = 'science'\narts = {}"
    world = World(cpus=1, terms=terms)
    world.submit("-A physics", "ann")
    world.advance(100)
    colleague, neighbour, stranger = (
        world.submit(f"-A {account}", user) for account, user in (("physics", "bob"), ("optics", "cy"), ("arts", "di"))
    )
    assert first_to_start(world, colleague, neighbour, stranger) is stranger
    assert first_to_start(world, colleague, neighbour) is neighbour


def test_accounts_that_always_have_work_get_the_machine_by_their_shares():
    world = World(terms="[accounts]\nbig.shares = 3\nsmall.shares = 1")
    for account in ("small", "big"):
        world.submit(f"-A {account} -t 10", array=Array([range(1000)], 0))
    world.advance(100 * 600)
    billed = {account: holder.totals.billed for (account, _), holder in world.state.usage.holders.items()}
    assert billed["big"] / billed["small"] == pytest.approx(3, rel=0.05)


def test_by_default_one_users_flood_does_not_bury_another_user():
    world = World(cpus=1)
    world.submit("-t 10", "ann", array=Array([range(1000)], 0))
    world.advance(3000)
    other = world.submit("-t 10", "bob")
    world.advance(1200)
    assert other.started is not None


def test_old_use_fades_by_half_each_week():
    world = World()
    world.submit("-n 2 -t 1")
    world.advance(60 + 14 * DAY)
    usage = world.state.usage
    assert (usage.recent(usage.root, world.now), usage.root.totals.billed) == pytest.approx((30, 120))


@pytest.mark.parametrize("policy", ["easy", "pref", "adaptive"])
@pytest.mark.parametrize(
    ("limit", "options", "running"),
    [("max_jobs = 2", "", 2), ("max_cpus = 7", "-n 2", 3), ("max_gpus = 1", "--gpus 1", 1)],
)
def test_a_users_limit_holds_and_leaves_the_rest_to_others(policy, limit, options, running):
    world = World(cpus=16, gpus=4, policy=policy, terms=f"[limits]\n{limit}\n[users.cy]\n{limit[:-1]}100")
    world.submit(options, array=Array([range(10)], 0))
    assert len(world.running) == running
    assert world.submit(options, "bob").run
    world.finish(world.running[0])
    assert sum(job.user == "ann" for job in world.running) == running
    world.submit(options, "cy", array=Array([range(2)], 0))
    assert sum(job.user == "cy" for job in world.running) == 2


def test_a_limit_bounds_what_cannot_be_taken_back_and_no_more():
    world = World(cpus=16, terms="limits.max_cpus = 6")
    moldable, evolving = world.submit("-n 1-16", "ann"), world.submit("-n 1-16 --prefer 1 --evolving", "bob")
    world.send(events.Ask(evolving, 16, inside=True))
    world.finish(moldable)
    assert (sizes(moldable), sizes(evolving)) == ([6], [1, 6])
    assert size(world.submit("-n 1-16 --elastic=workers", "cy")) == 10


PARTITIONS = """
[partitions]
short = { nodes = "n[1-2]", max_time = "1:00:00", default = true }
long = { nodes = "n3", users = ["ann"] }
"""


def test_a_partition_gives_its_nodes_and_its_time_limit():
    world = World(nodes=3, terms=PARTITIONS)
    usual, long = world.submit("-n 1-12"), world.submit("-p long -n 1-12")
    assert (usual.hosts, usual.request.limit) == (("n1", "n2"), 3600)
    assert (long.hosts, long.request.limit) == (("n3",), inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-t 61", "the time limit is 3660 s, and partition short allows 3600 s"),
        ("-p gpu", "there is no partition 'gpu'; this cluster has short, long"),
        ("-p long", "partition long is for ann, not for user bob"),
        ("-w n3", "none of the nodes that the job may use is in partition short"),
        ("-n 7", "it needs 7 CPUs, and user bob may hold 6"),
        ("--reservation course", "there is no reservation 'course'"),
    ],
)
def test_what_the_terms_forbid_is_refused_with_the_numbers(options, message):
    with pytest.raises(UsageError, match=message):
        World(nodes=3, terms=f"limits.max_cpus = 6\n{PARTITIONS}").submit(options, "bob")


def reservation(more=""):
    return f"[reservations.course]\nstart = 1970-01-01T01:00:00Z\nend = 1970-01-01T02:00:00Z\n{more}"


@pytest.mark.parametrize("policy", ["easy", "min", "adaptive"])
def test_a_reservation_is_kept_for_its_own_jobs(policy):
    world = World(nodes=2, policy=policy, terms=reservation("nodes = 'n2'"))
    own, whole = world.submit("-n 4 -t 90 --reservation course"), world.submit("-n 8 -t 61")
    before = world.submit("-n 8 -t 60")
    world.advance(3600)
    beside = world.submit("-n 4 -t 30")
    world.advance(DAY)
    assert (before.started, own.started, beside.started, whole.started) == (0, 3600, 3600, 9000)
    assert (own.hosts, beside.hosts) == (("n2",), ("n1",))


def test_a_reservation_may_take_part_of_a_node_and_an_elastic_job_gets_that_afterwards():
    world = World(cpus=8, terms=reservation("cpus = 3"))
    elastic = world.submit("-n 1-8 --elastic=workers")
    own = world.submit("-n 3 -t 10 --reservation course")
    world.advance(DAY)
    assert own.started == 3600
    assert [change[:2] for change in elastic.sizes] == [(0, 5), (7200, 8)]


def test_preemption_shrinks_first_and_requeues_only_what_it_must():
    world = World(cpus=8, terms=CLASSES)
    older, unwilling = world.submit("-n 2 -q low"), world.submit("-n 1 -q low --no-requeue")
    world.advance(10)
    newer, elastic = world.submit("-n 2 -q low"), world.submit("-n 1-3 --elastic=workers")
    small = world.submit("-n 2 -q urgent")
    assert [size(job) for job in (small, elastic, older, newer)] == [2, 1, 2, 2]
    second = world.submit("-n 2 -q urgent")
    assert [size(job) for job in (second, older, newer, unwilling)] == [2, 2, 0, 1]
    assert (newer.state, newer.reason) == ("pending", f"preempted by job {second.id}")
    world.finish(second)
    assert sizes(newer) == [2, 0, 2]


def test_nobody_is_preempted_in_vain_or_by_a_class_that_may_not():
    world = World(terms=CLASSES)
    low, _ = world.submit("-n 2 -q low"), world.submit("-n 2")
    assert not world.submit("-n 3 -q urgent").run
    assert not world.submit("-n 2 -q high").run
    assert sizes(low) == [2]


def test_room_that_is_being_made_goes_to_the_job_that_it_is_for():
    world = World(terms=CLASSES)
    slow, quick = world.submit("-n 2 -q low"), world.submit("-n 2 -q low")
    small = world.submit("-t 0:01")
    urgent = world.send(events.Submit(world.request("-n 4 -q urgent"), "ann"))[0].job
    world.send(events.Schedule())
    world.send(events.Ended(quick, 0))
    world.send(events.Schedule())
    assert (slow.run.ending, small.run, quick.run) == ("pending", None, None)
    world.rest()
    assert size(urgent) == 4


@pytest.mark.parametrize(
    ("event", "state"), [(events.Cancel, "cancelled"), (lambda job: events.Exited(job, 0), "completed")]
)
def test_a_job_that_ends_while_it_is_being_preempted_does_not_run_again(event, state):
    world = World(terms=CLASSES)
    low = world.submit("-n 4 -q low")
    world.send(events.Submit(world.request("-q urgent"), "ann"))
    world.send(events.Schedule())
    world.send(event(low))
    world.rest()
    assert low.state == state


def asking(terms, owner="bob", limit=20):
    """Two CPUs are idle. A job of the owner's would start on them in ten minutes."""
    world = World(cpus=6, terms=terms)
    evolving = world.submit(f"-n 1-3 --prefer 1 --evolving -t {limit}", "ann")
    world.submit("-n 3 -t 10", "cy")
    waiting = world.submit("-n 4 -t 5", owner)
    world.send(events.Ask(evolving, 3, inside=True))
    world.rest()
    return world, evolving, waiting


@pytest.mark.parametrize(
    ("terms", "owner", "granted", "start"),
    [
        ("fairness.job_delay_seconds = 600", "bob", 3, 1200),
        ("fairness.job_delay_seconds = 500", "bob", 2, 600),
        ("fairness.job_delay_seconds = 0", "ann", 3, 1200),
        ("fairness = { job_delay_seconds = inf, user_delay_seconds = 500 }", "bob", 2, 600),
        ("fairness = { job_delay_seconds = inf }", "bob", 3, 1200),
        ("users.bob.undelayable = true", "bob", 2, 600),
    ],
)
def test_a_request_is_granted_as_far_as_the_bounds_on_delay_allow(terms, owner, granted, start):
    world, evolving, waiting = asking(terms, owner)
    assert size(evolving) == granted
    world.advance(DAY)
    assert waiting.started == start


def test_a_users_delays_are_recorded_on_a_grant_and_decay():
    world, _, _ = asking("fairness.job_delay_seconds = 3600", limit=70)
    assert [world.policy.fairness.user_delay("bob", now) for now in (0, 3600)] == pytest.approx([3600, 720])
    world, _, _ = asking("fairness.job_delay_seconds = 3000", limit=70)
    assert world.policy.fairness.user_delay("bob", 0) == 0


def test_the_delays_of_one_job_add_up():
    world = World(cpus=8, terms="fairness.job_delay_seconds = 900")
    first, second = (world.submit(f"-n 1-3 --prefer 1 --evolving -t {minutes}") for minutes in (20, 30))
    world.submit("-n 2 -t 10")
    world.submit("-n 6 -t 5", "bob")
    for job in (first, second):
        world.send(events.Ask(job, 3, inside=True))
        world.rest()
    assert (size(first), size(second)) == (3, 2)


@pytest.mark.parametrize("seed", range(30))
def test_with_a_bound_of_zero_no_request_delays_the_first_job_of_another_user(seed):
    def start(asks):
        rng = random.Random(seed)
        world = World(cpus=16, policy="equipartition", terms="fairness.job_delay_seconds = 0")
        jobs = [world.submit(f"-n 2-6 --prefer 2 --evolving -t {rng.randint(1, 60)}") for _ in range(5)]
        waiting = world.submit(f"-n {rng.randint(7, 16)} -t 5", "bob")
        for job in jobs:
            world.advance(rng.randint(0, 100))
            if asks and job.run:
                world.send(events.Ask(job, 6, inside=True))
        world.advance(DAY)
        return waiting.started

    assert start(True) == pytest.approx(start(False))


def test_a_job_in_a_reservation_is_not_preempted_for_one_that_could_not_use_it():
    world = World(nodes=2, terms=CLASSES + reservation("nodes = 'n2'"))
    world.submit("-n 4 -t 600")
    world.advance(3600)
    own = world.submit("-n 4 -t 30 -q low --reservation course")
    world.submit("-n 4 -t 5 -q urgent")
    assert sizes(own) == [4]


def test_elastic_jobs_in_a_reservation_come_to_rest_beside_others():
    world = World(nodes=2, terms=reservation("cpus = 2"))
    world.advance(3600)
    world.submit("-n 2 -t 1", "bob")
    world.submit("-n 1-7 --elastic=workers -t 30 --reservation course --mem 600", array=Array([range(2)], 0))
    others = [world.submit("-n 3 -t 30", "bob") for _ in range(2)]
    world.advance(60)
    assert any(job.run for job in others)
    assert all(len(job.sizes) < 8 for job in world.running)


def test_only_reservations_at_the_same_time_add_up():
    later = reservation("cpus = 3").replace("course", "later").replace("01T", "02T")
    assert World(cpus=8, terms=f"{reservation('cpus = 3')}\n{later}").submit("-n 5").run


def test_a_prediction_lets_no_job_into_a_reservation():
    world = World(policy="easy-plus-plus", terms=reservation())
    for _ in range(2):
        world.submit("-t 0:10")
        world.advance(10)
    assert not world.submit("-n 4 -t 600").run


def test_no_more_is_preempted_than_the_users_limit_can_use():
    world = World(cpus=8, terms=f"users.bob.max_jobs = 1\n{CLASSES}")
    low = [world.submit("-q low") for _ in range(8)]
    world.submit("-q urgent", "bob", array=Array([range(8)], 0))
    assert sum(len(job.sizes) > 1 for job in low) == 1


def test_a_lower_class_does_not_preempt_its_way_past_a_higher_one():
    world = World(terms=f"{CLASSES}middle = {{ level = 0.5, preempts = true }}")
    for options in ("-n 2 -t 10", "-n 2 -q low -t 10"):
        world.submit(options)
    urgent = world.submit("-n 4 -q urgent -t 1")
    world.submit("-n 2 -q middle -t 6000")
    world.advance(600)
    assert urgent.started == 600


@pytest.mark.parametrize("policy", ["easy", "adaptive"])
def test_others_wait_for_an_exclusive_job_only_while_it_waits_for_room(policy):
    world = World(cpus=8, policy=policy, terms="classes.z.exclusive = true\nusers.bob.max_jobs = 1")
    world.submit("-n 7 -t 1")
    small, _ = world.submit("-n 2 -t 1"), world.submit("-n 2 -q z -t 600", "bob")
    assert not world.submit("-t 0:01").run
    world.advance(60)
    assert small.started == 60
    world.submit("-q z", "bob")
    assert world.submit("").run


def test_a_users_small_jobs_do_not_starve_a_wide_one_under_the_limit():
    world = World(cpus=16, terms="limits.max_cpus = 4")
    world.submit("-t 5")
    wide = world.submit("-n 4 -t 5")
    world.submit("-t 10", array=Array([range(1000)], 0))
    world.advance(300)
    assert wide.started == 300


def test_jobs_that_a_limit_keeps_back_hide_nobody_from_the_bounds_on_delay():
    world = World(cpus=6, policy="equipartition", terms="users = { cy.max_jobs = 1, bob.undelayable = true }")
    evolving = world.submit("-n 1-3 --prefer 1 --evolving -t 20")
    for options in ["-n 3 -t 10"] + ["-t 1"] * 9:
        world.submit(options, "cy")
    world.submit("-n 4 -t 5", "bob")
    world.send(events.Ask(evolving, 3, inside=True))
    world.rest()
    assert size(evolving) == 2


def test_a_long_grace_is_no_way_round_a_limit():
    with pytest.raises(UsageError, match="--grace may be at most 300"):
        World(terms="limits.max_cpus = 2").submit("-n 1-4 --elastic=managed --grace 9999")
