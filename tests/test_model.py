"""The resource model: the cluster file, failures, matching, discovery, binding and the tree."""

import os
import random
import subprocess
import sys
import tomllib
from collections import Counter
from itertools import product
from types import SimpleNamespace

import msgspec
import pytest
from world import World, gpu_types, request, size

from supple import UsageError
from supple.agent import hardware
from supple.agent.cores import Cores
from supple.cli import tree
from supple.controller.why import explain
from supple.core import events
from supple.core.entities import Entity
from supple.core.feasibility import impossibility
from supple.core.graph import Graph
from supple.core.request import Request
from supple.core.spec import Spec
from supple.formats.entities import read_entities
from supple.policy.preview import estimate_start
from supple.protocol.hardware import Domain, Gpu, Hardware, NodeParts

FILE = """
policy = "easy"
node."n[1-4]".provides = "big, ssd"
node."n[3-4]" = { provides = ["ssd", "new"], gpu_types = "A100", depends_on = "home" }
rack.r1 = { contains = "n[1-2],leaf1,pdu1", provides = "cold" }
rack.r2.contains = ["n[3-4]", "leaf2"]
pool.mixed.contains = "n2,n3,r2"
switch.spine = { connects = "leaf[1-2]", provides = "ib", check = "ping -c1 spine" }
switch.leaf1.connects = "n[1-3]"
switch.leaf2.connects = "n[3-5]"
storage.scratch = { connects = "r1,n5", provides = "lustre" }
storage.home = {}
power."pdu[1-2]".powers = "r1"
"""


def read(text):
    return read_entities(tomllib.loads(text))


def test_tables_that_name_the_same_node_add_up():
    entities = read(FILE)
    assert entities["n1"] == Entity("node", provides=["big", "ssd"])
    assert entities["n4"] == Entity("node", provides=["big", "ssd", "new"], depends_on=["home"], gpu_types=["a100"])
    assert entities["pdu2"] == Entity("power", powers=["r1"])
    assert entities["spine"].check == "ping -c1 spine"
    assert "n5" not in entities
    assert msgspec.json.decode(msgspec.json.encode(entities), type=dict[str, Entity]) == entities


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node.n1.check = 'true'", "in node.n1: .* unknown field `check`; the settings are provides, depends_on, gpu"),
        ("rack.r1.gpu_types = 'a100'", "unknown field `gpu_types`"),
        ("rack = 3", "rack cannot be 3: expected a table"),
        ("rack.r1 = 'n1'", "rack.r1 cannot be 'n1': expected a table"),
        ("rack.r1.contains = 4", "rack.r1.contains cannot be 4: expected a list"),
        ("rack.r1.contains = [4]", "rack.r1.contains cannot be .4.: expected text"),
        ("rack.r1.contains = 'n[1-'", "write hosts as"),
        ("node.n1.provides = 'a&b'", "node.n1.provides cannot name 'a&b'"),
        ("rack.x = {}\npool.x = {}", "x is both in .rack. and in .pool."),
        ("rack.'r[1-2]'.contains = 'n1'", "n1 is in two racks, r1 and r2"),
        ("node.n1.depends_on = 'home'", "node n1 depends on home, but no table declares that"),
        ("node.n1.gpu_types = 't4'\nnode.'n[1-2]'.gpu_types = 'a100'", "node n1 different values for gpu_types"),
        ("switch.a.connects = 'b'\nswitch.b.connects = 'a'", "`connects` forms a loop through (a, b|b, a)$"),
        ("pool.a.contains = 'a'", "`contains` forms a loop through a$"),
        ("storage.a.connects = 'b'\nswitch.b = {}", "storage a connects switch b"),
        ("".join(f"pool.p{n}.contains = 'p{n + 1}'\n" for n in range(33)), "33 deep from p0, and the limit is 32"),
        ("pool.'p[1-1000]'.contains = 'n[1-1000]'", "1001000 names, and the limit is 500000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_meaningless_cluster_file_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("failed", "out"),
    [
        ("spine", "n1 n2 n3 n4 n5"),
        ("leaf1", "n1 n2"),
        ("leaf1 leaf2", "n1 n2 n3 n4 n5"),
        ("r2", "n3 n4 n5"),
        ("pdu1", ""),
        ("pdu1 pdu2", "n1 n2"),
        ("scratch", ""),
        ("home", "n3 n4"),
        ("n6", "n6"),
    ],
)
def test_a_failure_takes_out_what_depends_on_it(failed, out):
    survey = Graph(read(FILE)).survey(dict.fromkeys(failed.split(), ""))
    assert [f"n{number}" for number in range(1, 7) if survey.fault(f"n{number}")] == out.split()


def test_a_fault_names_its_root_and_features_last_while_their_source_works():
    graph = Graph(read(FILE))
    assert graph.survey({"spine": "no answer"}).fault("n5") == "switch spine has failed: no answer"
    survey = graph.survey({"scratch": "full", "leaf2": ""})
    assert survey.features("n1") == {"big", "ssd", "r1", "cold", "leaf1", "spine", "ib"}
    assert survey.all_features("n1") - survey.features("n1") == {"scratch", "lustre"}
    assert survey.outages("n1") == dict.fromkeys(["scratch", "lustre"], "storage scratch has failed: full")
    assert survey.features("n3") == {"big", "ssd", "new", "r2", "mixed", "leaf1", "spine", "ib"}
    assert survey.outages("n3") == {"leaf2": "switch leaf2 has failed"}
    assert survey.features("n6") == frozenset()


def test_the_file_overrides_the_types_of_gpus():
    graph = Graph(read("node.n1.gpu_types = 'a100'\nnode.n2.gpu_types = 't4,t4,a2'"))
    assert [graph.gpu_types(name, ["x"] * 3) for name in ("n1", "n2", "n3")] == [
        ["a100"] * 3,
        ["t4", "t4", "a2"],
        ["x"] * 3,
    ]
    with pytest.raises(UsageError, match="3 gpu_types for n2, which has 2"):
        graph.gpu_types("n2", ["", ""])


def naive_outage(entities, names, failed):
    out = set(failed)
    for _, name in product(names, names):
        holders = {other for other, entity in entities.items() if name in entity.contains}
        switches = {other for other, entity in entities.items() if name in entity.connects and entity.kind == "switch"}
        supplies = {other for other, entity in entities.items() if name in entity.powers}
        vital = holders.union(entities[name].depends_on if name in entities else ())
        if vital & out or (switches and switches <= out) or (supplies and supplies <= out):
            out.add(name)
    return out


def test_faults_spread_as_by_a_naive_fixed_point():
    relations = {"rack": "contains", "pool": "contains", "switch": "connects", "storage": "connects", "power": "powers"}
    spread = 0
    for seed in range(300):
        rng = random.Random(seed)
        names = [f"e{number}" for number in range(14)]
        entities = {name: Entity(rng.choice([*relations, "node"])) for name in names[:10]}
        for entity in entities.values():
            entity.depends_on = rng.sample(names[:10], rng.choice([0, 0, 0, 1, 2]))
            if entity.kind in relations:
                setattr(entity, relations[entity.kind], rng.sample(names, rng.randint(0, 4)))
        failed = rng.sample(names, rng.randint(0, 3))
        survey = Graph(entities).survey({name: name for name in failed})
        out = {name for name in names if survey.fault(name)}
        assert out == naive_outage(entities, names, failed), seed
        assert all(survey.fault(name).rpartition(" ")[2] in failed for name in out)
        spread += len(out) > len(failed)
    assert spread > 100


CONSTRAINTS = {
    "": lambda has: True,
    "a": lambda has: "a" in has,
    "a&b": lambda has: {"a", "b"} <= has,
    "a|b&c": lambda has: "c" in has and bool({"a", "b"} & has),
}


def holds(spec, node, units):
    cpus, gpus = units * spec.cpus, units * spec.gpus + spec.node_gpus
    return (
        cpus <= node.total.cpus
        and units <= spec.units_per_node
        and gpus <= sum(spec.gpu_type in ("", name) for name in node.gpu_types)
        and (not spec.near or cpus <= node.near_cpus * gpus)
        and CONSTRAINTS[spec.constraint](node.all_features)
    )


def can_match(spec, nodes):
    for counts in product(range(spec.smallest + 1), repeat=len(nodes)):
        used = [(node, units) for node, units in zip(nodes, counts, strict=True) if units]
        fitting = sum(counts) == spec.smallest and spec.min_nodes <= len(used) <= spec.max_nodes
        if fitting and all(holds(spec, node, units) for node, units in used):
            return True
    return False


def random_spec(rng):
    units, gpus, node_gpus = rng.randint(1, 4), rng.choice([0, 0, 1, 2]), rng.choice([0, 0, 1, 2])
    return Spec(
        *[units] * 3,
        cpus=rng.randint(1, 3),
        gpus=gpus,
        node_gpus=node_gpus,
        min_nodes=rng.randint(1, min(units, 2)),
        max_nodes=rng.randint(2, 3),
        units_per_node=rng.choice([1, 2, 9, 9]),
        constraint=rng.choice(["", *CONSTRAINTS]),
        gpu_type=rng.choice(["", "a100", "t4"]) if gpus or node_gpus else "",
        near=bool(gpus or node_gpus) and rng.random() < 0.4,
    )


def test_feasibility_agrees_with_exhaustive_matching():
    answers = Counter()
    for seed in range(150):
        rng, world = random.Random(seed), World(nodes=0)
        for name in ("n1", "n2", "n3"):
            types = rng.choices(["a100", "t4"], k=rng.randint(0, 5))
            world.send(events.NodeUp(name, rng.randint(1, 8), 0, [str(gpu) for gpu in range(len(types))]))
            working, lost = (" ".join(rng.sample("abc", rng.randint(0, 2))) for _ in range(2))
            world.equip(name, working, lost, " ".join(types), rng.randint(0, 3), rng.choice(["", "", "out"]))
        machine = world.state.machine
        machine.refresh()
        for _ in range(20):
            spec = random_spec(rng)
            possible = can_match(spec, list(machine.nodes.values()))
            assert possible == (not impossibility(machine, Request(spec))), (seed, spec)
            answers[possible] += 1
    assert min(answers.values()) > 500


def two_kinds(policy="adaptive", terms=""):
    world = World(nodes=2, cpus=8, gpus=4, policy=policy, terms=terms)
    world.equip("n1", "ib", gpu_types="a100 a100 t4 t4", near_cpus=2)
    world.equip("n2", "ssd", gpu_types="v100 v100 v100 v100")
    return world


def types_held(job):
    allocation = job.run.allocation
    return [name for node in allocation.held for name in gpu_types(node, allocation.gpus_on(node, 0, 99))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-C ib&big", "has the feature big; between them they have ib, ssd"),
        ("-C ib&ssd", "meets the constraint ib&ssd"),
        ("--gpus h100:1", "type h100, and the nodes that it may use have a100, t4, v100"),
        ("--gpus v100:1 -C ib", "have a100, t4$"),
        ("--gpus a100:3", "3 a100 GPUs on one node, and the largest node that it may use has 2"),
        ("--gpus 1 -c 3 --gres-flags enforce-binding", "a GPU is sure of at most 2"),
        ("--gpus v100:1 --gres-flags enforce-binding", "no node knows which"),
    ],
)
def test_what_no_node_has_is_refused_with_what_the_cluster_does_have(options, message):
    with pytest.raises(UsageError, match=message):
        two_kinds().submit(options)


@pytest.mark.parametrize(
    "fields", [{"constraint": "a&&b"}, {"constraint": "(" * 900}, {"gpu_type": "A 1", "gpus": 1}, {"near": True}]
)
def test_the_core_does_not_trust_a_client_to_have_checked(fields):
    with pytest.raises(UsageError):
        Request(Spec(**fields))


def why(world, job):
    return explain(SimpleNamespace(state=world.state, core=world.core, policy=world.policy), job, world.now)


def test_a_job_waits_for_what_has_failed_and_is_told_what_that_is():
    world, graph = World(nodes=2), Graph(read(FILE))

    def fail(**failed):
        survey = graph.survey(failed)
        for name, node in world.state.machine.nodes.items():
            features = survey.features(name), survey.all_features(name)
            world.send(events.Equip(node, *features, [], 0, survey.fault(name), survey.outages(name)))
        world.rest()

    fail(scratch="full")
    needy, other = world.submit("-C lustre"), world.submit("")
    assert (size(needy), size(other)) == (0, 1)
    answer = why(world, needy)
    assert (answer.reason, answer.waiting_helps, answer.nodes) == ("failed", False, ["n1", "n2"])
    assert "kept off n1, n2 because storage scratch has failed: full." in answer.message
    fail(spine="no answer")
    world.send(events.NodeDown(world.state.machine.nodes["n2"]))
    world.rest()
    assert "because switch spine has failed: no answer." in why(world, needy).message
    fail()
    assert size(needy) == 1
    answer = why(world, world.submit("-N 2"))
    assert (answer.reason, answer.nodes) == ("down", ["n2"])
    assert "supple up" in answer.advice
    assert "supple agent" in answer.advice


def test_a_node_that_rejoins_keeps_its_equipment_and_nodes_come_to_be_in_order():
    world = two_kinds()
    for name in ("n10", "n3", "n1"):
        world.send(events.NodeUp(name, 8, 1000, ["g12", "g10"]))
    assert types_held(world.submit("-C ib --gpus a100:1 -c 2 --gres-flags enforce-binding")) == ["a100"]
    assert list(world.state.machine.nodes) == ["n1", "n2", "n3", "n10"]


def test_node_events_leave_the_totals_to_one_refresh():
    machine = (world := World(nodes=50)).state.machine
    assert machine.version == 0
    world.submit("")
    machine.refresh()
    assert (machine.version, machine.free_cpus) == (1, 199)


def test_types_may_be_learnt_while_a_job_runs():
    world = World(gpus=2)
    world.submit("--gpus 1")
    world.equip("n1", gpu_types="A100 t4")
    assert [size(world.submit(f"--gpus {name}:1")) for name in ("a100", "t4")] == [0, 1]


def test_a_job_without_a_type_takes_the_commonest_and_leaves_the_rest_to_the_next_pass():
    world = two_kinds()
    world.submit("--gpus a100:1")
    jobs = [world.send(events.Submit(request(f"-w n1 --gpus {gpus}")))[0].job for gpus in ("2", "a100:1")]
    world.rest()
    assert [types_held(job) for job in jobs] == [["t4", "t4"], ["a100"]]


def test_an_elastic_job_starting_in_the_same_pass_leaves_a_job_its_type():
    world = two_kinds()
    options = ("-w n1 -n 1-3 --gpus-per-task 1 --elastic workers", "--gpus a100:1")
    jobs = [world.send(events.Submit(request(each)))[0].job for each in options]
    world.send(events.Schedule())
    assert [sorted(types_held(job)) for job in jobs] == [["a100", "t4", "t4"], ["a100"]]


def test_an_elastic_job_gives_back_just_enough_to_free_the_type():
    world = two_kinds()
    elastic = world.submit("-w n1 -n 1-4 --gpus-per-task 1 --elastic workers")
    assert types_held(elastic) == ["a100", "a100", "t4", "t4"]
    assert types_held(world.submit("--gpus a100:1")) == ["a100"]
    assert types_held(elastic) == ["a100", "t4", "t4"]


def test_only_the_job_that_holds_the_type_is_preempted():
    world = two_kinds(terms="classes = { low.requeue = true, urgent = { level = 1, preempts = true } }")
    victim, other = (world.submit("-w n1 --gpus 2 -q low") for _ in range(2))
    assert types_held(world.submit("--gpus a100:2 -q urgent")) == ["a100", "a100"]
    assert (size(victim), len(other.sizes)) == (0, 1)


@pytest.mark.parametrize("policy", ["easy", "adaptive"])
@pytest.mark.parametrize("stream", [["1"], ["1", "t4:1"]])
def test_a_stream_of_small_jobs_cannot_starve_one_that_waits_for_a_type(policy, stream):
    world = two_kinds(policy)
    world.submit("-w n1 --gpus 1 -t 60")
    waiting = world.submit("--gpus a100:2 -t 60")
    for turn in range(200):
        if waiting.started is None:
            world.submit(f"-w n1 --gpus {stream[turn % len(stream)]} -t 70")
            world.advance(900)
    assert waiting.started is not None
    assert policy != "easy" or waiting.started == 3600


def test_a_long_job_cannot_have_the_reserved_type_freed_for_itself():
    world = two_kinds("easy")
    world.submit("--gpus a100:1 -t 60")
    assert types_held(world.submit("-w n1 -n 1-3 --gpus-per-task 1 --elastic workers -t 10")) == ["t4", "t4", "a100"]
    waiting = world.submit("--gpus a100:2")
    world.submit("-w n1 --gpus 1")
    world.advance(3600)
    assert waiting.started == 3600


def test_other_types_are_backfilled_while_none_of_the_reserved_one_is_free():
    world = two_kinds("easy")
    world.submit("--gpus a100:2 -t 60")
    waiting = world.submit("--gpus a100:2")
    assert types_held(world.submit("-w n1 --gpus 2")) == ["t4", "t4"]
    assert estimate_start(world.policy, world.state, waiting, world.now).time == 3600


def machine_tree(root, numa=True):
    """Two sockets of four cores, whose second threads are numbered from 8."""
    files = {"bus/pci/devices/0000:3b:00.0/numa_node": "1", "bus/pci/devices/0000:3c:00.0/numa_node": "-1"}
    for cpu in range(16):
        files[f"devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = cpu % 8 // 4
        files[f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15", ""] if numa else []):
        files["devices/system/node/online"] = "0-2"
        files[f"devices/system/node/node{node}/cpulist"] = cpus
        files[f"devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal:  {(node + 1) << 20} kB"
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return str(root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "SYSFS", machine_tree(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1, 4, 12})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


def test_domains_are_discovered_as_far_as_the_agent_may_use_them(machine):
    expected = [Domain(0, 0, [[0, 8], [1]], 1024), Domain(1, 1, [[4, 12]], 2048)]
    assert hardware.discover(None, None).domains == hardware.discover(5, None).domains == expected
    declared = [hardware.discover(4, 0), hardware.discover(0, 0), hardware.discover(None, 0, 0, 2)]
    assert [(each.cpus, each.domains) for each in declared] == [(4, []), (0, []), (5, [])]


def test_a_kernel_may_show_no_numa_or_nothing_at_all(machine, monkeypatch):
    monkeypatch.setattr(hardware, "SYSFS", machine_tree(machine / "flat", numa=False))
    found = hardware.discover(None, 0)
    assert found.domains == [Domain(0, 0, [[0, 8], [1]], found.memory // 2), Domain(1, 0, [[4, 12]], found.memory // 2)]
    monkeypatch.setattr(hardware, "SYSFS", str(machine / "none"))
    assert hardware.discover(None, 0).domains == [Domain(0, 0, [[0], [1], [4], [8], [12]], found.memory)]


@pytest.mark.parametrize(
    ("text", "features"),
    [
        ("vendor_id\t: AuthenticAMD\nflags\t\t: fpu avx2 avx512fx\n\nflags\t: sve\n", ["amd", "avx2"]),
        ("Features\t: fp sve\nCPU implementer\t: 0x46\n", ["fujitsu", "sve"]),
        ("", []),
    ],
)
def test_features_are_the_architecture_the_vendor_and_a_few_flags(machine, monkeypatch, text, features):
    (machine / "cpuinfo").write_text(text)
    monkeypatch.setattr(hardware, "CPUINFO", str(machine / "cpuinfo"))
    assert hardware.discover(None, 0).features == [os.uname().machine, *features]


def test_declared_gpus_are_dealt_out_without_nvml(machine, monkeypatch):
    monkeypatch.delattr(hardware, "_nvml_gpus")
    assert hardware.discover(1, 2, 1, 2).gpus == [Gpu("2"), Gpu("3")]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert hardware.discover(1, 0).gpus == []


@pytest.mark.parametrize(
    ("model", "short"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("Tesla T4", "t4"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("GeForce GTX 1080 Ti", "gtx1080ti"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA TITAN V", "titanv"),
    ],
)
def test_a_gpu_has_the_short_type_that_sites_use(model, short):
    assert hardware.short_type(model) == short


NVML = """
#include <stdio.h>
#include <stdlib.h>
struct pci { char legacy[16]; unsigned numbers[5]; char id[32]; };
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = atoi(getenv("COUNT")); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return index == 3 ? 15 : 0; }
int nvmlDeviceGetUUID(long gpu, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%ldf", gpu); return 0; }
#ifdef DETAILS
int nvmlDeviceGetName(long gpu, char *name, unsigned size) {
    snprintf(name, size, gpu < 3 ? "NVIDIA A100-SXM4-80GB" : "Tesla T4");
    return 0;
}
int nvmlDeviceGetPciInfo_v3(long gpu, struct pci *pci) { sprintf(pci->id, "00000000:%lX:00.0", 0x3a + gpu); return 0; }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) { *minor = 8 - gpu; return gpu == 3 ? 3 : 0; }
#endif
"""
DISCOVER = """
import sys, msgspec
from supple.agent import hardware
hardware.SYSFS = sys.argv[1]
print(msgspec.json.encode(hardware.discover(None, None).gpus).decode())
"""
FIRST, SECOND = ("a100", 1, "/dev/nvidia7"), ("a100", -1, "/dev/nvidia6")


@pytest.mark.parametrize(
    ("details", "count", "visible", "expected"),
    [
        (True, 4, None, [Gpu("GPU-1f", *FIRST), Gpu("GPU-2f", *SECOND), Gpu("GPU-3f", "t4")]),
        (False, 2, None, [Gpu("GPU-1f"), Gpu("GPU-2f")]),
        (True, 3, "GPU-2,GPU-1f,MIG-1,0", [Gpu("GPU-2", *SECOND), Gpu("GPU-1f", *FIRST), Gpu("MIG-1"), Gpu("0")]),
        (True, 2, "1,2", [Gpu("1", "a100"), Gpu("2")]),
        (True, 1, "0", [Gpu("0", *FIRST)]),
    ],
)
def test_gpus_are_described_as_far_as_that_is_certain(machine, details, count, visible, expected):
    build = ["cc", "-shared", "-fPIC", *["-DDETAILS"] * details, "-xc", "-", "-o", machine / hardware.NVML]
    subprocess.run(build, input=NVML.encode(), check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(machine), "COUNT": str(count), "CUDA_VISIBLE_DEVICES": visible}
    env = {name: value for name, value in env.items() if value is not None}
    output = subprocess.check_output([sys.executable, "-c", DISCOVER, machine], env=env)
    assert msgspec.json.decode(output, type=list[Gpu]) == expected


def node_with(gpus, domains=2, cores=4, threads=2):
    """The CPUs of a domain are numbered from 100 times its own number, and `gpus` gives the domain of each."""
    found = [
        Domain(numa, numa, [[100 * numa + core + 10 * n for n in range(threads)] for core in range(cores)], 65000)
        for numa in range(domains)
    ]
    named = [Gpu(f"g{number}", "a100", numa) for number, numa in enumerate(gpus)]
    return Hardware(domains * cores * threads, 65000 * domains, named, found)


def plain(count):
    return {rank: [] for rank in range(count)}


def test_units_get_whole_cores_and_a_job_one_domain():
    cores = Cores(node_with([]))
    for job, (units, cpus) in enumerate([(1, 1), (1, 2), (1, 1), (2, 3)]):
        assert cores.assign(job, plain(units), cpus, []) == {job}
    assert [cores.of(job) for job in range(3)] == [{0: [0]}, {0: [1, 11]}, {0: [10]}]
    assert cores.of(3) == {0: [100, 101, 110], 1: [102, 111, 112]}
    assert cores.assign(3, {1: []}, 3, []) == {3}
    assert cores.assign(3, {1: []}, 3, []) == set()
    assert cores.of(3) == {1: [102, 111, 112]}


def test_cores_near_a_free_gpu_go_last_and_are_cleared_for_its_job():
    cores = Cores(node_with([0]))
    cores.assign(1, plain(4), 2, [])
    assert min(min(cpus) for cpus in cores.of(1).values()) == 100
    cores.assign(2, plain(1), 6, [])
    cores.release(1)
    assert cores.assign(3, {0: ["g0"]}, 4, []) == {2, 3}
    assert max(cores.of(3)[0]) < 100


def test_shared_gpus_in_several_domains_spread_a_job_in_proportion():
    for units, cpus, domains in [(3, 2, [[0, 0], [0, 0], [1, 1]]), (1, 6, [[0, 0, 0, 0, 1, 1]])]:
        cores = Cores(node_with([0, 0, 1]))
        cores.assign(1, plain(units), cpus, ["g0", "g1", "g2"])
        assert sorted([cpu // 100 for cpu in own] for own in cores.of(1).values()) == domains


def test_a_claim_takes_no_more_of_a_domain_than_its_gpus_there_stand_for():
    cores = Cores(node_with([0, 0, 1, 1]))
    cores.assign(1, {0: ["g0"]}, 8, ["g2"])
    assert cores.assign(2, {0: ["g1"]}, 4, []) == {2}
    assert (cores.of(1), cores.of(2)) == ({0: [0, 1, 10, 11, 100, 101, 110, 111]}, {0: [2, 3, 12, 13]})


def test_cpus_are_shared_only_for_as_long_as_too_few_are_free():
    cores = Cores(node_with([], domains=1))
    cores.assign(1, plain(1), 4, [])
    cores.assign(2, plain(1), 4, [])
    assert cores.assign(3, plain(2), 2, []) == {3}
    assert len({cpu for cpus in cores.of(3).values() for cpu in cpus}) == 4
    assert cores.release(2) == {3}
    assert cores.of(3) == {0: [2, 12], 1: [3, 13]}


def test_declared_cpus_are_not_assigned():
    cores = Cores(Hardware(4, 1000))
    assert (cores.assign(1, plain(2), 1, []), cores.of(1), cores.release(1)) == (set(), {}, set())


def gpus_of(units, shared):
    return [*shared, *(gpu for own in units.values() for gpu in own)]


def change_at_random(rng, node, jobs, job):
    """The job's next units, CPUs for each and shared GPUs, within what the others leave."""
    taken = [gpu for units, _, shared in jobs.values() for gpu in gpus_of(units, shared)]
    free = [gpu.name for gpu in rng.sample(node.gpus, len(node.gpus)) if gpu.name not in taken]
    units, cpus, shared = jobs.get(job) or ({}, rng.choice([1, 1, 2, 3, 5]), free[: rng.choice([0, 0, 1, 2])])
    free = [gpu for gpu in free if gpu not in shared]
    each = len(next(iter(units.values()))) if units else rng.choice([0, 0, 1, 2])
    room = (node.cpus - sum(len(units) * cpus for units, cpus, _ in jobs.values())) // cpus
    units = {rank: own for rank, own in units.items() if rng.random() < 0.7}
    for number in range(min(rng.randint(0, 4), room, len(free) // each if each else room)):
        units[max(units, default=0) + 1] = free[number * each : (number + 1) * each]
    return units, cpus, shared


@pytest.mark.parametrize("seed", range(60))
def test_cpus_stay_disjoint_and_every_claim_is_met(seed):
    rng = random.Random(seed)
    domains = rng.randint(1, 4)
    node = node_with(rng.choices(range(domains), k=rng.randint(1, 6)), domains, rng.randint(2, 6), rng.randint(1, 2))
    cores, jobs, numa_of = Cores(node), {}, {gpu.name: gpu.numa for gpu in node.gpus}
    for _ in range(300):
        job, before = rng.randrange(10), {job: cores.of(job) for job in jobs}
        if rng.random() < 0.05:
            cores = Cores(node)
            for each, asked in jobs.items():
                cores.restore(each, *asked, before[each])
        asked = change_at_random(rng, node, jobs, job)
        if asked[0] and rng.random() < 0.8:
            jobs[job], changed = asked, cores.assign(job, *asked)
        else:
            jobs.pop(job, None)
            changed = cores.release(job)
        assert changed == {job for job in jobs if cores.of(job) != before.get(job)}
        held = [cpu for job in jobs for cpus in cores.of(job).values() for cpu in cpus]
        assert len(held) == len(set(held))
        for each, (units, cpus, shared) in jobs.items():
            assert {rank: len(own) for rank, own in cores.of(each).items()} == dict.fromkeys(units, cpus)
            gpus = gpus_of(units, shared)
            if len(units) * cpus <= node.near_cpus * len(gpus):
                assert {cpu // 100 for own in cores.of(each).values() for cpu in own} <= {numa_of[gpu] for gpu in gpus}
                assert each == job or each not in changed or domains == 1


def test_the_tree_shows_each_part_once_and_folds_like_nodes():
    entities = read(FILE)
    nodes = [NodeParts(name, "idle", node_with([1, 1]), [], ["ib"], ["g1"]) for name in ("n2", "n1")]
    nodes += [
        NodeParts(f"n{number}", "idle", Hardware(4, 8000 + number, [Gpu(f"GPU-{number}")]), ["t4"], [], [])
        for number in (3, 9, 10, 11)
    ]
    parts = tree.build(entities, Graph(entities).survey({"home": "\x1b[2J"}).faults, nodes)
    assert msgspec.json.decode(msgspec.json.encode(parts), type=list[tree.Part]) == parts
    assert tree.lines(parts) == [
        "pool mixed: up; contains n[2-3]",
        "  rack r2: up",
        "    switch leaf2: up; connects n[3-5]",
        "    node n3: failed (storage home has failed: \\x1b[2J); 4 CPUs, 8 GiB, 1 t4 GPU (0 free); depends on home",
        "    node n4: failed (storage home has failed: \\x1b[2J); provides big,ssd,new; depends on home",
        "rack r1: up; provides cold",
        "  power pdu1: up; powers r1",
        "  switch leaf1: up; connects n[1-3]",
        "  node n[1-2]: idle; provides ib",
        "    socket 0",
        "      numa 0: 4 cores (CPUs 0-3,10-13), 63 GiB",
        "    socket 1",
        "      numa 1: 4 cores (CPUs 100-103,110-113), 63 GiB, 2 a100 GPUs (1 free)",
        "power pdu2: up; powers r1",
        "switch spine: up; provides ib; connects leaf[1-2]",
        "storage home: failed (storage home has failed: \\x1b[2J)",
        "storage scratch: up; provides lustre; connects n5,r1",
        "node n5: absent",
        "node n[9-11]: idle; 4 CPUs, 8 GiB, 1 t4 GPU (0 free)",
    ]
