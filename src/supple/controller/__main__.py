"""The controller's process: `python -m supple.controller HOME`, as `supple up` starts it."""

import gc
import logging
import os
import shutil
import sqlite3
import sys
import time
from contextlib import suppress

from supple.controller.controller import Controller
from supple.controller.damage import opening
from supple.controller.launch import Launches
from supple.controller.switchboard import Switchboard
from supple.core.errors import SuppleError
from supple.protocol.daemon import allow_many_descriptors, lock_directory, run_daemon, user_name
from supple.protocol.home import Address, Home
from supple.protocol.settings import stored_settings

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
MAIL_SECONDS = 5.0  # for the last mail to go out


class Daemon:
    def __init__(self, home: Home) -> None:
        address = home.address()
        if address is None or not lock_directory(address.runtime):
            raise SuppleError(f"a controller for {home.path} is running but does not answer; see its log there")
        self._home, self._address = home, address
        allow_many_descriptors()
        gc.disable()  # loading makes many objects and no garbage
        with opening(home.file("state.db")) as self._store:
            settings, launches = stored_settings(home), Launches(home, user_name(os.geteuid()))
            self._board = Switchboard(home, address)
            self._board.open(settings)
            self._controller = Controller(self._store, settings, launches, self._board, time.time())
        gc.set_threshold(50_000, 20, 20)
        gc.enable()
        with suppress(OSError), open(home.file("controller.pid"), "w") as file:  # for a service manager
            print(os.getpid(), file=file)

    def serve(self) -> None:
        controller, board = self._controller, self._board
        log.info("controller %d is up, with %d jobs", os.getpid(), len(controller.ledger.entries))
        check_at = 0.0
        while not controller.stopped:
            now = time.time()
            inbox = board.poll(min(controller.next_turn(now) - now, CHECK_SECONDS))
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + CHECK_SECONDS
                if not self._still_in_charge():
                    log.warning("stopping: the state directory is gone, or another host has taken it over")
                    os._exit(0)
            controller.turn(inbox, time.time())
            board.flush()
        self._stop()

    def _still_in_charge(self) -> bool:
        try:
            return self._home.read(self._home.address_file, Address) == self._address
        except (OSError, SuppleError) as error:  # a network file system may be away for a while
            log.warning("cannot read the state directory: %s", error)
            return True

    def _stop(self) -> None:
        controller = self._controller
        self._board.errands.finish(MAIL_SECONDS)
        with suppress(sqlite3.Error):
            controller.ledger.sweep_blobs()
        self._store.close()
        for path in (self._home.address_file, self._home.file("controller.pid")):
            with suppress(FileNotFoundError):
                os.unlink(path)
        shutil.rmtree(self._address.runtime, ignore_errors=True)
        log.info("the cluster is down")
        for caller in controller.closers or ():
            self._board.reply(caller, controller.ledger.state.pending)
        self._board.flush()
        os._exit(0)  # at once: whoever asked may start the next controller now


def main(path: str) -> None:
    home = Home(path)
    run_daemon("supple-control", home.file("logs/controller.log"), lambda: Daemon(home).serve)


if __name__ == "__main__":
    main(*sys.argv[1:])
