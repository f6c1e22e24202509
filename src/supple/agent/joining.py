"""`supple agent --join`: an agent that reaches its controller over the network."""

import gc
import logging
import os
import shutil
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

from supple.agent import hardware
from supple.agent.daemon import Daemon
from supple.agent.node import Node
from supple.core.errors import SuppleError, UsageError
from supple.protocol.daemon import lock_directory, name_process, start_log
from supple.protocol.frames import Endpoint
from supple.protocol.home import Address, Home, new_address, set_access
from supple.protocol.hub import Hub, Link
from supple.protocol.keys import read_join_file
from supple.protocol.wire import Dialer, Listener, Wire, new_key_pair, resolved

log = logging.getLogger(__name__)


class Network:
    """The way to a controller on another machine. With a `port`, others may come by way of this agent."""

    distant = True

    def __init__(self, wire: Wire, hub: Hub, path: str, name: str, port: int | None) -> None:
        self.endpoint: Endpoint | None = None
        self._wire, self._hub, self._path, self._name, self._port = wire, hub, path, name, port
        self._join = read_join_file(path)
        self._listener: Listener | None = None

    def dial(self, relay: Endpoint | None) -> Link:
        if relay is None:
            with suppress(UsageError):  # it may be half copied just now
                if (join := read_join_file(self._path)).controller == self._join.controller:
                    self._join = join
            relay = Endpoint("", resolved(self._join.host, self._join.port), self._join.port, self._join.controller)
            if self._port is not None:
                self._listen(_own_address(relay), self._port)
        return Dialer(self._wire, self._hub, relay, self._join.agents)

    def admit(self, keys: list[str]) -> Sequence[Link]:
        return self._listener.admit(keys) if self._listener else ()

    def _listen(self, address: str, port: int) -> None:
        if self.endpoint and self.endpoint.host == address:
            return
        if self._listener:
            self._listener.close()
        self._listener, self.endpoint, pair = None, None, new_key_pair()
        try:
            self._listener = Listener(self._wire, self._hub, address, port, pair)
        except OSError as error:
            log.warning("not relaying, since it cannot listen on %s port %d: %s", address, port, error.strerror)
            self._port = None
        else:
            self.endpoint = Endpoint(self._name, address, self._listener.port, pair.public)


def _own_address(controller: Endpoint) -> str:
    """That of the interface which faces the controller, so that an agent listens on no other. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in controller.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((controller.host, controller.port))
        return str(probe.getsockname()[0])


class Entrance:
    """The agent's directory on this machine's own disk, and the notes by which clients and its successor find it."""

    def __init__(self, home: Home, name: str, cluster: str) -> None:
        home.prepare()
        os.makedirs(home.agents, 0o700, exist_ok=True)
        self._home, self._note = home, f"{home.agents}/{name}.json"
        address = home.read(self._note, Address)
        self._new = not (address and address.is_ours and address.relays == cluster)
        if address is None or self._new:
            home.write(self._note, address := new_address(cluster), mode=0o644)  # the directories guard it
        if not lock_directory(address.runtime):
            raise SuppleError(f"an agent named {name} already runs here; stop it, or give this one another --name")
        self.address = address
        self._for_jobs = Home(address.runtime)
        home.write(self._for_jobs.address_file, address)

    def open(self, multi_user: bool) -> None:
        self._new = False
        self.note_problem("")
        set_access(self.address, self._for_jobs.address_file, multi_user)
        if multi_user:
            self._home.prepare(multi_user=True)
            for directory in (os.path.dirname(self._home.agents), self._home.agents):
                os.chmod(directory, 0o755)

    def note_problem(self, problem: str) -> None:
        with suppress(OSError), open(self.address.problem_file, "w") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(problem)

    def close(self) -> None:
        """One that was never let in leaves nothing behind."""
        self.note_problem("")
        if self._new:
            os.unlink(self._note)
            shutil.rmtree(self.address.runtime)


def run(home: Home, path: str, name: str, cpus: int | None, gpus: int | None, port: int | None) -> None:
    """Serve until a signal comes. Running jobs then wait for the next agent."""
    os.umask(0o077)
    path, found = os.path.abspath(path), hardware.discover(cpus, gpus)
    cluster = read_join_file(path).controller
    entrance = Entrance(home, name, cluster)
    os.chdir("/")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    name_process("supple-agent")
    start_log()
    gc.set_threshold(700)
    hub, directory = Daemon.new_hub(), entrance.address.runtime
    way = Network(Wire(hub), hub, path, name, port)
    daemon = Daemon(hub, way, Node(name, found, directory, home=directory))
    daemon.take_clients(entrance.address.socket, entrance)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            daemon.serve()
    finally:
        daemon.close()
        entrance.close()
