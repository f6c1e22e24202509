"""An agent on the controller's machine: `python -m supple.agent HOME NODE`, as `supple up` starts it."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from supple.agent import hardware
from supple.agent.daemon import Daemon
from supple.agent.node import Node
from supple.core.errors import SuppleError
from supple.protocol.channel import Channel, dial
from supple.protocol.daemon import lock_directory, run_daemon
from supple.protocol.frames import DOWNS, Endpoint
from supple.protocol.home import PASSABLE, Address, Home
from supple.protocol.hub import Link
from supple.protocol.orders import LEASE_SHARE
from supple.protocol.settings import stored_settings

log = logging.getLogger(__name__)


class Local:
    """The way to a controller on this machine."""

    distant = False
    endpoint: Endpoint | None = None

    def __init__(self, home: Home, address: Address, node: Node, lease_seconds: float) -> None:
        self._home, self._address, self._directory = home, address, node.directory
        self._hub = Daemon.new_hub()
        self._daemon = Daemon(self._hub, self, node, lease_seconds)

    def dial(self, relay: Endpoint | None) -> Link:
        try:
            channel = Channel(dial(self._address.socket), DOWNS)
        except OSError:
            with suppress(OSError, SuppleError):  # a network file system may be away for a while
                moved = self._home.read(self._home.address_file, Address) != self._address
                if moved or not os.path.exists(self._directory):
                    self._daemon.agent.leaving = "the cluster is gone"
            raise
        self._hub.add(channel)
        return channel

    def admit(self, keys: list[str]) -> Sequence[Link]:
        return ()

    def serve(self) -> None:
        self._daemon.serve()
        log.info("leaving: %s", self._daemon.agent.leaving)
        if self._daemon.close():
            shutil.rmtree(self._directory, ignore_errors=True)
        os._exit(0)  # the controller takes the closing of our socket for our end


def _prepare(home: Home, name: str) -> Callable[[], None]:
    address, settings = home.address(), stored_settings(home)
    if address is None:
        raise SuppleError(f"no cluster is up in {home.path}")
    directory, names = f"{address.runtime}/node-{name[:48]}", settings.node_names
    os.makedirs(directory, exist_ok=True)
    if not lock_directory(directory):
        return lambda: None  # this node's agent is alive, and will dial again
    if settings.multi_user:
        os.chmod(directory, PASSABLE)  # jobs read their scripts there
    found = hardware.discover(settings.cpus, settings.gpus, names.index(name), len(names))
    node = Node(name, found, directory, home.path, len(names), address.socket)
    return Local(home, address, node, settings.lease_seconds * LEASE_SHARE).serve


def main(path: str, name: str) -> None:
    home = Home(path)
    run_daemon("supple-agent", home.file(f"logs/agent-{name}.log"), lambda: _prepare(home, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
