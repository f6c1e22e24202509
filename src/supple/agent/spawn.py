"""Starts one launch's program, in a keeper."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from supple.formats.text import readable
from supple.protocol.orders import Launch

# A signal that is ignored stays so across exec. Python ignores some, and nohup or a shell may have.
_IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]


class LaunchError(Exception):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message[:500])
        self.exit_code = exit_code


def spawn(launch: Launch, script_path: str, marker: bytes) -> int:
    """Return the process id. The program leads a session of its own, with no terminal and no input."""
    environment = _submitted(launch.environment) | _variables(launch.variables + b"\0" + marker)
    os.umask(launch.umask)
    with _doing("enter", launch.workdir):
        os.chdir(launch.workdir)
    with suppress(OSError):  # most jobs never use it, and one that does will say so
        os.mkdir(launch.checkpoints, 0o700)
    descriptors: list[int] = []
    try:
        for path in dict.fromkeys((launch.output, launch.error)):
            with _doing("write to", path):
                descriptors.append(_open_output(path, path in launch.truncate))
        command = _script_command(launch, script_path) if launch.script else launch.command
        os.putenv(b"PATH", environment.get(b"PATH", os.fsencode(os.defpath)))  # the search uses ours
        actions = [(os.POSIX_SPAWN_DUP2, descriptors[0], 1), (os.POSIX_SPAWN_DUP2, descriptors[-1], 2)]
        with _doing("run", command[0]):
            return os.posix_spawnp(
                command[0],
                command,
                environment,
                file_actions=actions,
                setsid=True,
                setsigdef=_IGNORED,
                setsigmask=(),
            )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@contextmanager
def _doing(verb: str, path: bytes) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LaunchError(f"cannot {verb} {readable(path)}: {error}", 1) from None
    except OSError as error:
        problem = "it has no #! line" if error.errno == errno.ENOEXEC else error.strerror
        code = 1 if verb != "run" else 127 if error.errno == errno.ENOENT else 126
        raise LaunchError(f"cannot {verb} {readable(path)}: {problem}", code) from None


def _variables(joined: bytes) -> dict[bytes, bytes]:
    return dict(entry.split(b"=", 1) for entry in joined.split(b"\0") if entry)


_submitted = lru_cache(maxsize=4)(_variables)


def _open_output(path: bytes, truncate: bool) -> int:
    # Copies of a job share the file, so each appends. A pipe with no reader must not hang the keeper.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY | (os.O_TRUNC if truncate else 0)
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _script_command(launch: Launch, path: str) -> list[bytes]:
    """Do what the kernel does with #!, so that the copy can lie on a file system mounted noexec."""
    with _doing("write to", os.fsencode(path)), open(path, "wb") as file:
        file.write(launch.script)
    interpreter = launch.script[2:].partition(b"\n")[0].strip().split(maxsplit=1)
    return [*interpreter, os.fsencode(path), *launch.command[1:]]
