"""Times each pass of the default policy on a large, full machine with a deep queue. See docs/performance.md."""

import argparse
import gc
import random
import time
from statistics import median

from supple.core import events
from supple.core.core import Core
from supple.core.machine import Node
from supple.core.request import request_for
from supple.core.terms import Terms
from supple.core.timeline import Timeline
from supple.formats.options import from_arguments
from supple.formats.shape import build_request
from supple.policy.presets import build

CPUS, MEMORY, USERS = 64, 256 * 1024, 1000
MINUTES = (10, 30, 60, 120, 240, 480, 720, 1440, 2880)


def any_cpus(rng, elastic):
    size = 2 ** rng.randint(0, 10) * rng.choice((1, 1, 3))
    return f"-n {max(size // 4, 1)}-{size * 2} --prefer {size} --elastic=restart" if elastic else f"-n {size}"


def with_needs(rng, elastic):
    nodes, roll = 2 ** rng.randint(0, 4), rng.random()
    span = f"{nodes}-{nodes * 4} --elastic=restart" if elastic else nodes
    if roll < 0.4:
        return f"-N {span} --ntasks-per-node {CPUS}"
    if roll < 0.5:
        return f"-N {span} -c 16 --gpus-per-node {rng.choice((1, 2, 4))}"
    return (
        f"{any_cpus(rng, elastic)} --mem-per-cpu {rng.choice((1, 2, 4, 8))}G" if roll < 0.8 else any_cpus(rng, elastic)
    )


class Cluster:
    """Jobs that obey at once, and a queue that stays as deep as it began."""

    def __init__(self, nodes, shape, elastic):
        self.rng, self.shape, self.elastic = random.Random(1), shape, elastic
        policy = build(Terms())
        self.core = Core(policy.new_state(), policy)
        self.state, self.agenda, self.now = self.core.state, Timeline(), 0.0
        for number in range(nodes):
            node = Node(f"n{number}", CPUS, MEMORY, list("0123") if number % 10 == 0 else [])
            self.state.machine.nodes[node.name], node.up = node, number % 1000 != 999
        self.state.machine.refresh()

    def submit(self):
        rng = self.rng
        options = f"{self.shape(rng, rng.random() < self.elastic)} -t {rng.choice(MINUTES)}"
        request = request_for(build_request(from_arguments(options.split())[0])[0])
        self.core.handle(events.Submit(request, f"user{int(USERS ** rng.random())}"), self.now)

    def schedule(self):
        """Returns the seconds that the pass took, with the commit of its plan."""
        began = time.perf_counter()
        effects = self.core.handle(events.Schedule(), self.now)
        seconds = time.perf_counter() - began
        for effect in effects:
            job = effect.job
            if isinstance(effect, events.Start):
                self.agenda.set(job, self.now + job.request.limit * self.rng.random() ** 3 + 1)
            if job.run and job.run.notice:
                self.core.handle(events.Settled(job), self.now)
            if job.run:
                self.core.handle(events.Began(job, self.now), self.now)
        return seconds

    def step(self):
        if self.agenda.first <= self.core.next_pass(self.now):
            job, self.now = self.agenda.jobs[0], self.agenda.first
            self.agenda.discard(job)
            self.core.handle(events.Ended(job, self.now), self.now)
            self.submit()
        else:
            self.now = self.core.next_pass(self.now)
        return self.schedule()


def measure(nodes, pending, shape, elastic, passes):
    cluster = Cluster(nodes, shape, elastic)
    while cluster.state.queue.length < pending:
        for _ in range(max(pending // 100, 1)):
            cluster.submit()
        cluster.schedule()
    seconds = sorted([cluster.step() for _ in range(2 * passes)][passes:])
    state = cluster.state
    print(
        f"{shape.__name__:10} {elastic:7.0%} {state.running:8,} {len(state.queue.lanes):8,} "
        f"{1 - state.machine.free_cpus / state.machine.cpus:7.1%} {median(seconds) * 1000:8.2f} "
        f"{seconds[len(seconds) * 99 // 100] * 1000:8.2f} {seconds[-1] * 1000:8.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--pending", type=int, default=100_000)
    parser.add_argument("--passes", type=int, default=2000, help="that are timed, after as many that are not")
    given = parser.parse_args()
    gc.disable()
    print(
        f"{'jobs':10} {'elastic':>7} {'running':>8} {'kinds':>8} {'in use':>7} {'median':>8} {'99%':>8} {'most ms':>8}"
    )
    for shape in (any_cpus, with_needs):
        for elastic in (0.0, 0.5):
            measure(given.nodes, given.pending, shape, elastic, given.passes)


if __name__ == "__main__":
    main()
