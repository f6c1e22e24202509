"""The state directory, which several hosts may share, and how it says where its controller is."""

import os
from typing import TypeVar

import msgspec
from msgspec import Struct

from supple.core.errors import SuppleError

T = TypeVar("T")

OWN_FILES = ("checkpoints", "controller.json", "lock", "logs", "output", "settings.json", "state.db")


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
        """Create the directory if need be. It is closed to other users, unless it holds files that are not ours."""
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            self.check_owner()
            if all(name.startswith(OWN_FILES) for name in os.listdir(self.path)):
                os.chmod(self.path, 0o700)
            elif os.stat(self.path).st_mode & 0o022:
                raise PermissionError(0, "it holds other files, and other users may write there")
            for name in ("checkpoints", "logs", "output"):
                os.makedirs(self.file(name), 0o700, exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> SuppleError:
        return SuppleError(f"cannot use {self.path} ({error.strerror}); set SUPPLE_HOME to a directory of your own")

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
        except NotADirectoryError as error:
            raise self.unusable(error) from None
        except msgspec.DecodeError as error:
            raise SuppleError(f"{path} is damaged ({error}); remove it and run `supple up`") from error

    def write(self, path: str, value: Struct, replace: bool = True) -> None:
        """All or nothing. Without `replace` it raises FileExistsError, which holds across hosts on NFS too."""
        temporary = f"{path}.{this_host()}.{os.getpid()}"
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(msgspec.json.encode(value))
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(temporary, path)
        finally:
            if os.path.exists(temporary):
                os.unlink(temporary)


def this_host() -> str:
    return os.uname().nodename
