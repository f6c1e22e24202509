"""Confines jobs to their memory, CPUs and devices, with whichever of cgroup v1 and v2 offers each.

It writes only to cgroups that it has made, and to a v2 cgroup that is delegated to it. All state is in the
kernel, so the next agent carries on where this one stopped.
"""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from supple.agent import devices

CONTROLLERS = {"memory": "memory", "cpuset": "cpuset", "quota": "cpu", "devices": "devices"}  # by control
LEAF = "daemon"  # v2 gives controllers only to the children of a cgroup that holds no process itself
PERIOD_MICROSECONDS = 100_000  # the kernel's default
DENIED_ATTRIBUTE = "trusted.denied"
NOT_MOUNTED = "no cgroup file system is mounted"


class Confinement(msgspec.Struct, array_like=True):
    entries: list[str]  # for `enter`
    oom_file: str  # for `oom_kills`


class Limits(NamedTuple):
    """One for each control. A false value is no limit."""

    memory: int  # bytes
    cpuset: str
    quota: int  # microseconds in a period
    devices: list[devices.Device]


class Place(NamedTuple):
    """The cgroup that this process is in, in one hierarchy."""

    path: str  # from the root of its cgroup namespace
    directory: str
    unified: bool  # v2
    controls: list[str]  # that the hierarchy may have


class Hierarchy(NamedTuple):
    path: str  # our cgroup in it, which holds those of the jobs
    unified: bool
    controls: list[str]


class Cgroups:
    def __init__(self, name: str) -> None:
        self.controls: set[str] = set()
        self._hierarchies: list[Hierarchy] = []
        self._reasons = dict.fromkeys(CONTROLLERS, NOT_MOUNTED)
        for place in _places():
            if offered := [control for control in place.controls if control not in self.controls]:
                self._settle(place, name, offered)

    @property
    def lacks(self) -> str:
        """Why the other controls do not work; empty if all do."""
        missing: dict[str, list[str]] = {}
        for control, reason in self._reasons.items():
            if control not in self.controls:
                missing.setdefault(reason, []).append(control)
        return "; ".join(f"{', '.join(controls)}: {reason}" for reason, controls in missing.items())

    def limit(self, job: int, cpus: list[int] | None, quota: int, memory_mib: int, denied: list[str]) -> Confinement:
        """Make or update the job's cgroups. A limit whose control does not work is left out.

        If the job holds more memory than its new limit and reclaim does not help, v2 kills processes until it
        fits; v1 pushes the excess into swap, or else keeps the old limit. A device that is already open stays
        usable. A limit that is new to the job reaches its running processes only if they are in one of its cgroups.
        """
        cpuset = ",".join(map(str, cpus)) if cpus and "cpuset" in self.controls else ""
        refused = list(map(devices.identify, denied)) if "devices" in self.controls else []
        limits = Limits(memory_mib << 20, cpuset, 0 if cpuset else quota * PERIOD_MICROSECONDS, refused)
        confinement = Confinement([], "")
        old: list[str] = []
        new: list[str] = []
        for path, unified, controls in self._hierarchies:
            group = f"{path}/job-{job}"
            wanted = [control for control in controls if getattr(limits, control)]
            if not wanted and not os.path.exists(group):
                continue
            made = _make(group)
            (new if made else old).append(group)
            # A new cgroup has no limits to lift, but on v1 nothing can enter it until its cpuset is filled in.
            for control in wanted if made and unified else controls:
                SETTERS[control][unified](group, limits)
            # Moving one thread spares the lock on all thread groups and its wait for RCU. Only v1 allows it.
            confinement.entries.append(f"{group}/{'cgroup.procs' if unified else 'tasks'}")
            if "memory" in controls:
                confinement.oom_file = f"{group}/{'memory.events' if unified else 'memory.oom_control'}"
        for group in new if old else ():
            _move_processes(old[0], group)
        return confinement

    def remove(self, job: int) -> None:
        for hierarchy in self._hierarchies:
            _remove(f"{hierarchy.path}/job-{job}")

    def sweep(self, keep: set[int]) -> None:
        kept = {f"job-{job}" for job in keep}
        for hierarchy in self._hierarchies:
            for name in set(_children(hierarchy.path)) - kept:
                _remove(f"{hierarchy.path}/{name}")

    def close(self) -> None:
        """A job's cgroup stays even if it is empty, and ours with it: a keeper may be about to enter it."""
        for hierarchy in self._hierarchies:
            with suppress(OSError):
                os.rmdir(hierarchy.path)

    def _settle(self, place: Place, name: str, offered: list[str]) -> None:
        path, reasons = "", {}
        try:
            path = f"{_make_room(place) if place.unified else place.directory}/{name}"
            _make(path)
            reasons = _prepare_v2(path) if place.unified else _prepare_v1(path, place.controls)
            reasons |= _probe(path, place.unified, [control for control in offered if control not in reasons])
        except OSError as error:
            reasons = dict.fromkeys(offered, _explain(error))
        for control in offered:
            # That v2 lacks a controller is no news if v1 has it.
            if control in reasons and self._reasons[control] == NOT_MOUNTED:
                self._reasons[control] = reasons[control]
        if working := [control for control in offered if control not in reasons]:
            self.controls.update(working)
            self._hierarchies.append(Hierarchy(path, place.unified, working))
        else:
            with suppress(OSError):
                os.rmdir(path)


def enter(entries: list[str]) -> None:
    """For a process with one thread."""
    for entry in entries:
        _write(entry, 0)


def can_visit(confinement: Confinement) -> bool:
    """Only v1 moves a process quickly, and under a memory limit the visitor might be the one to be killed."""
    return not confinement.oom_file and all(entry.endswith("/tasks") for entry in confinement.entries)


def leave(entries: list[str]) -> None:
    """After a visit, for the cgroup that holds those of the jobs."""
    enter([f"{entry.rsplit('/', 2)[0]}/tasks" for entry in entries])


def oom_kills(oom_file: str) -> int:
    """Since the cgroup was made."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", _read(oom_file), re.MULTILINE):
            return int(found[1])
    return 0


def _places() -> list[Place]:
    """Where this process is in each hierarchy that is mounted, with v2 last."""
    places = []
    with suppress(FileNotFoundError):  # a kernel without cgroups
        mounts = list(_mounts())
        for line in _read("/proc/self/cgroup").splitlines():
            _, names, path = line.split(":", 2)
            controls = [control for control, name in CONTROLLERS.items() if not names or name in names.split(",")]
            for kind, options, root, point in reversed(mounts):
                matches = kind == "cgroup" and options >= set(names.split(",")) if names else kind == "cgroup2"
                directory = os.path.normpath(f"{point}/{path.removeprefix(root)}")
                # A mount may show only part of its hierarchy, or be covered by another.
                if matches and f"{path}/".startswith(f"{root}/") and os.path.exists(f"{directory}/cgroup.procs"):
                    places.append(Place(path, directory, not names, controls))
                    break
    return sorted(places, key=lambda place: place.unified)


def _mounts() -> Iterator[tuple[str, set[str], str, str]]:
    for line in _read("/proc/self/mountinfo").split("\n"):
        if " - cgroup" in line:
            fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
            yield fields[-3], set(fields[-1].split(",")), fields[3].rstrip("/"), fields[4]


def _make_room(place: Place) -> str:
    """Return the v2 cgroup to put ours in, having had it pass on its controllers if it is ours to arrange."""
    path, directory = place.path, place.directory
    if os.path.basename(path) == LEAF:
        path, directory = os.path.dirname(path), os.path.dirname(directory)
    if not _delegated(path, directory) or _processes(directory) - {os.getpid()}:
        return place.directory
    if directory == place.directory:
        _make(f"{directory}/{LEAF}")
        _write(f"{directory}/{LEAF}/cgroup.procs", 0)
    _pass_on_controllers(directory)
    return directory


def _delegated(path: str, directory: str) -> bool:
    if not os.path.exists(f"{directory}/cgroup.type"):  # the machine's root, or above what is mounted
        return False
    marked = any(_attribute(directory, f"{space}.delegate") == "1" for space in ("trusted", "user"))
    return marked or path == "/" or os.stat(directory).st_uid == os.geteuid() != 0


def _pass_on_controllers(group: str) -> list[str]:
    names = [name for name in _read(f"{group}/cgroup.controllers").split() if name in CONTROLLERS.values()]
    _write(f"{group}/cgroup.subtree_control", " ".join(f"+{name}" for name in names))
    return names


def _prepare_v2(path: str) -> dict[str, str]:
    """Return why controls cannot work, for those where that is plain already."""
    parent = os.path.dirname(path)
    if _read(f"{path}/cgroup.type") != "domain":
        return dict.fromkeys(CONTROLLERS, f"{parent} is threaded")
    present = [*_pass_on_controllers(path), "devices"]
    reason = f"not delegated, or not to this process alone, in {parent}"
    return {control: reason for control, name in CONTROLLERS.items() if name not in present}


def _prepare_v1(path: str, controls: list[str]) -> dict[str, str]:
    if "cpuset" in controls:
        for kind in ("mems", "cpus"):
            _write(f"{path}/cpuset.{kind}", _read(f"{path}/../cpuset.effective_{kind}"))
    # Where only listed devices are allowed, a wildcard in the list silently outweighs a denial.
    if "devices" in controls and _read(f"{path}/devices.list") != "a *:* rwm":
        return {"devices": f"{os.path.dirname(path)} has a list of allowed devices"}
    return {}


def _probe(path: str, unified: bool, controls: list[str]) -> dict[str, str]:
    """Try each control, since too much can forbid one: capabilities, seccomp, how the kernel was built."""
    group, reasons = f"{path}/probe", {}
    _make(group)
    for control in controls:
        try:
            SETTERS[control][unified](group, Limits(0, "", 0, []))
        except OSError as error:
            reasons[control] = _explain(error)
    _remove(group)
    return reasons


def _explain(error: OSError) -> str:
    return f"{error.strerror} ({error.filename})" if error.filename else str(error.strerror)


def _memory_v1(group: str, limits: Limits) -> None:
    files = [f"{group}/memory.limit_in_bytes", f"{group}/memory.memsw.limit_in_bytes"]
    if not os.path.exists(files[1]):  # swap is not counted, so keep the job from being pushed into it
        _write(f"{group}/memory.swappiness", 0)
        files.pop()
    elif not 0 < limits.memory <= int(_read(files[1])):  # the first may never exceed the second
        files.reverse()
    try:
        for file in files:
            _write(file, limits.memory or -1)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise


def _memory_v2(group: str, limits: Limits) -> None:
    with suppress(FileNotFoundError):  # swap is not counted
        _write(f"{group}/memory.swap.max", 0 if limits.memory else "max")  # there is no limit on the sum
    _write(f"{group}/memory.max", limits.memory or "max")


def _cpuset_v1(group: str, limits: Limits) -> None:
    # Our own cgroup has these CPUs balanced. Asking again would rebuild the scheduler's domains twice a job.
    _write(f"{group}/cpuset.sched_load_balance", 0)
    _write(f"{group}/cpuset.mems", _read(f"{group}/../cpuset.effective_mems"))
    _write(f"{group}/cpuset.cpus", limits.cpuset or _read(f"{group}/../cpuset.effective_cpus"))


def _cpuset_v2(group: str, limits: Limits) -> None:
    # An empty list means the parent's too, but older kernels refuse it while the cgroup has processes.
    _write(f"{group}/cpuset.cpus", limits.cpuset or _read(f"{group}/../cpuset.cpus.effective"))


def _quota_v1(group: str, limits: Limits) -> None:
    try:
        _write(f"{group}/cpu.cfs_quota_us", limits.quota or -1)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _write(f"{group}/cpu.cfs_quota_us", -1)  # an ancestor's quota is lower


def _quota_v2(group: str, limits: Limits) -> None:
    _write(f"{group}/cpu.max", f"{limits.quota or 'max'} {PERIOD_MICROSECONDS}")


def _devices_v1(group: str, limits: Limits) -> None:
    """The kernel does not tell what is denied, and starting afresh would allow everything for a moment."""
    rules = {f"{kind} {major}:{minor} rwm" for kind, major, minor in limits.devices}
    for rule in rules:
        _write(f"{group}/devices.deny", rule)
    for rule in set(_attribute(group, DENIED_ATTRIBUTE).splitlines()) - rules:
        _write(f"{group}/devices.allow", rule)
    os.setxattr(group, DENIED_ATTRIBUTE, "\n".join(rules).encode())  # needs CAP_SYS_ADMIN, as the rules do


def _devices_v2(group: str, limits: Limits) -> None:
    devices.deny(group, limits.devices)


Setter = Callable[[str, Limits], None]
SETTERS: dict[str, tuple[Setter, Setter]] = {
    "memory": (_memory_v1, _memory_v2),
    "cpuset": (_cpuset_v1, _cpuset_v2),
    "quota": (_quota_v1, _quota_v2),
    "devices": (_devices_v1, _devices_v2),
}


def _move_processes(source: str, target: str) -> None:
    tried = {0}  # stands for a process of another PID namespace, and writing it would move us
    while pids := _processes(source) - _processes(target) - tried:  # repeated, since they may fork meanwhile
        tried |= pids
        for pid in pids:
            with suppress(ProcessLookupError):
                _write(f"{target}/cgroup.procs", pid)


def _processes(group: str) -> set[int]:
    return set(map(int, _read(f"{group}/cgroup.procs").split()))


def _children(group: str) -> list[str]:
    return next(os.walk(group), ("", [], []))[1]


def _make(group: str) -> bool:
    """Return whether it is new."""
    try:
        os.mkdir(group)
    except FileExistsError:
        return False
    os.chmod(group, 0o755)  # whatever the umask: runtimes such as Java's read their limits
    return True


def _remove(group: str) -> None:
    try:
        os.rmdir(group)
    except OSError:  # the job may have made cgroups of its own
        for directory, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)


def _attribute(group: str, name: str) -> str:
    try:
        return os.fsdecode(os.getxattr(group, name))
    except OSError:
        return ""


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read()).rstrip("\n")


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
