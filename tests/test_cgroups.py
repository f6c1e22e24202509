"""The kernel really holds a job to its limits, and no cgroup that is not ours is changed."""

import ast
import errno
import os
import signal
import stat
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from harness import NOBODY, as_nobody, needs_root

from supple.agent.cgroups import oom_kills

pytestmark = needs_root

ALL = {"memory", "cpuset", "quota", "devices"}
CPUS = sorted(os.sched_getaffinity(0))
ZERO, FULL = "/dev/zero", "/dev/full"
MOUNTS = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
ROOTS = [Path(point) for point, kind in MOUNTS if kind in ("cgroup", "cgroup2")]
SERVE = """
import os, sys
from supple.agent.cgroups import *
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(("errno", error.errno), flush=True)
"""

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs")


def after(command, *namespaces):
    return ["unshare", "--mount", *namespaces, "sh", "-c", f'{command} && exec "$@"', "-"]


WITHOUT_V1 = after("umount --all --lazy --types cgroup")


class Process:
    """Evaluates expressions. One that ends it gives its exit code."""

    def __init__(self, prefix):
        command = [*prefix, sys.executable, "-c", SERVE]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, expression):
        print(expression, file=self.child.stdin, flush=True)
        answer = self.child.stdout.readline()
        return ast.literal_eval(answer) if answer else self.child.wait()

    def end(self):
        if not self.child.stdin.closed:
            self.child.communicate()

    def limit(self, job=1, cpus=None, quota=0, memory_mib=0, denied=()):
        return self(f"msgspec.to_builtins(cgroups.limit{job, cpus, quota, memory_mib, list(denied)})")

    def take(self, mib):
        return self(f"len(held := b'x' * ({mib} << 20)) >> 20")

    def can_open(self, path):
        return {None: True, ("errno", errno.EPERM): False}[self(f"os.close(os.open('{path}', os.O_RDONLY))")]

    def widest_cpus(self):
        return self(f"os.sched_setaffinity(0, {CPUS}) or sorted(os.sched_getaffinity(0))")

    def cgroup(self):
        return Path(f"/proc/{self.child.pid}/cgroup").read_text().partition("0::")[2].strip()


class Machine:
    def __init__(self):
        self.name = f"test-supple-{uuid.uuid4().hex}"
        self.prefix = []
        self.processes = []

    def start(self, prefix=()):
        self.processes.append(Process(prefix))
        return self.processes[-1]

    def agent(self, *needed, prefix=()):
        agent = self.start([*self.prefix, *prefix])
        agent.controls = set(agent(f"list((cgroups := Cgroups('{self.name}')).controls)"))
        agent.lacks = agent("cgroups.lacks")
        if not agent.controls >= set(needed):
            pytest.skip(agent.lacks)
        return agent

    def job(self, confinement, prefix=()):
        job = self.start(prefix)
        assert job(f"enter({confinement[0]})") is None
        return job

    def cgroups(self):
        """All that the test has made, deepest first."""
        found = (directory for root in ROOTS for directory, _, _ in os.walk(root, topdown=False))
        return [Path(directory) for directory in found if self.name in directory]

    def jobs(self):
        return sorted(group.name for group in self.cgroups() if group.name != self.name)


@pytest.fixture
def machine():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    made = Machine()
    yield made
    for process in made.processes:
        process.end()
    for group in made.cgroups():
        group.rmdir()


@pytest.fixture(params=["as mounted", "without v1"])
def either(request, machine):
    if request.param == "without v1":
        if {"cgroup", "cgroup2"} - {kind for _, kind in MOUNTS}:
            pytest.skip("only one version of cgroups is mounted")
        machine.prefix = WITHOUT_V1
    return machine


@pytest.fixture
def unit(machine):
    """A v2 cgroup such as systemd makes for a service or a login."""
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    for point in (point for point, kind in MOUNTS if kind == "cgroup2"):
        with suppress(OSError):
            (made := Path(point, own, f"{machine.name}.service")).mkdir(0o755)
            machine.prefix = WITHOUT_V1
            return made
    pytest.skip("it needs to make a v2 cgroup")


def inside(group):
    return ["sh", "-c", f'echo 0 > {group}/cgroup.procs && exec "$@"', "-"]


def quota_file(group):
    return group / ("cpu.cfs_quota_us" if (group / "tasks").exists() else "cpu.max")


def offered(unit):
    return {{"cpu": "quota"}.get(name, name) for name in (unit / "cgroup.controllers").read_text().split()} & ALL


def test_a_job_that_takes_too_much_memory_is_killed_and_counted(machine):
    confinement = machine.agent("memory").limit(memory_mib=32)
    job = machine.job(confinement)
    assert job.take(8) == 8
    assert oom_kills(confinement[1]) == 0
    assert job.take(64) == -signal.SIGKILL
    assert oom_kills(confinement[1]) >= 1


@pytest.mark.parametrize(("old", "new", "taken"), [(32, 128, 64), (32, 0, 64), (128, 32, -signal.SIGKILL)])
def test_the_memory_of_a_running_job_changes(machine, old, new, taken):
    agent = machine.agent("memory")
    job = machine.job(agent.limit(memory_mib=old))
    agent.limit(memory_mib=new)
    assert job.take(64) == taken


def test_memory_below_what_is_held_kills_on_v2_and_is_not_applied_on_v1(machine):
    agent = machine.agent("memory")
    confinement = agent.limit(memory_mib=128)
    job = machine.job(confinement)
    job.take(64)
    assert agent.limit(memory_mib=16) == confinement
    if confinement[1].endswith("memory.events"):
        assert job.child.wait() == -signal.SIGKILL
    else:
        assert job("len(held) >> 20") == 64


def test_no_file_means_no_oom_kills(tmp_path):
    assert oom_kills("") == oom_kills(str(tmp_path / "gone")) == 0


@needs_two_cpus
def test_a_job_cannot_leave_its_cpus_and_follows_when_they_change(machine):
    agent = machine.agent("cpuset")
    job = machine.job(agent.limit(cpus=CPUS[:1]))
    assert job.widest_cpus() == CPUS[:1]
    for cpus in (CPUS[:2], CPUS[1:2], None):
        agent.limit(cpus=cpus)
        assert job("sorted(os.sched_getaffinity(0))") == job.widest_cpus() == (cpus or CPUS)


def test_a_quota_applies_only_without_a_cpuset(machine):
    agent = machine.agent("quota", "cpuset")
    [entry], _ = confinement = agent.limit(quota=1)
    job = machine.job(confinement)
    file = quota_file(Path(entry).parent)
    assert Path(entry).read_text().split() == [str(job.child.pid)]
    assert file.read_text().split()[0] == "100000"
    agent.limit(cpus=CPUS[:1], quota=1)
    assert file.read_text().split()[0] in ("-1", "max")


def test_a_quota_stands_in_for_a_cpuset_that_does_not_work(machine):
    agent = machine.agent("quota")
    agent("cgroups.controls.discard('cpuset')")
    [entry], _ = agent.limit(cpus=CPUS[:1], quota=1)
    assert quota_file(Path(entry).parent).read_text().split()[0] == "100000"


def test_a_quota_may_exceed_that_of_the_agent(machine):
    agent = machine.agent("quota")
    [entry], _ = confinement = agent.limit(quota=1)
    quota_file(Path(entry).parent.parent).write_text("100000")
    assert agent.limit(quota=2) == confinement


def test_devices_are_denied_and_allowed_again_by_a_later_agent(either):
    job = either.job(either.agent("devices").limit(denied=[ZERO, FULL]))
    assert (job.can_open(ZERO), job.can_open(FULL), job.can_open(os.devnull)) == (False, False, True)
    agent = either.agent()
    for denied in ([FULL], [ZERO], []):
        agent.limit(denied=denied)
        assert [path for path in (ZERO, FULL) if not job.can_open(path)] == denied


def test_a_device_is_known_by_its_kind_and_numbers(either, tmp_path):
    agent = either.agent("devices")
    major, minor = os.major(number := os.stat(ZERO).st_rdev), os.minor(number)
    os.mknod(tmp_path / "same", stat.S_IFCHR, number)
    os.mknod(tmp_path / "block", stat.S_IFBLK, number)
    os.mknod(tmp_path / "other", stat.S_IFCHR, os.makedev(major + 1, minor))
    job = either.job(agent.limit(denied=[str(tmp_path / "block"), str(tmp_path / "other")]))
    assert job.can_open(ZERO)
    agent.limit(denied=[str(tmp_path / "same")])
    assert not job.can_open(ZERO)


def test_denying_what_is_no_device_fails(machine, tmp_path):
    agent = machine.agent("devices")
    assert agent.limit(denied=[str(tmp_path)]) == ("errno", errno.ENODEV)
    assert agent.limit(denied=[str(tmp_path / "gone")]) == ("errno", errno.ENOENT)


def test_devices_are_denied_in_a_container_that_allows_them_by_a_wildcard(machine):
    entries, _ = machine.agent("devices").limit(denied=[ZERO])
    if not entries[0].endswith("tasks"):
        pytest.skip("it needs the devices controller of v1")
    container = Path(entries[0]).parent
    (container / "devices.deny").write_text("a")
    (container / "devices.allow").write_text("c *:* rwm")
    job = machine.job(machine.agent("devices", prefix=inside(container)).limit(denied=[FULL]))
    assert not job.can_open(FULL)


def test_a_new_kind_of_limit_reaches_running_processes(machine):
    agent = machine.agent("memory", "devices")
    job = machine.job(agent.limit(memory_mib=64))
    agent.limit(memory_mib=64, denied=[ZERO])
    assert not job.can_open(ZERO)


def test_cgroups_are_made_only_where_needed(machine):
    agent = machine.agent("memory")
    assert agent.limit() == [[], ""]
    assert machine.jobs() == []
    agent.limit(memory_mib=64)
    assert machine.jobs() == ["job-1"]


def test_nothing_is_left_behind_and_nothing_in_use_is_removed(either):
    agent = either.agent("devices")
    confinements = [agent.limit(job, CPUS[:1], 1, 64, [ZERO]) for job in range(4)]
    job = either.job(confinements[0])
    (Path(confinements[3][0][0]).parent / "its own").mkdir()
    assert agent("cgroups.remove(0), cgroups.remove(3), cgroups.remove(9), cgroups.close()") == (None,) * 4
    assert set(either.jobs()) == {"job-0", "job-1", "job-2"}
    agent = either.agent()
    agent("cgroups.sweep({1})")
    assert set(either.jobs()) == {"job-0", "job-1"}
    job.end()
    agent("cgroups.sweep(set()), cgroups.close()")
    assert either.cgroups() == []


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [(as_nobody(), "Permission denied"), (after("umount --all --lazy --types cgroup,cgroup2"), "is mounted")],
    ids=["unprivileged", "unmounted"],
)
def test_without_cgroups_jobs_are_unconfined_and_it_says_why(machine, prefix, reason):
    machine.agent(*ALL)("cgroups.close()")
    agent = machine.agent(prefix=prefix)
    assert agent.controls == set()
    assert reason in agent.lacks
    assert agent.limit(1, CPUS[:1], 1, 64, [ZERO]) == [[], ""]
    assert agent("cgroups.remove(1), cgroups.sweep(set()), cgroups.close()") == (None,) * 3
    assert machine.cgroups() == []


@pytest.mark.parametrize("why", ["not delegated", "not alone", "another user's", "only named like our leaf"])
def test_a_cgroup_that_is_not_ours_alone_is_not_rearranged(machine, unit, why):
    start = unit / "daemon" if why == "only named like our leaf" else unit
    start.mkdir(exist_ok=True)
    if why == "not alone":
        os.setxattr(unit, "trusted.delegate", b"1")
        machine.start(inside(unit))("0")
    elif why == "another user's":
        os.chown(unit, NOBODY, NOBODY)
    agent = machine.agent("devices", prefix=inside(start))
    assert agent.controls == {"devices"}
    assert "not delegated" in agent.lacks
    assert set(machine.cgroups()) == {start / machine.name, start, unit}
    assert not (unit / "cgroup.subtree_control").read_text().strip()
    assert not machine.job(agent.limit(denied=[ZERO])).can_open(ZERO)


@pytest.mark.parametrize("how", ["trusted.delegate", "user.delegate", "subgroup", "owner", "namespace"])
def test_a_delegated_cgroup_is_arranged_and_found_again(machine, unit, tmp_path, how):
    user = as_nobody() if how == "owner" else []
    start, later = inside(unit), inside(unit / "daemon")
    if how == "owner":
        for name in ("", "cgroup.procs", "cgroup.subtree_control"):
            os.chown(unit / name, NOBODY, NOBODY)
    elif how == "namespace":
        (point := tmp_path / "mount point").mkdir()
        start += after(f"mount -t cgroup2 none '{point}'", "--cgroup")
    else:
        os.setxattr(unit, "trusted.delegate" if how == "subgroup" else how, b"1")
    if how == "subgroup":
        (unit / "daemon").mkdir()
        start = later
    agent = machine.agent(prefix=start + user)
    assert agent.cgroup().endswith(f"{unit.name}/daemon")
    assert agent.controls - {"devices"} == offered(unit)
    if not agent.controls:
        pytest.skip(agent.lacks)

    agent.limit(1, CPUS[:1], 1, 32, [ZERO])
    job = machine.job([[f"{unit}/{machine.name}/job-1/cgroup.procs"]], prefix=later + user)
    if how == "namespace":
        later += ["nsenter", f"--target={agent.child.pid}", "--cgroup", "--mount", f"--wd={os.getcwd()}"]
    agent = machine.agent(prefix=later + user)
    agent.limit(1, CPUS[-1:], 1, 128, [FULL])
    assert job.take(64) == 64
    if "cpuset" in agent.controls:
        assert job.widest_cpus() == CPUS[-1:]
    if "devices" in agent.controls:
        assert (job.can_open(ZERO), job.can_open(FULL)) == (True, False)
    if "memory" in agent.controls:
        assert job.take(256) == -signal.SIGKILL
