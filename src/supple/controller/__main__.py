"""The controller's process: `python -m supple.controller HOME`, as `supple up` starts it."""

import gc
import logging
import os
import pwd
import resource
import shutil
import sqlite3
import sys
import time
from contextlib import suppress
from functools import reduce
from operator import or_

import msgspec

from supple.controller.controller import Controller, reply
from supple.controller.damage import opening
from supple.controller.launch import Launches
from supple.core.errors import SuppleError
from supple.protocol import calls
from supple.protocol.channel import Channel, listen
from supple.protocol.daemon import lock_directory, run_daemon
from supple.protocol.home import Address, Home
from supple.protocol.hub import Hub
from supple.protocol.orders import Hello, Report
from supple.protocol.settings import stored_settings

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
MESSAGES = msgspec.msgpack.Decoder(
    reduce(or_, calls.Command.__subclasses__() + calls.Question.__subclasses__(), Hello | Report)
)


class Daemon:
    def __init__(self, home: Home) -> None:
        address = home.address()
        if address is None or not lock_directory(address.runtime):
            raise SuppleError(f"a controller for {home.path} is running but does not answer; see its log there")
        self._home, self._address = home, address
        self._hub = Hub(lambda reason: reply(SuppleError(reason)))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each waiting client holds a socket
        gc.disable()  # loading makes many objects and no garbage
        with opening(home.file("state.db")) as self._store:
            settings, launches = stored_settings(home), Launches(home, _user_name())
            self._controller = Controller(self._store, settings, launches, self._send, time.time())
        gc.set_threshold(50_000, 20, 20)
        gc.enable()
        self._hub.serve(listen(address.socket), lambda sock: Channel(sock, MESSAGES))

    def serve(self) -> None:
        controller, hub = self._controller, self._hub
        log.info("controller %d is up, with %d jobs", os.getpid(), len(controller.ledger.entries))
        check_at = 0.0
        while not controller.stopped:
            now = time.time()
            inbox = hub.poll(min(controller.next_turn(now) - now, CHECK_SECONDS))
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + CHECK_SECONDS
                if not self._still_in_charge():
                    log.warning("stopping: the state directory is gone, or another host has taken it over")
                    return
            controller.turn(inbox, time.time())
            hub.flush()
        self._stop()

    def _send(self, peer: object, message: object) -> None:
        assert isinstance(peer, Channel)
        self._hub.send(peer, message)

    def _still_in_charge(self) -> bool:
        """Also takes in what a later `supple up` has changed."""
        try:
            self._controller.settings = stored_settings(self._home)
            return self._home.read(self._home.address_file, Address) == self._address
        except (OSError, SuppleError) as error:  # a network file system may be away for a while
            log.warning("cannot read the state directory: %s", error)
            return True

    def _stop(self) -> None:
        controller = self._controller
        with suppress(sqlite3.Error):
            controller.ledger.sweep_blobs()
        self._store.close()
        os.unlink(self._home.address_file)
        shutil.rmtree(self._address.runtime, ignore_errors=True)
        log.info("the cluster is down")
        for peer in controller.closers or ():
            self._send(peer, reply(controller.ledger.state.pending))
        self._hub.flush()
        os._exit(0)  # at once: whoever asked may start the next controller now


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in many containers
        return str(os.geteuid())


def main(path: str) -> None:
    home = Home(path)
    run_daemon("supple-control", home.file("logs/controller.log"), lambda: Daemon(home).serve)


if __name__ == "__main__":
    main(*sys.argv[1:])
