"""Where agents on other machines come in: the listener, the cluster's keys and its join file."""

import errno
import logging
from contextlib import suppress
from ipaddress import ip_address

from supple.core.errors import UsageError
from supple.protocol.home import Home, this_host
from supple.protocol.hub import Hub
from supple.protocol.keys import JoinFile, Keys, split_address
from supple.protocol.settings import Settings
from supple.protocol.wire import Listener, Wire, new_key_pair, resolved

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, home: Home, hub: Hub, settings: Settings) -> None:
        self.join_file = home.file("join.json")
        self._home = home
        self._keys = home.read(home.file("keys.json"), Keys) or Keys(new_key_pair(), new_key_pair())
        host, port = split_address(settings.listen)
        advertised = split_address(settings.advertise, 0) if settings.advertise else ("", 0)
        try:
            address = resolved(host, port)
            self.listener = self._listen(Wire(hub), hub, address, port)
        except OSError as error:
            problem = "that is no address of this machine" if error.errno == errno.EADDRNOTAVAIL else error.strerror
            raise UsageError(f"cannot listen on {settings.listen}: {problem}") from None
        self._keys.port = self.listener.port
        self.address = f"[{address}]:{self._keys.port}" if ":" in address else f"{address}:{self._keys.port}"
        self._host = advertised[0] or (this_host() if ip_address(address).is_unspecified else host)
        self._port = advertised[1] or self._keys.port
        self._save()
        log.info("listening for agents on %s", self.address)

    @property
    def keys(self) -> list[str]:
        return [self._keys.agents.public, *self._keys.older]

    def rekey(self, rotate: bool, revoke: bool) -> None:
        if rotate:
            self._keys.older, self._keys.agents = self.keys, new_key_pair()
        if revoke:
            self._keys.older = []
        self._save()

    def _listen(self, wire: Wire, hub: Hub, address: str, port: int) -> Listener:
        """Port 0 is any, but the last one if that is free, since join files name it."""
        if not port:
            with suppress(OSError):
                return Listener(wire, hub, address, self._keys.port, self._keys.controller)
        return Listener(wire, hub, address, port, self._keys.controller)

    def _save(self) -> None:
        keys = self._keys
        self._home.write(self._home.file("keys.json"), keys)
        self._home.write(self.join_file, JoinFile(self._host, self._port, keys.controller.public, keys.agents))
