"""The agent's process: `python -m supple.agent HOME NODE`, as `supple up` starts it."""

import gc
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from supple.agent import hardware, processes
from supple.agent.agent import Agent
from supple.agent.keeper import ORDERS
from supple.agent.keepers import Keepers
from supple.core.errors import SuppleError
from supple.protocol.channel import Channel, dial
from supple.protocol.daemon import lock_directory, run_daemon
from supple.protocol.home import Home
from supple.protocol.hub import Hub
from supple.protocol.orders import Hello, Report
from supple.protocol.settings import stored_settings

log = logging.getLogger(__name__)

REDIAL_SECONDS = 0.05


class Daemon:
    def __init__(self, home: Home, name: str, directory: str, controller: str) -> None:
        settings = stored_settings(home)
        self._home = home
        self._directory = directory
        self._address = controller
        self._hello = Hello(
            name,
            hardware.cpus(settings),
            hardware.memory(),
            hardware.gpus(settings, name),
            os.getpid(),
            _identity(directory),
            [],
        )
        self._hub = Hub()
        self._controller: Channel | None = None
        self._keepers = Keepers(self._hub, directory, controller, settings.adopt_seconds, self._hello.cpus)
        self._agent = Agent(self._keepers, self._tell)

    def serve(self) -> None:
        processes.become_subreaper()
        gc.freeze()  # keepers then share these pages with the agent for good
        self._keepers.adopt()
        while not self._agent.leaving:
            for report in self._keepers.clear_up():
                self._agent.observe(report)
            if self._controller is None and self._keepers.all_known:
                self._dial()
            self._hub.flush()
            seconds = min(self._keepers.tend(), 10.0 if self._controller else REDIAL_SECONDS)
            self._hub.flush()
            for channel, message in self._hub.poll(seconds):
                if channel is not self._controller:
                    self._keepers.hear(channel, message)
                    if message:
                        self._agent.observe(message)
                elif message:
                    self._agent.obey(message)
                else:
                    self._controller = None
        self._leave()

    def _tell(self, report: Report) -> None:
        if self._controller:
            self._hub.send(self._controller, report)

    def _dial(self) -> None:
        try:
            self._controller = Channel(dial(self._address), ORDERS)
        except OSError:
            if not (os.path.exists(self._directory) and os.path.exists(self._home.path)):
                self._agent.leaving = "the cluster is gone"
            return
        self._hub.add(self._controller)
        self._hello.reports = list(self._agent.reports.values())
        self._hub.send(self._controller, self._hello)

    def _leave(self) -> None:
        log.info("leaving: %s", self._agent.leaving)
        self._keepers.retire_all()
        self._hub.flush()
        if not self._agent.reports:
            deadline = time.monotonic() + 2.0
            while processes.reap()[1] and time.monotonic() < deadline:
                self._hub.poll(0.01)
            shutil.rmtree(self._directory, ignore_errors=True)
        os._exit(0)  # the controller takes the closing of our socket for our end


def _identity(directory: str) -> str:
    """Changes whenever keepers' notes may have been lost: with their directory, or in a reboot."""
    with suppress(FileExistsError):
        os.symlink(os.urandom(8).hex(), f"{directory}/identity")
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.readlink(f'{directory}/identity')}"


def _prepare(home: Home, name: str) -> Callable[[], None]:
    address = home.address()
    if address is None:
        raise SuppleError(f"no cluster is up in {home.path}")
    directory = f"{address.runtime}/node-{name[:48]}"
    os.makedirs(directory, exist_ok=True)
    if not lock_directory(directory):
        return lambda: None  # this node's agent is alive, and will dial again
    return Daemon(home, name, directory, address.socket).serve


def main(path: str, name: str) -> None:
    home = Home(path)
    run_daemon("supple-agent", home.file(f"logs/agent-{name}.log"), lambda: _prepare(home, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
