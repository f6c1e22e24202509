"""The core and its policy on a virtual clock, with the invariants recomputed after every event."""

import tomllib
from collections import Counter
from math import inf

from supple.core import events
from supple.core.core import Core
from supple.core.job import PENDING, RUNNING
from supple.core.queue import Sieve
from supple.core.request import request_for
from supple.core.state import State
from supple.core.usage import Usage
from supple.formats.options import from_arguments
from supple.formats.shape import build_request
from supple.formats.terms import read_terms
from supple.policy.presets import build


def request(options):
    return request_for(build_request(from_arguments(options.split())[0])[0])


class World:
    def __init__(self, nodes=1, cpus=4, memory=1000, gpus=0, policy="adaptive", terms=""):
        """`policy` is a name or a planner, and `terms` the text of a cluster file."""
        self.terms = read_terms(tomllib.loads(terms) | ({"policy": policy} if isinstance(policy, str) else {}))
        self.policy = build(self.terms) if isinstance(policy, str) else policy
        self.state = State()
        self.state.usage = Usage(self.terms)
        self.core = Core(self.state, self.policy)
        self.now = 0.0
        self._sizes = {}
        for number in range(1, nodes + 1):
            self.send(events.NodeUp(f"n{number}", cpus, memory, [f"g{number}{gpu}" for gpu in range(gpus)]))

    @property
    def running(self):
        return [job for job in self.state.jobs.values() if job.run]

    def send(self, event):
        effects = self.core.handle(event, self.now)
        check_invariants(self.state)
        if not isinstance(event, events.NodeEvent):
            _check_totals(self.state.machine)
        for effect in effects:
            if isinstance(effect, events.Start | events.Resize):
                _check_new_units(effect.job, self._sizes.get(effect.job, 0) * isinstance(effect, events.Resize))
        self._sizes = {job: size(job) for job in self.running}
        return effects

    def equip(self, name, features="", lost="", gpu_types="", near_cpus=0, fault=""):
        """Lists are given as words. `lost` features are those that do not work now."""
        working, node = frozenset(features.split()), self.state.machine.nodes[name]
        self.send(events.Equip(node, working, working.union(lost.split()), gpu_types.split(), near_cpus, fault))

    def request(self, options, user="ann"):
        return request_for(self.terms.applied(request(options).spec, user))

    def submit(self, options, user="ann", **fields):
        """Submit, and let the cluster come to rest."""
        job = self.send(events.Submit(self.request(options, user), user, **fields))[0].job
        self.rest()
        return job

    def finish(self, job, exit_code=0):
        self.send(events.Exited(job, exit_code))
        self.send(events.Ended(job, self.now))
        self.rest()

    def advance(self, seconds):
        """Pass the time, with a pass whenever the core wants one."""
        end = self.now + seconds
        while (due := self.core.next_pass(self.now)) <= end:
            self.now = due
            self.rest()
        self.now = end

    def rest(self):
        """Schedule until nothing more happens, with jobs that obey at once."""
        for _ in range(1000):
            for job in self.running:
                self._obey(job)
            if self.core.next_pass(self.now) > self.now:
                return
            self.send(events.Schedule())
        raise AssertionError("the scheduler never comes to rest")

    def _obey(self, job):
        if job.run.ending:
            self.send(events.Ended(job, self.now))
            return
        if job.run.notice:
            self.send(events.Settled(job))
        if job.run.clock_since == inf:
            self.send(events.Began(job, self.now))


def size(job):
    return job.run.allocation.size if job.run else 0


def sizes(job):
    return [size for _, size, _ in job.sizes]


def check_invariants(state):
    jobs = list(state.jobs.values())
    running = [job for job in jobs if job.run]
    assert list(state.jobs) == sorted(state.jobs)
    assert all(job.ended is None and job.number < state.next_number for job in jobs)
    assert set(state.timeline.times) == set(running) >= set(state.expiries.times) | set(state.flexible)
    assert set(state.unsettled) == {job for job in running if job.run.notice or job.run.asked}
    above = {job for job in running if job.request.malleable and size(job) > job.request.smallest}
    assert above | set(state.unsettled) <= set(state.giving) <= set(state.flexible)
    times = state.timeline.times
    assert [times[job] for job in state.timeline.jobs] == state.timeline.sorted_times == sorted(times.values())
    assert list(state.queue.walk(Sieve())) == sorted((job for job in jobs if job.eligible), key=lambda job: job.turn)
    assert state.queue.length == sum(job.queued for job in jobs)
    assert state.pending == sum(job.waiting for job in jobs)
    _check_machine(state.machine, running)
    _check_usage(state.usage, jobs)
    for job in jobs:
        assert all(other.meets(kind) is None for kind, other in job.dependencies or ())
        if job.array:
            _check_array(job, jobs)
        elif job.run:
            _check_run(job)
        else:
            assert job.state == PENDING


def _check_machine(machine, running):
    for node in machine.nodes.values():
        here = [(job, job.run.allocation.held[node]) for job in running if node in job.run.allocation.held]
        cpus = sum(job.request.cpus * units for job, units in here)
        memory = sum(job.request.memory * units + job.request.node_memory for job, units in here)
        assert 0 <= node.free.cpus == node.total.cpus - cpus
        assert 0 <= node.free.memory == node.total.memory - memory
        taken = []
        for job, units in here:
            gpus = job.run.allocation.gpus_on(node, 0, 10**9)
            assert len(gpus) == job.request.gpus * units + job.request.node_gpus
            taken += gpus
        assert sorted(taken + node.free_gpus) == sorted(node.gpus)
        assert node.free.gpus == len(node.free_gpus)
        if len(set(node.gpu_types)) > 1:
            assert Counter(node.free.by_type) == Counter(gpu_types(node, node.free_gpus))
            assert node.total.by_type == Counter(node.gpu_types)
        else:
            assert node.free.by_type is node.total.by_type is None


def gpu_types(node, gpus):
    return [node.gpu_types[node.gpus.index(gpu)] for gpu in gpus]


def _check_totals(machine):
    usable = [node for node in machine.nodes.values() if node.usable]
    assert set(machine.open) == {node for node in usable if node.free.cpus}
    assert machine.free_gpus == sum(node.free.gpus for node in usable)
    assert machine.free_cpus == sum(node.free.cpus for node in usable)


def _check_usage(usage, jobs):
    bills, time = [job.bill for job in jobs if job.bill], usage.root.since
    assert all(bool(job.run) == bool(job.bill and job.bill.firm_cpus) for job in jobs)
    assert abs(usage.root.rate - sum(bill.rate for bill in bills)) < 1e-6
    assert abs(usage.root.accrued - sum(bill.amount(time) for bill in bills)) < 1e-3
    assert abs(usage.root.totals.billed - sum(holder.totals.billed for holder in usage.holders.values())) < 1e-3


def _check_run(job):
    run, asked, allocation = job.run, job.request, job.run.allocation
    assert job.state == RUNNING
    assert not job.dependencies
    assert allocation.held == Counter(allocation.ranks(allocation.size).values())
    assert 1 <= run.target <= allocation.size == job.sizes[-1][1] <= asked.largest
    if run.growable and asked.smallest < asked.largest:
        assert asked.at_most(run.target) == run.target
    assert len(allocation.held) <= asked.max_nodes
    for node, units in allocation.held.items():
        assert units <= asked.units_per_node
        assert node.name not in asked.exclude
        assert node.name in (asked.only or [node.name])


def _check_new_units(job, old_size):
    """A node may change under a running job, so this holds only at the moment when it is given."""
    asked, allocation = job.request, job.run.allocation
    for rank, node in list(allocation.ranks(allocation.size).items())[old_size:]:
        assert node.up
        assert not node.fault
        assert asked.constraint is None or asked.constraint.met_by(node.features)
        gpus = allocation.gpus_on(node, rank, rank + 1)
        assert not asked.gpu_type or set(gpu_types(node, gpus)) == {asked.gpu_type}
        if asked.near:
            assert allocation.held[node] * asked.cpus <= node.near_cpus * len(allocation.gpus_on(node, 0, 10**9))


def _check_array(job, jobs):
    array = job.array
    tasks = [task for task in jobs if task.parent is job]
    assert array.active == {task.index: task for task in tasks}
    assert array.running == sum(task.run is not None for task in tasks) <= (array.throttle or inf)
    assert array.total == array.waiting + len(tasks) + sum(array.outcomes.values())
    assert array.waiting in (0, sum(map(len, array.unsplit)))
