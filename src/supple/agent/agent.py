"""Carries out the controller's orders, and remembers each launch until the controller has stored its end."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from math import inf

from supple.agent.duties import Bind, Check, Start
from supple.agent.keepers import Keepers
from supple.agent.node import Node
from supple.agent.tenants import Tenants
from supple.protocol.orders import (
    PROLOG,
    Enforced,
    Forget,
    Health,
    Hook,
    Key,
    Launch,
    Leave,
    News,
    Order,
    Output,
    Place,
    Report,
    Rules,
    Share,
    Stop,
    Taken,
    Task,
)

log = logging.getLogger(__name__)

KEEP_OUTPUT_SECONDS = 3600.0
NO_JOB = 0  # in the key of a health check


class Agent:
    def __init__(self, node: Node, keepers: Keepers, tenants: Tenants, tell: Callable[[News], None]) -> None:
        self.reports: dict[Key, Report] = {}
        self.untaken: dict[Key, list[Output]] = {}  # to send again on a new link
        self.health: str | None = None
        self.rules: Rules | None = None
        self.leaving = ""  # the reason, once it has been told to
        self._node, self._keepers, self._tenants, self._tell = node, keepers, tenants, tell
        self._variables = os.fsencode(f"SUPPLE_HOME={node.home}\0SLURMD_NODENAME={node.name}")
        self._check_at = 0.0
        self._left_over: deque[tuple[float, Key]] = deque()

    def obey(self, order: Order, launch: Launch | None, blobs: Mapping[bytes, bytes]) -> None:
        if isinstance(order, Place) and launch:
            self._place(order, launch, blobs)
        elif isinstance(order, Hook):
            self._hook(order)
        elif isinstance(order, Forget):
            self._forget(order)
        elif isinstance(order, Stop):
            self._keepers.tell(order)
        elif isinstance(order, Taken) and order.key in self.untaken:
            self.untaken[order.key] = [chunk for chunk in self.untaken[order.key] if chunk.number > order.number]
            self._keepers.tell(order)
        elif isinstance(order, Share):
            self._rebind(order.job, lambda: self._tenants.reshare(order))
        elif isinstance(order, Rules):
            self._follow(order)
        elif isinstance(order, Leave):
            self.leaving = order.reason

    def observe(self, seen: Report | Output) -> None:
        if isinstance(seen, Output):
            self.untaken.setdefault(seen.key, []).append(seen)
        elif seen.key[0] == NO_JOB:
            self._checked(seen)
            return
        else:
            self.reports[seen.key] = seen
            if seen.ended:
                self._rebind(seen.key[0], lambda: self._tenants.leave(seen.key))
        self._tell(seen)

    def tend(self, now: float) -> float:
        """Start the health check when it is due. Returns when to call again."""
        if not (self.rules and self.rules.hooks.health and self._node.hardware.cpus):
            return inf
        if now >= self._check_at:
            self._check_at = inf
            hooks, key = self.rules.hooks, (NO_JOB, time.time_ns())
            self._start(Check(key, "health check", hooks.health, hooks.timeout_seconds, self._variables))
        return self._check_at

    def _follow(self, rules: Rules) -> None:
        if self.rules is None:
            self._tenants.keep_only({key for key, report in self.reports.items() if not report.ended})
        elif self.rules.hooks != rules.hooks:
            self._check_at = 0.0
        self.rules = rules
        self._tell(Enforced(self._tenants.follow(rules)))

    def _hook(self, hook: Hook) -> None:
        if self.rules and hook.key not in self.reports:
            hooks, self.reports[hook.key] = self.rules.hooks, Report(hook.key)
            line, variables = hooks.prolog if hook.name == PROLOG else hooks.epilog, [hook.variables, self._variables]
            self._start(Check(hook.key, hook.name, line, hooks.timeout_seconds, b"\0".join(variables)))

    def _forget(self, order: Forget) -> None:
        """Output that is yet to be taken is kept for a while longer."""
        key, now = order.key, time.monotonic()
        if key in self.reports and self.reports[key].ended:
            del self.reports[key]
            self._keepers.forget(key, order.tidy)
            if self.untaken.get(key):
                self._left_over.append((now, key))
            else:
                self.untaken.pop(key, None)
        while self._left_over and now - self._left_over[0][0] > KEEP_OUTPUT_SECONDS:
            del self.untaken[self._left_over.popleft()[1]]

    def _checked(self, report: Report) -> None:
        if report.ended:
            self._keepers.forget(report.key, tidy=False)
            self._check_at = time.monotonic() + (self.rules.hooks.check_seconds if self.rules else 0.0)
            if report.error != self.health:
                self.health = report.error
                self._tell(Health(report.error))

    def _place(self, place: Place, launch: Launch, blobs: Mapping[bytes, bytes]) -> None:
        tasks = [task for task in place.tasks if (launch.job, task.serial) not in self.reports]
        if not (tasks and self.rules):
            return
        try:
            for bind in self._tenants.admit(launch, place.share, tasks):
                self._keepers.tell(bind)
        except OSError as error:
            for task in tasks:
                self._fail((launch.job, task.serial), f"cannot set up its cgroup: {error}")
            return
        script, environment, rules = blobs.get(launch.script, b""), blobs.get(launch.environment, b""), self.rules
        patience = min(rules.adopt_seconds, rules.lease_seconds) if launch.fenced else rules.adopt_seconds
        for task in tasks:
            key, variables = (launch.job, task.serial), self._task_variables(place, task)
            self.reports[key] = Report(key)
            limits = self._tenants.cpus(key), self._tenants.confinement(launch.job)
            self._start(Start(key, launch, task, script, environment, variables, *limits, patience))

    def _task_variables(self, place: Place, task: Task) -> bytes:
        return (
            self._variables
            + (
                f"\0SUPPLE_RANK={task.rank}\0SLURM_PROCID={task.number}\0SLURM_LOCALID={task.local}"
                f"\0SLURM_NODEID={place.position}\0SLURM_CPUS_ON_NODE={place.cpus}"
                f"\0CUDA_VISIBLE_DEVICES={','.join(task.gpus)}"
            ).encode()
        )

    def _rebind(self, job: int, change: Callable[[], list[Bind]]) -> None:
        try:
            for bind in change():
                self._keepers.tell(bind)
        except OSError as error:
            log.warning("cannot change the limits of job %d: %s", job, error)

    def _start(self, duty: Start | Check) -> None:
        try:
            self._keepers.start(duty)
        except OSError as error:
            self._fail(duty.key, f"cannot start a keeper process: {error.strerror}")

    def _fail(self, key: Key, problem: str) -> None:
        self.observe(Report(key, ended=time.time(), error=problem, fatal=True))
