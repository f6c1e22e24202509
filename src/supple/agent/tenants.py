"""The jobs that have processes on this node, and the CPUs, memory and GPUs that each is held to."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from supple.agent.cgroups import Cgroups, Confinement
from supple.agent.cores import Cores
from supple.agent.duties import Bind
from supple.agent.node import Node
from supple.protocol.orders import Key, Launch, Needs, Rules, Share, Task

log = logging.getLogger(__name__)


class Tenant(Struct):
    """It is noted in a file for the next agent."""

    needs: Needs
    share: Share
    bound: bool
    slices: int
    tasks: dict[int, tuple[int, int]] = {}  # by serial: the rank, and the slice of that unit
    cpus: dict[int, list[int]] = {}  # by rank
    confinement: Confinement | None = None

    @property
    def gpus(self) -> tuple[dict[int, list[str]], list[str]]:
        """Those of each rank, and those for the node as a whole."""
        each, names = self.needs.gpus, self.share.gpus
        first = len(names) - each * len(self.share.ranks)
        return {rank: names[first + at * each :][:each] for at, rank in enumerate(self.share.ranks)}, names[:first]

    def cpus_of(self, serial: int) -> list[int]:
        rank, part = self.tasks[serial]
        if self.slices and (unit := self.cpus.get(rank)):
            each = max(len(unit) // self.slices, 1)
            return unit[part * each :][:each] or unit
        return [cpu for unit in self.cpus.values() for cpu in unit]


class Tenants:
    def __init__(self, node: Node, joined: bool, cgroups: Cgroups) -> None:
        self._node, self._joined = node, joined
        self._cores = Cores(node.hardware)
        self._cgroups = cgroups
        self._controls: set[str] = set()
        self._binds = False
        self._tenants: dict[int, Tenant] = {}
        for name in os.listdir(node.directory):
            if name.endswith(".tenant"):
                self._restore(f"{node.directory}/{name}")

    def follow(self, rules: Rules) -> list[str]:
        """Returns what is enforced from now on."""
        hardware = self._node.hardware
        # Two users' own clusters on one workstation would both begin with its first core.
        self._binds = bool(hardware.domains) and (
            self._joined or rules.multi_user if rules.bind is None else rules.bind
        )
        self._controls = set(self._cgroups.controls) if rules.confine else set()
        if hardware.cpus * self._node.sharers > len(os.sched_getaffinity(0)):
            self._controls.discard("quota")  # its CPUs are only numbers
        if not self._binds:
            self._controls.discard("cpuset")
        if not any(gpu.device for gpu in hardware.gpus):
            self._controls.discard("devices")
        names = {"cpuset": "cpus", "quota": "cpus", "memory": "memory", "devices": "gpus"}
        if rules.confine and self._cgroups.lacks and hardware.cpus:
            log.info("not all limits can be enforced: %s", self._cgroups.lacks)
        return sorted({names[control] for control in self._controls} | ({"binding"} if self._binds else set()))

    def admit(self, launch: Launch, share: Share, tasks: list[Task]) -> list[Bind]:
        """Returns the changes for tasks that already run."""
        tenant, needs = self._tenants.get(launch.job), launch.needs
        if tenant is None:
            if not (self._binds or self._controls - (set() if needs.memory or needs.node_memory else {"memory"})):
                return []
            tenant = self._tenants[launch.job] = Tenant(needs, share, self._binds, launch.slices)
        tenant.share, running = share, set(tenant.tasks)
        tenant.tasks |= {task.serial: (task.rank, task.number % (launch.slices or 1)) for task in tasks}
        return [bind for bind in self._arrange(tenant) if bind.key[0] != launch.job or bind.key[1] in running]

    def reshare(self, share: Share) -> list[Bind]:
        tenant = self._tenants.get(share.job)
        if tenant is None or not share.ranks or share == tenant.share:
            return []
        tenant.share = share
        return self._arrange(tenant)

    def cpus(self, key: Key) -> list[int]:
        return self._tenants[key[0]].cpus_of(key[1]) if key[0] in self._tenants else []

    def confinement(self, job: int) -> Confinement | None:
        return self._tenants[job].confinement if job in self._tenants else None

    def leave(self, key: Key) -> list[Bind]:
        job, tenant = key[0], self._tenants.get(key[0])
        if tenant is None or not tenant.tasks.pop(key[1], None) or tenant.tasks:
            return []
        del self._tenants[job]
        self._cgroups.remove(job)
        with suppress(FileNotFoundError):
            os.unlink(self._note(job))
        return self._settle(self._cores.release(job) - {job}) if tenant.bound else []

    def keep_only(self, running: set[Key]) -> None:
        """Of the launches that an earlier agent has noted."""
        for key in {(job, serial) for job, tenant in self._tenants.items() for serial in tenant.tasks} - running:
            self.leave(key)
        self._cgroups.sweep(set(self._tenants))

    def close(self) -> None:
        self._cgroups.close()

    def _arrange(self, tenant: Tenant) -> list[Bind]:
        """Others may have to move, to make room near a GPU."""
        job, (units, shared) = tenant.share.job, tenant.gpus
        moved = self._cores.assign(job, units, tenant.needs.cpus, shared) if tenant.bound else set()
        return self._settle([*(moved - {job}), job])

    def _settle(self, jobs: Iterable[int]) -> list[Bind]:
        binds = []
        for job in jobs:
            tenant = self._tenants[job]
            if tenant.bound:
                before = {serial: tenant.cpus_of(serial) for serial in tenant.tasks}
                tenant.cpus = self._cores.of(job)
                after = {serial: tenant.cpus_of(serial) for serial in tenant.tasks}
                binds += [Bind((job, serial), cpus) for serial, cpus in after.items() if cpus != before[serial]]
            self._confine(tenant)
            with open(f"{self._note(job)}.new", "wb") as file:
                file.write(msgspec.msgpack.encode(tenant))
            os.replace(file.name, self._note(job))
        return binds

    def _confine(self, tenant: Tenant) -> None:
        share, needs, controls = tenant.share, tenant.needs, self._controls
        cpus = [cpu for unit in tenant.cpus.values() for cpu in unit] if "cpuset" in controls else []
        quota = needs.cpus * len(share.ranks) if "quota" in controls else 0
        memory = needs.memory * len(share.ranks) + needs.node_memory if "memory" in controls else 0
        gpus = self._node.hardware.gpus if "devices" in controls else ()
        own = {gpu.device for gpu in gpus if gpu.name in share.gpus}  # MIG instances share one
        denied = [gpu.device for gpu in gpus if gpu.device not in own and os.path.exists(gpu.device)]
        if cpus or quota or memory or gpus:
            tenant.confinement = self._cgroups.limit(share.job, cpus or None, quota, memory, denied)

    def _restore(self, path: str) -> None:
        with open(path, "rb") as file:
            tenant = msgspec.msgpack.decode(file.read(), type=Tenant)
        self._tenants[tenant.share.job] = tenant
        if tenant.bound:
            units, shared = tenant.gpus
            self._cores.restore(tenant.share.job, units, tenant.needs.cpus, shared, tenant.cpus)

    def _note(self, job: int) -> str:
        return f"{self._node.directory}/{job}.tenant"
