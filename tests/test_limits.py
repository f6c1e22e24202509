"""What a job is held to, on this machine's real cgroups."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import cgroups_of, kill, needs_root, until

CPUS = sorted(os.sched_getaffinity(0))
HOG = [sys.executable, "-c", "bytearray(200 << 20)"]
NVML = """
#include <stdio.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetUUID(long gpu, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%ld", gpu - 1); return 0; }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) { *minor = gpu - 1; return 0; }
"""
# Two harmless devices stand in for GPUs, in a /dev of the agent's own.
OWN_DEVICES = """mount -t tmpfs -o dev tmpfs /dev; mknod -m 666 /dev/null c 1 3; mknod /dev/urandom c 1 9
mknod /dev/nvidia0 c 1 5; mknod /dev/nvidia1 c 1 7; exec "$@" """

two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs")


def enforcing(site, what, node="far"):
    until(lambda: site.nodes()[node].enforces)
    if what not in site.nodes()[node].enforces:
        pytest.skip(f"no cgroup for {what} can be made here")
    return site


@pytest.fixture
def node(listening):
    """This machine as it is, joined as `far`."""
    listening.join("far", cpus=None)
    return listening


def cpus(puppet):
    return puppet("sorted(os.sched_getaffinity(0))")


@two_cpus
def test_jobs_and_tasks_are_bound_to_cpus_of_their_own(node):
    (_, first), (_, second) = node.start(), node.start()
    assert len(cpus(first)) == len(cpus(second)) == 1 < len({*cpus(first), *cpus(second)})
    first.exit()
    second.exit()
    for options, each in (("-n 2", 1), ("-N 1 --ntasks-per-node 2", 1), ("-n 2 --cpu-bind=none", 2)):
        node.submit(f"--each {options}")
        tasks = node.arrivals(2)
        assert ([len(cpus(task)) for task in tasks], len({*cpus(tasks[0]), *cpus(tasks[1])})) == ([each] * 2, 2)
        for task in tasks:
            task.exit()


@two_cpus
def test_a_running_job_s_cpus_follow_its_size_across_a_restart_of_its_agent(node):
    _, program = node.start(f"-n {len(CPUS)}")
    assert cpus(program) == CPUS
    kill(node.agent("far"))
    node.join("far", cpus=None)
    program("me().resize(1)")
    until(lambda: len(cpus(program)) == 1)
    other = node.start(f"-n {len(CPUS) - 1}")[1]
    assert sorted(cpus(program) + cpus(other)) == CPUS
    other.exit()
    until(lambda: program(f"me().resize({len(CPUS)})") == len(CPUS))
    until(lambda: cpus(program) == CPUS)


@two_cpus
def test_a_job_cannot_widen_its_own_binding(node):
    _, program = enforcing(node, "cpus").start()
    program(f"os.sched_setaffinity(0, {CPUS})")
    assert len(cpus(program)) == 1


@two_cpus
def test_binding_needs_no_privilege_and_is_off_on_a_cluster_of_one_s_own(unprivileged):
    site = unprivileged.up(cpus=len(CPUS))
    assert site.out("run", "--", "nproc") == f"{len(CPUS)}\n"
    assert site.up(cpus=len(CPUS), bind=True).out("run", "--", "nproc") == "1\n"


@pytest.mark.parametrize("line", ['"$@"', '"$@"; true'])
def test_a_job_that_runs_out_of_memory_says_so(node, line):
    message = enforcing(node, "memory").run(
        "run", "--mem=100M", "--", "sh", "-c", line, "sh", *HOG, status=1 if ";" in line else 137
    )
    assert "failed: out of memory" in message[1]
    node.run("run", "--mem=300M", "--", *HOG)
    node.run("run", "--", *HOG)


def test_the_memory_limit_is_the_job_s_on_its_node_and_falls_when_it_shrinks(listening):
    listening.join("far")
    id, program = enforcing(listening, "memory").start("-n 2 --mem-per-cpu=150M")
    assert program(f"subprocess.call({HOG})") == 0
    program("me().resize(1)")
    until(lambda: program(f"subprocess.call({HOG})") == -9)
    program.exit()
    assert "out of memory" in listening.wait(id)["reason"]


def test_a_site_can_turn_the_limits_off(node):
    enforcing(node, "memory").up(nodes=0, confine=False, bind=False).run("run", "--mem=100M", "--", *HOG)
    assert node.nodes()["far"].enforces == []


@needs_root
def test_a_job_can_open_only_its_own_gpus(listening):
    site = listening
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"], input=NVML.encode(), check=True)
    env = {"LD_LIBRARY_PATH": str(site.work), "CUDA_VISIBLE_DEVICES": "GPU-0,GPU-1"}
    site.join("far", prefix=["unshare", "--mount", "sh", "-ec", OWN_DEVICES, "sh"], env=env)
    programs = [enforcing(site, "gpus").start(options)[1] for options in ("-G 1", "-G 1", "")]
    opened = [[program(f"shell('head -c 1 /dev/nvidia{gpu}')[0]") == 0 for gpu in (0, 1)] for program in programs]
    assert opened == [[True, False], [False, True], [False, False]]


def test_no_cgroup_outlasts_its_job_or_its_agent(listening):
    agent = listening.join("far", cpus=None)
    _, program = enforcing(listening, "memory").start("--mem=100M")
    runtime = Path(program.env["SUPPLE_HOME"])
    assert any(group.name == "job-1" for group in cgroups_of(runtime))
    program.exit()
    listening.run("wait", 1, listening.submit("-a 1-9 -o /dev/null", "true"))
    assert {group.name for group in cgroups_of(runtime)} == {runtime.name}
    agent.terminate()
    agent.wait()
    assert cgroups_of(runtime) == []
