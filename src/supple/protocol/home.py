"""The state directory, which several hosts may share, and how it says where its controller is."""

import os
from typing import TypeVar

import msgspec
from msgspec import Struct

from supple.core.errors import SuppleError

T = TypeVar("T")


class Address(Struct):
    host: str
    runtime: str  # a private directory on that host's own disk, for sockets

    @property
    def socket(self) -> str:
        return f"{self.runtime}/controller"


class Home:
    def __init__(self, path: "str | os.PathLike[str] | None" = None) -> None:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("SUPPLE_HOME") or f"{state}/supple"))
        self.address_file = self.file("controller.json")
        self.settings_file = self.file("settings.json")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def prepare(self) -> None:
        """Create the directory if need be, and close it to other users."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        self.check_owner()
        os.chmod(self.path, 0o700)
        for name in ("checkpoints", "logs", "output"):
            os.makedirs(self.file(name), exist_ok=True)

    def check_owner(self) -> None:
        if (owner := os.stat(self.path).st_uid) != os.geteuid():
            raise SuppleError(f"{self.path} belongs to user {owner}; set SUPPLE_HOME to a directory of your own")

    def address(self) -> Address | None:
        """Where the controller runs, or ran when it died. None if the cluster is down."""
        address = self.read(self.address_file, Address)
        if address and address.host != this_host():
            raise SuppleError(
                f"the cluster in {self.path} runs on {address.host}, not here; run the command there, "
                f"or, if {address.host} is gone for good, `supple up --takeover`"
            )
        return address

    def read(self, path: str, kind: type[T]) -> T | None:
        try:
            self.check_owner()
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise SuppleError(f"{path} is damaged ({error}); remove it and run `supple up`") from error

    def write(self, path: str, value: Struct, replace: bool = True) -> None:
        """All or nothing. Without `replace` it raises FileExistsError, which holds across hosts on NFS too."""
        temporary = f"{path}.{this_host()}.{os.getpid()}"
        try:
            with open(temporary, "wb") as file:
                file.write(msgspec.json.encode(value))
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(temporary, path)
        finally:
            if os.path.exists(temporary):
                os.unlink(temporary)


def this_host() -> str:
    return os.uname().nodename
