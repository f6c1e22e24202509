"""Starts and stops the one-machine cluster."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from msgspec import msgpack
from msgspec.structs import asdict, replace

from supple.client.config import checked
from supple.client.connection import Connection, NoController
from supple.core.errors import SuppleError, UsageError
from supple.protocol import calls
from supple.protocol.home import Address, Home, this_host
from supple.protocol.settings import Settings, stored_settings

IDLE_SECONDS = 600.0
READY_SECONDS = 60.0
LOGIN_NODE = (
    "this looks like the login node of a shared cluster, so Supple runs no jobs here; "
    "to use this machine anyway, run `supple up --nodes 1`"
)


def up(home: Home, changes: Mapping[str, object], takeover: bool = False) -> None:
    """Start whatever is not running, with these changes to the settings that the cluster had."""
    with _exclusively(home), closing(Connection(home)) as connection:
        if takeover and (address := home.read(home.address_file, Address)) and address.host != this_host():
            home.write(home.address_file, _new_address())
        old = stored_settings(home)
        new = checked(asdict(old) | {"idle_seconds": 0.0} | dict(changes))
        was_up = home.address() is not None
        _check_nodes(new)
        if was_up and not _extends(new, old):
            _start(home, connection, old)
            if connection.call(calls.Status(), calls.ClusterInfo).running:
                raise SuppleError("running jobs keep the cluster as it is; only --nodes can be raised until they end")
            connection.call(calls.Down(cancel=False), int)
            was_up = False
        _start_or_undo(home, connection, new, old if was_up else None)


def up_on_demand(home: Home) -> str:
    """Start the cluster as it was, or else one that stops when idle. Returns a message for the user, if any."""
    with _exclusively(home), closing(Connection(home)) as connection:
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
    with _exclusively(home), closing(Connection(home)) as connection:
        if home.address() is None:
            return None
        settings = stored_settings(home)
        _start_controller(home, connection)
        if connection.call(calls.Status(), calls.ClusterInfo).running:
            _start_agents(home, connection, settings)  # only its agent can end a job, or say that it has ended
        pending = connection.call(calls.Down(cancel), int)
        if pending:  # they were accepted for this layout
            home.write(home.settings_file, replace(settings, idle_seconds=0.0))
        else:
            with suppress(FileNotFoundError):
                os.unlink(home.settings_file)
        return pending


def stopped_when_idle(home: Home) -> bool:
    return stored_settings(home).idle_seconds > 0


def _extends(new: Settings, old: Settings) -> bool:
    """Whether the daemons that run under the old settings can stay."""
    if old.nodes == 0:
        return (new.lease_seconds, new.adopt_seconds) == (old.lease_seconds, old.adopt_seconds)
    same = replace(new, nodes=old.nodes, idle_seconds=old.idle_seconds, terms=old.terms) == old
    return same and set(old.node_names) <= set(new.node_names)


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
    except UsageError:
        home.write(home.settings_file, stored or Settings())
        if before is None:
            with suppress(SuppleError):
                connection.call(calls.Down(cancel=False), int)
        raise


def _start(home: Home, connection: Connection, settings: Settings) -> None:
    _claim(home)
    if home.read(home.settings_file, Settings) != settings:
        home.write(home.settings_file, settings)
    _start_controller(home, connection)
    connection.call(calls.Adopt(msgpack.encode(settings.terms)), bool)
    _start_agents(home, connection, settings)


def _check_nodes(settings: Settings) -> None:
    terms, names = settings.terms, set(settings.node_names)
    for kind, tables in (("partitions", terms.partitions), ("reservations", terms.reservations)):
        for name, table in tables.items():
            if unknown := set(table.nodes) - names:
                raise UsageError(f"{kind}.{name} names the node {min(unknown)}, which the cluster does not have")
    for name, reservation in terms.reservations.items():
        if settings.cpus and (reservation.cpus or 0) > settings.cpus:
            raise UsageError(
                f"reservations.{name} takes {reservation.cpus} CPUs on each node, which has {settings.cpus}"
            )


def _claim(home: Home) -> None:
    """Record this host as the controller's, unless another already is."""
    address = home.address()
    if address and _is_private(address.runtime):
        return
    fresh = _new_address()
    try:
        home.write(home.address_file, fresh, replace=address is not None)
    except OSError as error:
        os.rmdir(fresh.runtime)
        if not isinstance(error, FileExistsError) or home.address() is None:
            raise


def _new_address() -> Address:
    # Not TMPDIR or XDG_RUNTIME_DIR: the one may be shared or too long for a socket, the other goes at logout.
    return Address(this_host(), tempfile.mkdtemp(prefix="supple-", dir="/tmp"))


def _is_private(directory: str) -> bool:
    """After a reboot it may be gone, and another user may have taken its name."""
    try:
        status = os.lstat(directory)
    except FileNotFoundError:
        return False
    return status.st_uid == os.geteuid() and status.st_mode & 0o170777 == 0o040700


def _start_controller(home: Home, connection: Connection) -> None:
    try:
        connection.call(calls.Status(), calls.ClusterInfo)
    except NoController:
        _claim(home)
        if problem := _outcome(_spawn("controller", home.path)):
            raise SuppleError(problem) from None


def _start_agents(home: Home, connection: Connection, settings: Settings) -> None:
    def missing() -> list[str]:
        up = {node.name for node in connection.call(calls.Nodes(), list[calls.NodeInfo]) if node.agent_pid}
        return [name for name in settings.node_names if name not in up]

    deadline = time.monotonic() + READY_SECONDS
    while names := missing():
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
