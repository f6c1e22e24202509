"""The state directory, which several hosts may share, and how it says where its controller is."""

import os
from typing import TypeVar

import msgspec
from msgspec import Struct

from supple.core.errors import SuppleError

T = TypeVar("T")

OWN_FILES = (
    "agents",
    "checkpoints",
    "controller.",
    "join.json",
    "keys.json",
    "lock",
    "logs",
    "output",
    "settings.json",
    "state.db",
)
SHARED = "/var/lib/supple"
PASSABLE = 0o711  # other users reach what is meant for them by name, and list nothing


class Address(Struct, omit_defaults=True):
    host: str
    runtime: str  # a directory on that host's own disk, for sockets
    relays: str = ""  # if it is an agent's: the public key of the controller that it relays to

    @property
    def socket(self) -> str:
        return f"{self.runtime}/controller"

    @property
    def problem_file(self) -> str:
        """Where an agent notes why it has no link, for its clients to tell."""
        return f"{self.runtime}/problem"

    @property
    def is_ours(self) -> bool:
        """After a reboot the directory may be gone, and another user may have taken its name."""
        try:
            status = os.lstat(self.runtime)
        except FileNotFoundError:
            return False
        return status.st_uid == os.geteuid() and status.st_mode & 0o170766 == 0o040700


class Home:
    def __init__(self, path: "str | os.PathLike[str] | None" = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("SUPPLE_HOME") or _default()))
        self.address_file = self.file("controller.json")
        self.settings_file = self.file("settings.json")
        self.agents = self.file(f"agents/{this_host()}")  # the addresses of this host's agents

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def prepare(self, multi_user: bool | None = None) -> None:
        """Create the directory if need be. It is closed to other users, unless it holds files that are not ours."""
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            status = os.stat(self.path)
            if status.st_uid != os.geteuid():
                raise self._foreign(status.st_uid)
            if multi_user is None:
                multi_user = _is_shared(self.path)
            if all(name.startswith(OWN_FILES) for name in os.listdir(self.path)):
                os.chmod(self.path, PASSABLE if multi_user else 0o700)
            elif status.st_mode & 0o022:
                raise PermissionError(0, "it holds other files, and other users may write there")
            for name in ("checkpoints", "logs"):
                os.makedirs(self.file(name), 0o700, exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> SuppleError:
        return SuppleError(f"cannot use {self.path} ({error.strerror}); set SUPPLE_HOME to a directory of your own")

    def address(self) -> Address | None:
        """Where the controller runs, or ran when it died. None if the cluster is down."""
        address = self.read(self.address_file, Address)
        if address and address.host != this_host():
            raise SuppleError(
                f"the cluster in {self.path} runs on {address.host}, not here; run the command there, "
                f"or, if {address.host} is gone for good, `supple up --takeover`"
            )
        return address

    def entrances(self) -> list[Address]:
        """Where a client on this host may call: the controller if it is here, and otherwise the agents."""
        address = self.read(self.address_file, Address)
        if address and address.host == this_host():
            return [address]
        names = os.listdir(self.agents) if os.path.isdir(self.agents) else []
        found = [self.read(f"{self.agents}/{name}", Address) for name in sorted(names) if name.endswith(".json")]
        return [each for each in (found or [self.address()]) if each]

    @property
    def is_startable(self) -> bool:
        """Whether a command may start its controller: not if it is another user's, or on another machine."""
        foreign = os.path.exists(self.path) and os.stat(self.path).st_uid != os.geteuid()
        return not foreign and not any(address.relays for address in self.entrances())

    def read(self, path: str, kind: type[T]) -> T | None:
        try:
            if (owner := os.stat(self.path).st_uid) not in (os.geteuid(), 0):
                raise self._foreign(owner)
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=kind)
        except FileNotFoundError:
            return None
        except (NotADirectoryError, PermissionError) as error:
            raise self.unusable(error) from None
        except msgspec.DecodeError as error:
            raise SuppleError(f"{path} is damaged ({error}); remove it and run `supple up`") from error

    def write(self, path: str, value: object, replace: bool = True, mode: int = 0o600) -> None:
        """All or nothing. Without `replace` it raises FileExistsError, which holds across hosts on NFS too."""
        temporary = f"{path}.{this_host()}.{os.getpid()}"
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                os.fchmod(file.fileno(), mode)
                file.write(msgspec.json.encode(value) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(temporary, path)
        finally:
            if os.path.exists(temporary):
                os.unlink(temporary)

    def _foreign(self, owner: int) -> SuppleError:
        if _is_shared(self.path):
            return SuppleError(f"only root may start, stop or change the shared cluster in {self.path}")
        return SuppleError(f"{self.path} belongs to user {owner}; set SUPPLE_HOME to a directory of your own")


def _default() -> str:
    """A user who has no cluster up gets the machine's shared one, and does not start another beside it by mistake."""
    own = os.path.expanduser(f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/supple")
    return SHARED if _is_shared(SHARED) and not os.path.exists(f"{own}/controller.json") else own


def _is_shared(path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid == 0 and status.st_mode & 0o777 == PASSABLE


def new_address(relays: str = "") -> Address:
    import tempfile

    # Not TMPDIR or XDG_RUNTIME_DIR: the one may be shared or too long for a socket, the other goes at logout.
    return Address(this_host(), tempfile.mkdtemp(prefix="supple-", dir="/tmp"), relays)


def set_access(address: Address, file: str, multi_user: bool) -> None:
    """Let every user read its address in that file and connect to it, or only its owner."""
    for path, wide, narrow in (
        (address.runtime, PASSABLE, 0o700),
        (address.socket, 0o666, 0o600),
        (file, 0o644, 0o600),
    ):
        os.chmod(path, wide if multi_user else narrow)


def this_host() -> str:
    return os.uname().nodename


def short_host() -> str:
    return this_host().partition(".")[0]
