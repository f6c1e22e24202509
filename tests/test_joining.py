"""Who gets in over the network, and what a wrong message does."""

import json
import os
import random
import shutil
import signal
import socket
from contextlib import contextmanager

import msgspec
import psutil
import pytest
import zmq
from harness import PATIENCE, alive, kill, until

from supple.protocol import calls, frames, wire
from supple.protocol.channel import HEADER, VERSION, ProtocolError
from supple.protocol.hardware import Domain, Gpu, Hardware
from supple.protocol.keys import read_join_file
from supple.protocol.orders import Enforced, Hangup, Health, Hello, Output, Report, Request

pytestmark = pytest.mark.hosts


def copy_of(site, name="copy.json", **changes):
    path = site.work / name
    path.write_text(json.dumps(json.loads((site.home / "join.json").read_text()) | changes))
    path.chmod(0o600)
    return path


@contextmanager
def impostor(site):
    """A connection that has the right keys, and says what the test likes."""
    join = read_join_file(site.home / "join.json")
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        sock.curve_publickey, sock.curve_secretkey = join.agents.public.encode(), join.agents.secret.encode()
        sock.curve_serverkey, sock.rcvtimeo, sock.linger = join.controller.encode(), PATIENCE * 1000, 0
        sock.connect(f"tcp://{join.host}:{join.port}")
        yield sock


def framed(message):
    return bytes([wire.VERSION]) + msgspec.msgpack.encode(message)


def hello(name="stranger", cpus=1, **changes):
    hardware = Hardware(cpus, 1000, [Gpu("GPU-1", "t4", 0)], [Domain(0, 0, [[0]], 1000)], ["x86_64"])
    return msgspec.structs.replace(Hello(name, hardware, 1, "a b c", 1.0, [], True, True, "", 1e9, None), **changes)


def knock(ticket, *news):
    return frames.Up([(ticket, frames.packed(each)) for each in news], knock=frames.Knock(None, False))


@pytest.fixture
def busy(listening):
    """A joined node with a job, which whatever the test does must not harm."""
    agent = listening.join("far")
    id, program = listening.start("-w far")
    controller = listening.controller()
    yield listening
    listening.run("run", "-w", "far", "--", "true")
    assert (listening.controller(), listening.agent("far")) == (controller, agent.pid)
    assert (program("1"), listening.show(id)["state"], listening.json("status")["problem"]) == (1, "running", "")


def test_the_join_file_is_a_secret_and_nothing_crosses_in_the_clear(listening):
    site, join = listening, read_join_file(listening.home / "join.json")
    assert site.out("join-file") == f"{site.home}/join.json\n"
    assert {(site.home / name).stat().st_mode & 0o777 for name in ("join.json", "keys.json")} == {0o600}
    site.env["TOKEN"], seen = os.urandom(16).hex(), bytearray()
    with socket.create_server(("127.0.0.1", 0)) as tap:
        site.start_agent("far", file=copy_of(site, port=tap.getsockname()[1]))
        with tap.accept()[0] as near, socket.create_connection((join.host, join.port)) as far:
            run = site.spawn("run", "--", "printenv", "TOKEN")
            while run.poll() is None:
                for source in zmq.select([near, far], [], [], 0.05)[0]:
                    source, target = (near, far) if source == near.fileno() else (far, near)
                    seen += (data := source.recv(1 << 16))
                    target.sendall(data)
    assert run.communicate()[0].strip() == site.env["TOKEN"]
    assert (len(seen) > 1000, site.env["TOKEN"].encode() in seen) == (True, False)


def test_a_wrong_key_is_refused_with_a_line_in_both_logs(busy):
    agent = busy.start_agent("thief", file=copy_of(busy, agents=msgspec.to_builtins(wire.new_key_pair())))
    assert (agent.wait(PATIENCE), "the key is not valid" in agent.log.read_text()) == (1, True)
    assert "refused an agent at 127.0.0.1: its key is not that of a valid join file" in busy.log()
    assert list(busy.nodes()) == ["far"]


def test_the_join_file_of_another_cluster_is_refused(busy):
    agent = busy.start_agent("lost", file=copy_of(busy, controller=wire.new_key_pair().public))
    until(lambda: "did not finish a handshake with this cluster's keys" in busy.log())
    until(lambda: "the join file of another cluster" in agent.log.read_text())
    assert list(busy.nodes()) == ["far"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (lambda: b"\x01" + framed(knock(1, hello()))[1:], "speaks protocol 1 and this one 2"),
        (lambda: framed(knock(1, hello()))[:-20], "could not be read: Input data was truncated"),
        (lambda: b"", "could not be read"),
        (lambda: bytes([wire.VERSION]) + bytes(wire.MAX_FRAME_BYTES), "is over the limit"),
        (lambda: framed({"type": "Up", "news": [[1, 0]]})[:-1] + b"\x91" * 100_000, "could not be read"),
        (lambda: framed(knock(1, hello("../etc"))), "could not be read: Expected `str` matching regex"),
    ],
    ids=["older", "truncated", "empty", "oversized", "nested", "name"],
)
def test_a_wrong_message_is_refused_with_a_log_line(busy, message, reason):
    with impostor(busy) as sock:
        sock.send(message())
        until(lambda: reason.encode() in sock.recv())
    assert reason in busy.log()
    assert list(busy.nodes()) == ["far"]


@pytest.mark.parametrize("sent", ["text", "huge"])
def test_a_stranger_s_bytes_are_refused_with_a_log_line(busy, sent):
    join = read_join_file(busy.home / "join.json")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    with socket.create_connection((join.host, join.port), PATIENCE) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n" if sent == "text" else greeting + b"\x06" + (1 << 40).to_bytes(8))
        until(lambda: "refused a connection" in busy.log())


def test_a_message_too_long_to_read_at_all_closes_its_link_with_a_log_line(busy):
    with impostor(busy) as sock:
        sock.send(framed(knock(1, hello(cpus=0))))
        sock.recv()
        sock.send(bytes(wire.MAX_READ_BYTES + 1))
        until(lambda: "the link from 127.0.0.1 has closed" in busy.log())


def test_a_node_cannot_report_on_another_s_launch(busy):
    with impostor(busy) as sock:
        sock.send(framed(knock(1, hello(cpus=0), Report((1, 1), ended=1e9, exit_code=0))))
        until(lambda: b"Forget" in sock.recv())


def samples():
    spec = calls.Spec(1, 2, 2, (1, 2), 2, 1, 0, 1, 0, 1, 2, 2, ("s0", "s1"), ("far",), 60.0, "restart", grace=1.0)
    program = calls.Program(b"n", [b"true"], b"/", b"/dev/null", signal=2, umask=7, tasks=1, mail_types=("END",))
    call = calls.Submit(b"t", spec, program, b"A=1", indices=[(0, 3, 1)], throttle=1, dependencies=[("after", "1")])
    report = Report((99, 1), 1e9, 1e9, 0, error="e")
    news = [hello(reports=[report]), report, Output((99, 1), 1, 1, b"x"), Health("h"), Enforced(["cpus"]), Hangup(1)]
    asked = [
        call,
        calls.Show("2"),
        calls.Why("2"),
        calls.Resize("2", 1, False),
        calls.Hold("2", True),
        calls.ListJobs(0, True),
        calls.Read("2", b"t", [((2, 1), 1)]),
    ]
    return news + [Request(1, "", msgspec.msgpack.encode(each)) for each in asked], asked


def mutated(rng, data):
    """Either its bytes, or one value inside it, which gets further."""
    if rng.random() < 0.5:
        return msgspec.msgpack.encode(altered(rng, msgspec.msgpack.decode(data)))
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) or 1)
        data[at : at + rng.choice([0, 1, 1, 8, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def altered(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = altered(rng, value[key])
        return value
    numbers = [0, -1, 1, 7, 2**31, 2**63, 2**64 - 1, -(2**63), float("nan"), float("inf"), 1e300]
    others = [None, "", "\0\x1b", "x" * 999, b"", b"\xff\0", [], [[]], {}, True]
    return rng.choice(numbers if isinstance(value, int | float) else others)


@pytest.mark.parametrize("seed", range(4))
def test_the_decoder_refuses_whatever_it_cannot_read(seed):
    rng, refused = random.Random(seed), 0
    up = frames.Up([(1, frames.packed(each)) for each in samples()[0]], [2], frames.Knock(None, True), 1.0)
    down = [frames.Shape(), frames.Blob(b"d", b"x"), frames.Delivery({1: frames.NOTHING}), frames.Renew(1.0)]
    for _ in range(10_000):
        message, decoder = rng.choice([(up, frames.UPS), (down, frames.DOWNS)])
        try:
            read = wire.unpacked(bytes([wire.VERSION]) + mutated(rng, framed(message)[1:]), decoder)
        except ProtocolError:
            refused += 1
        else:
            assert type(read) is type(message)
    assert 1000 < refused < 9900


@pytest.mark.parametrize("seed", range(2))
def test_mutated_messages_and_calls_harm_nothing(busy, seed):
    rng, (news, asked) = random.Random(seed), samples()
    with impostor(busy) as sock:
        for ticket in range(1500):
            item = msgspec.Raw(mutated(rng, msgspec.msgpack.encode(rng.choice(news))))
            try:
                msgspec.msgpack.decode(item, type=msgspec.Raw)  # or the whole link would be refused
            except ValueError:
                continue
            frame = knock(ticket, hello(f"s{ticket % 5}", cpus=4, attempt=float(ticket)))
            frame.news.append((ticket, item))
            sock.send(framed(frame))
        sock.send(framed(frames.Up(beat=1.0)))
        until(lambda: b"Renew" in sock.recv())
    for _ in range(1500):
        with socket.socket(socket.AF_UNIX) as sock:
            body = mutated(rng, msgspec.msgpack.encode(rng.choice([*asked, *asked[:1] * 9])))
            sock.connect(busy.api.home.address().socket)
            sock.sendall(HEADER.pack(VERSION, len(body)) + body)
            sock.shutdown(socket.SHUT_WR)
            assert b"hit a bug" not in sock.makefile("rb").read(), body
    busy.run("queue", "--all")
    busy.run("nodes", "--tree")
    assert busy.log().count("refused") <= 90


def test_rotation_shuts_out_the_old_file_and_loses_no_job(listening):
    site = listening.up(nodes=0, fanout=1)
    old = copy_of(site, "old.json")
    files = [copy_of(site, f"{name}.json") for name in "ab"]
    agents = [site.join(file.stem, file=file) for file in files]
    id, program = site.start("-w b")
    assert "copied over" in site.run("join-file", "--rotate")[1]
    until(lambda: all("the key is not valid" in agent.log.read_text() for agent in agents))
    assert site.start_agent("thief", file=old).wait(PATIENCE) == 1
    assert {node.state for node in site.nodes().values()} == {"down"}
    for file in files:
        shutil.copy(site.home / "join.json", file)
    program.exit(4)
    assert site.wait(id)["exit_code"] == 4


def test_old_join_files_can_be_kept_valid_until_all_are_replaced(listening):
    site = listening.up(nodes=0, fanout=1)
    old = copy_of(site, "old.json")
    site.run("join-file", "--rotate", "--keep-old")
    site.run("up", "--restart")
    site.join("renewed")
    site.join("behind", file=old)
    assert site.nodes()["behind"].relay == "renewed"
    site.run("join-file", "--revoke-old")
    until(lambda: site.nodes()["behind"].state == "down")
    assert site.nodes()["renewed"].state == "idle"


@pytest.mark.parametrize(
    ("text", "mode", "message"),
    [(None, 0o640, "chmod 600"), ("{}", 0o600, "not a join file"), ("\udcff", 0o600, "not a join file")],
)
def test_a_join_file_that_is_open_to_others_or_is_none_is_refused(listening, text, mode, message):
    path = copy_of(listening)
    if text:
        path.write_text(text, errors="surrogateescape")
    path.chmod(mode)
    assert message in listening.error("agent", "--join", path)


def test_there_is_no_join_file_unless_the_cluster_listens(cluster):
    assert "supple up --listen" in cluster.error("join-file")
    assert not psutil.Process(cluster.controller()).net_connections("inet")


def test_a_name_is_taken_only_once(listening):
    site = listening.up(nodes=1)
    first = site.join("far")
    assert site.start_agent("far").wait(PATIENCE) == 1
    assert "already runs here" in first.log.read_text()
    for name in ("n1", "far"):
        twin = site.start_agent(name, env={"SUPPLE_HOME": str(site.work / "other")})
        assert twin.wait(PATIENCE) == 1
        assert f"already has a node named {name}" in twin.log.read_text()
    site.note_runtimes(site.work / "other")
    assert site.agent("far") == first.pid
    site.join("n2")
    (site.work / "rack.toml").write_text("[rack.far]")
    for options in ("--nodes 2", "--config rack.toml"):
        assert "has joined from another machine" in site.error("up", *options.split())
    site.start("-w far")
    assert "join files cannot change" in site.error("up", "--listen", "localhost:0", status=1)
    assert {node.state for node in site.nodes().values()} == {"idle", "mixed"}


def test_a_joined_node_outlasts_down_and_is_forgotten_only_on_request(listening):
    site = listening
    agent = site.join("far")
    assert "is up" in site.error("remove", "far")
    site.run("down")
    site.run("up")
    site.run("run", "-w", "far", "--", "true")
    agent.terminate()
    assert agent.wait(PATIENCE) == 0
    site.run("up", "--restart")
    assert site.nodes()["far"].state == "down"
    site.run("remove", "far")
    assert not site.nodes()


def test_the_daemons_are_replaced_while_jobs_run(listening):
    site = listening.up(nodes=1)
    agent = site.join("far")
    jobs = [site.start(f"-w {name}") for name in ("n1", "far")]
    run = site.spawn("run", "-w", "far", "--", *site.puppet)
    talker, before = site.arrival(), (site.controller(), site.agent())
    agent.send_signal(signal.SIGINT)
    agent.wait(PATIENCE)
    talker("print('meanwhile', flush=True)")
    site.run("up", "--restart")
    site.join("far")
    assert not any(map(alive, before))
    talker.exit()
    assert run.communicate(timeout=PATIENCE)[0] == "meanwhile\n"
    for id, program in jobs:
        assert program("me().resize(1)") == 1
        program.exit(9)
        assert (site.wait(id)["exit_code"], site.show(id)["restarts"]) == (9, 0)


def test_a_command_says_so_when_its_machine_s_agent_is_gone_and_starts_no_cluster(listening):
    agent = listening.join("far")
    listening.env["SUPPLE_HOME"] = str(agent.home)
    assert listening.out("run", "--", "printenv", "SLURMD_NODENAME") == "far\n"
    assert "on the controller's machine" in listening.error("join-file", "--rotate", status=1)
    assert "has joined a cluster" in listening.error("up", status=1)
    kill(listening.controller())
    until(lambda: "agent has no link to the controller: nothing answers" in listening.error("queue", status=1))
    agent.terminate()
    agent.wait(PATIENCE)
    for command in ("queue", "submit -- true"):
        assert "agent has stopped" in listening.error(*command.split(), status=1)
    assert not (agent.home / "state.db").exists()


def test_a_node_s_clock_may_be_wrong(listening):
    (listening.work / "sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() - 7200")
    listening.join("far", env={"PYTHONPATH": str(listening.work)})
    id, program = listening.start("-t 60")
    until(lambda: listening.show(id)["billed_cpu_s"] > 0.05)
    program.exit()
    job = listening.wait(id)
    assert (job["state"], job["submitted"] <= job["started"] < job["ended"]) == ("completed", True)
