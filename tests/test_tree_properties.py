"""The real code of the tree, on a virtual clock and a network that delays, stalls and breaks links at random."""

import random
from collections import deque
from types import SimpleNamespace

import msgspec
import pytest

from supple.agent import uplink
from supple.protocol import frames
from supple.protocol.branch import Branch
from supple.protocol.orders import Enforced, Files, Health, Launch, Needs, Rules, Stop
from supple.protocol.settings import Hooks

LEASE = 20.0
STEP = 0.1
RULES = frames.packed([Rules(60.0, LEASE, False, False, False, Hooks())])


class End:
    """One end of a link. What is sent arrives in order, and late or never if either host is stalled."""

    def __init__(self, host, decoder):
        self.host, self.decoder, self.inbox, self.other, self.open = host, decoder, deque(), None, True

    def put(self, message):
        if self.open:
            self.other.inbox.append(self.other.decoder.decode(msgspec.msgpack.encode(message)))

    def close(self):
        if self.open:
            self.open = False
            self.other.inbox.append(None)


class Host:
    distant = True

    def __init__(self, world, name):
        self.world, self.name, self.ends, self.stalled = world, name, [], False
        self.endpoint = frames.Endpoint(name, name, 1, "")

    def send(self, link, message):
        link.put(message)

    def close(self, link):
        link.close()

    def arrivals(self):
        self.ends = [end for end in self.ends if end.open]
        for end in list(self.ends):
            while end.inbox and end.open and not end.other.host.stalled and self.world.rng.random() < 0.8:
                message = end.inbox.popleft()
                yield end, message
                end.open &= message is not None


class Agent(Host):
    """It stands for the agent's hub, way, lease and owner at once."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.lease_end, self.attempts, self.got = 0.0, 0, []
        self.uplink = uplink.Uplink(self, self, self, self, LEASE)

    def dial(self, relay):
        near, far = End(self, frames.DOWNS), End(self.world.hosts[relay.name if relay else "root"], frames.UPS)
        near.other, far.other = far, near
        self.ends.append(near)
        far.host.ends.append(far)
        return near

    def admit(self, keys):
        return ()

    def left(self):
        return self.lease_end - self.world.now

    def set(self, clock, end):
        self.lease_end = end

    def greet(self, parent):
        self.attempts += 1
        return [Enforced([self.name, str(self.attempts)])]

    def obey(self, order, launch, blobs):
        if launch:
            self.got.append(blobs[launch.script])
            self.uplink.tell(Health(self.name))

    def detached(self, problem, refused):
        pass

    def turn(self):
        for end, message in self.arrivals():
            self.uplink.hear(end, message, self.world.now)
        self.uplink.tend(self.world.now)


class Root(Host):
    """As the controller keeps its nodes: up by the ticket of their latest greeting, and silent since it has gone."""

    def __init__(self, world, fanout):
        super().__init__(world, "root")
        self.fanout, self.answers = fanout, []
        self.restart()

    def restart(self):
        for end in self.ends:
            end.close()
        self.branch = Branch(self, lambda: LEASE)
        self.branch.shape = frames.Shape(self.fanout, 1.0)
        self.tickets, self.attempts, self.silent_since, self.started = {}, {}, {}, self.world.now

    def turn(self):
        branch, now = self.branch, self.world.now
        for end, message in self.arrivals():
            branch.hear(end, message, now)
        branch.expire(now)
        for ticket, raw in branch.news:
            news = msgspec.msgpack.decode(raw, type=Enforced | Health)
            if isinstance(news, Health):
                self.answers.append(news.problem)
            elif int(news.controls[1]) > self.attempts.get(name := news.controls[0], 0):
                self.tickets[name], self.attempts[name] = ticket, int(news.controls[1])
                branch.deliver(frames.Delivery({ticket: RULES}), {})
        for name in [name for name, ticket in self.tickets.items() if ticket in branch.gone]:
            self.silent_since[name] = now
            del self.tickets[name]
        branch.news, branch.gone = [], []
        branch.flush()

    def launch(self, script):
        digest = script[:8]
        common = Launch(
            1,
            "",
            [],
            digest,
            b"",
            b"",
            b"",
            0,
            b"",
            0,
            Needs(1, 0, 0, 0),
            0,
            *[False] * 3,
            0,
            0,
            False,
            Files(b"", b"", []),
        )
        orders = dict.fromkeys(self.tickets.values(), frames.packed([Stop((1, 1), 0, 0)]))
        self.branch.deliver(frames.Delivery(orders, frames.packed(common), [digest], True), {digest: script})


class World:
    def __init__(self, seed, monkeypatch):
        self.rng, self.now = random.Random(seed), 1.0
        clock = SimpleNamespace(CLOCK_BOOTTIME=0, clock_gettime=lambda _: self.now)
        monkeypatch.setattr(uplink, "time", clock)
        monkeypatch.setattr(uplink, "random", self.rng)
        self.root = Root(self, self.rng.randint(1, 3))
        self.agents = [Agent(self, f"n{number}") for number in range(self.rng.randint(2, 12))]
        self.hosts = {host.name: host for host in (self.root, *self.agents)}

    def step(self):
        self.now += STEP
        for host in self.hosts.values():
            if not (host.stalled and self.rng.random() < 0.5):  # it may be cut off, or not be running at all
                host.turn()
        for agent in self.agents:
            if agent.name not in self.root.tickets:
                since = self.root.silent_since.get(agent.name, self.root.started)
                assert agent.lease_end <= since + LEASE + 1e-6, f"{agent.name} could run beside its replacement"

    def upset(self):
        host, chance = self.rng.choice(list(self.hosts.values())), self.rng.random()
        if chance < 0.04:
            host.stalled = not host.stalled
        elif chance < 0.08 and host.ends:
            end = self.rng.choice(host.ends)
            end.inbox.append(None)
        elif chance < 0.083:
            self.root.restart()
        elif chance < 0.2:
            self.root.launch(b"%08d" % self.rng.randrange(100) * 10)


@pytest.mark.parametrize("seed", range(60))
def test_no_lease_outlasts_the_controller_s_and_the_tree_mends_when_the_faults_stop(seed, monkeypatch):
    world = World(seed, monkeypatch)
    for _ in range(1000):
        world.upset()
        world.step()
    for host in world.hosts.values():
        host.stalled = False
    for _ in range(600):
        world.step()
    world.root.answers.clear()
    world.root.launch(b"the last one")
    for _ in range(100):
        world.step()
    assert sorted(world.root.answers) == sorted(agent.name for agent in world.agents)
    assert all(agent.got[-1] == b"the last one" and agent.left() > 0 for agent in world.agents)
