"""Starts, restarts and stops the controller and the agents on its machine."""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from msgspec import msgpack
from msgspec.structs import asdict, replace

from supple.client.config import check_layout, checked
from supple.client.connection import Connection, NoController
from supple.core.entities import NODE
from supple.core.errors import SuppleError, UsageError
from supple.protocol import calls
from supple.protocol.channel import dial
from supple.protocol.home import Address, Home, new_address, this_host
from supple.protocol.keys import Keys
from supple.protocol.settings import Settings, stored_settings
from supple.version import __version__

IDLE_SECONDS = 600.0
READY_SECONDS = 60.0
SILENT_SECONDS = 10.0
LOGIN_NODE = (
    "this looks like the login node of a shared cluster, so Supple runs no jobs here; "
    "to use this machine anyway, run `supple up --nodes 1`"
)


def up(home: Home, changes: Mapping[str, object], takeover: bool = False, restart: bool = False) -> None:
    """Start whatever is not running, with these changes to the settings that the cluster had."""
    with _exclusively(home), closing(Connection(home, direct=True)) as connection:
        if takeover and (address := home.read(home.address_file, Address)) and address.host != this_host():
            home.write(home.address_file, new_address())
        old = stored_settings(home)
        new = checked(asdict(old) | {"idle_seconds": 0.0} | dict(changes))
        was_up = home.address() is not None
        check_layout(new)
        _check_not_joined(home)
        if was_up and (restart or _release(connection) not in (None, __version__)):
            _end_daemons(home, "controller", "agent")
        moves = (new.listen, new.advertise) != (old.listen, old.advertise)
        strands = was_up and moves and _has_joined_nodes(home, connection)
        if was_up and (obstacle := _obstacle(new, old, strands)):
            _start(home, connection, old)
            if connection.call(calls.Status(), calls.ClusterInfo).running:
                raise SuppleError(f"running jobs keep the cluster as it is; {obstacle} until they end")
            connection.call(calls.Down(cancel=False), int)
            was_up = False
        elif was_up and moves:
            _end_daemons(home, "controller")
        _start_or_undo(home, connection, new, old if was_up else None)


def up_on_demand(home: Home) -> str:
    """Start the cluster as it was, or else one that stops when idle. Returns a message for the user, if any."""
    with _exclusively(home), closing(Connection(home, direct=True)) as connection:
        settings = home.read(home.settings_file, Settings)
        login = settings is None and _on_login_node()
        known = home.address() and settings
        settings = settings or Settings(nodes=0 if login else None, idle_seconds=IDLE_SECONDS)
        _start_or_undo(home, connection, settings, settings if known else None)
    return LOGIN_NODE if login else ""


def down(home: Home, cancel: bool) -> int | None:
    """Returns how many jobs stay queued for the next start, or None if the cluster was not up."""
    if not os.path.isdir(home.path):
        return None
    with _exclusively(home), closing(Connection(home, direct=True)) as connection:
        if home.address() is None:
            if not home.is_startable:
                raise SuppleError("this machine has only an agent; run `supple down` on the controller's")
            return None
        settings = stored_settings(home)
        _start_controller(home, connection)
        if connection.call(calls.Status(), calls.ClusterInfo).running:
            _start_agents(home, connection, settings)  # only its agent can end a job, or say that it has ended
        pending = connection.call(calls.Down(cancel), int)
        if (
            pending or settings.listen or settings.multi_user
        ):  # they were accepted for this layout, or others rely on it
            home.write(home.settings_file, replace(settings, idle_seconds=0.0))
        else:
            with suppress(FileNotFoundError):
                os.unlink(home.settings_file)
        return pending


def stopped_when_idle(home: Home) -> bool:
    return home.is_startable and stored_settings(home).idle_seconds > 0


def _obstacle(new: Settings, old: Settings, strands: bool) -> str:
    """Why the daemons that run under the old settings cannot stay, or an empty string."""
    if strands:
        return "the address in its nodes' join files cannot change"
    if new.lease_seconds < old.lease_seconds:
        return "lease_seconds cannot be lowered"  # a node that is cut off would not hear of it
    if new.multi_user != old.multi_user:
        return "multi_user cannot change"
    if old.nodes != 0 and ((new.cpus, new.gpus) != (old.cpus, old.gpus) or set(old.node_names) - set(new.node_names)):
        return "this machine's nodes can be added to, but not changed,"
    return ""


def _has_joined_nodes(home: Home, connection: Connection) -> bool:
    try:
        _start_controller(home, connection)
    except SuppleError:  # the old address may be the very thing that no longer works
        return False
    return any(node.joined for node in connection.call(calls.Nodes(), list[calls.NodeInfo]))


def _check_not_joined(home: Home) -> None:
    """A second cluster would offer the same CPUs, and take over this machine's commands."""
    keys = home.read(home.file("keys.json"), Keys)
    for address in home.entrances():
        if address.relays and address.relays != (keys and keys.controller.public):
            with suppress(OSError), dial(address.socket):
                raise SuppleError("this machine has joined a cluster; run `supple up` on the controller's")


def _check_names(nodes: list[calls.NodeInfo], settings: Settings) -> None:
    local = set(settings.node_names)
    for name in (node.name for node in nodes if node.joined):
        kind = settings.entities[name].kind if name in settings.entities else NODE
        if name in local or kind != NODE:
            other = "a node on this machine" if name in local else f"a {kind}"
            raise UsageError(f"{name} has joined from another machine, so {other} cannot have that name")


def _release(connection: Connection) -> str | None:
    """That of the controller, if one answers."""
    try:
        return connection.call(calls.Status(), calls.ClusterInfo).version
    except NoController:
        return None


def _end_daemons(home: Home, *kinds: str) -> None:
    """To jobs this is the same as a crash, which they outlast. It needs no protocol, so it works on any release."""
    wanted = [["-m", f"supple.{kind}", home.path, *node] for kind, *node in map(str.split, kinds)]
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(os.pidfd_open(int(name))) as process:
            with open(f"/proc/{name}/cmdline", "rb") as line, open(f"/proc/{name}/comm") as title:
                words = os.fsdecode(line.read()).split("\0")
                ours = os.fstat(line.fileno()).st_uid == os.geteuid() and (words[1:4] in wanted or words[1:5] in wanted)
                if not ours or title.read().strip() not in ("supple-control", "supple-agent"):  # keepers stay
                    continue
            signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
            select.select([process], [], [], READY_SECONDS)


@contextmanager
def _exclusively(home: Home) -> Iterator[None]:
    """One `up` or `down` at a time."""
    if not sys.platform.startswith("linux"):
        raise SuppleError("running jobs needs Linux")
    home.prepare()
    try:
        lock = os.open(home.file("lock"), os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise home.unusable(error) from None
    with open(lock, "wb"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _start_or_undo(home: Home, connection: Connection, settings: Settings, before: Settings | None) -> None:
    """Settings that do not work must not be left for the next start."""
    stored = home.read(home.settings_file, Settings)
    try:
        _start(home, connection, settings)
    except SuppleError as error:
        if not isinstance(error, UsageError) and (settings.listen == (stored or Settings()).listen):
            raise
        home.write(home.settings_file, stored or Settings())
        with suppress(SuppleError):
            if before:
                _start(home, connection, before)
            else:
                _start_controller(home, connection)
                connection.call(calls.Down(cancel=False), int)
        raise


def _start(home: Home, connection: Connection, settings: Settings) -> None:
    home.prepare(settings.multi_user)
    _claim(home)
    if home.read(home.settings_file, Settings) != settings:
        home.write(home.settings_file, settings)
    _start_controller(home, connection)
    if settings.listen:
        _check_names(connection.call(calls.Nodes(), list[calls.NodeInfo]), settings)
    connection.call(calls.Adopt(msgpack.encode(settings)), bool)
    _start_agents(home, connection, settings)


def _claim(home: Home) -> None:
    """Record this host as the controller's, unless another already is."""
    address = home.address()
    if address and address.is_ours:
        return
    fresh = new_address()
    try:
        home.write(home.address_file, fresh, replace=address is not None)
    except OSError as error:
        os.rmdir(fresh.runtime)
        if not isinstance(error, FileExistsError) or home.address() is None:
            raise


def _start_controller(home: Home, connection: Connection) -> None:
    if _release(connection) is None:
        _claim(home)
        if problem := _outcome(_spawn("controller", home.path)):
            raise SuppleError(problem)


def _start_agents(home: Home, connection: Connection, settings: Settings) -> None:
    def missing() -> list[str]:
        up = {node.name for node in connection.call(calls.Nodes(), list[calls.NodeInfo]) if node.agent_pid}
        return [name for name in settings.node_names if name not in up]

    deadline = time.monotonic() + READY_SECONDS
    restart_at = time.monotonic() + SILENT_SECONDS
    while names := missing():
        if time.monotonic() > restart_at:  # those of an earlier release cannot join
            _end_daemons(home, *[f"agent {name}" for name in names])
            restart_at = deadline
        if time.monotonic() > deadline:
            raise SuppleError(f"the agent of {names[0]} did not join; see {home.file(f'logs/agent-{names[0]}.log')}")
        # An agent that finds its node already served exits, so starting one too many is harmless.
        for first in range(0, len(names), 16):
            batch = [_spawn("agent", home.path, name) for name in names[first : first + 16]]
            if problems := [problem for agent in batch if (problem := _outcome(agent))]:
                raise UsageError(problems[0])
        joined_by = time.monotonic() + 1.0
        while missing() and time.monotonic() < joined_by:
            time.sleep(0.005)


def _spawn(daemon: str, *arguments: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", f"supple.{daemon}", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        start_new_session=True,
    )


def _outcome(daemon: "subprocess.Popen[bytes]") -> str:
    """Why it could not start, or an empty string once it is ready."""
    return os.fsdecode(daemon.communicate()[0]).strip()


def _on_login_node() -> bool:
    if "SLURM_JOB_ID" in os.environ or "OAR_JOB_ID" in os.environ:
        return False
    for probe in (["scontrol", "ping"], ["oarstat", "--user"]):
        if shutil.which(probe[0]):
            with suppress(OSError, subprocess.TimeoutExpired):
                if subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=5).returncode == 0:
                    return True
    return False
