"""Starts one launch's program, in a keeper."""

import errno
import os
import signal
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import NoReturn

from supple.agent import cgroups, processes
from supple.agent.duties import Start
from supple.agent.streams import start_scribe
from supple.agent.users import User, acting_as, become, look_up
from supple.formats.text import printable, readable
from supple.protocol.orders import Launch

# A signal that is ignored stays so across exec. Python ignores some, and nohup or a shell may have.
IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]

Environment = dict[bytes, bytes]


class LaunchError(Exception):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message[:500])
        self.exit_code = exit_code


class Child:
    def __init__(self) -> None:
        self.pid = 0
        self.scribe = 0
        self.starting: int | None = None  # a pipe that closes at the exec, or carries the reason why there was none
        self.forwarded: dict[int, int] = {}  # pipes, and the number of the stream that each carries

    def outcome(self) -> LaunchError | None:
        """Call once `starting` can be read."""
        assert self.starting is not None
        with open(self.starting, "rb") as pipe:
            self.starting, said = None, pipe.read()
        return LaunchError(readable(said[1:]), said[0]) if said else None


def spawn(start: Start, child: Child, script_path: str, marker: bytes, check_lease: Callable[[], None]) -> None:
    """The program leads a session of its own, with no terminal and no input.

    Any step on a network file system may hang until another node has the job, so the lease is checked after each.
    """
    launch, user = start.launch, user_of(start.launch)
    checkpoints = checkpoint_directory(launch, user)
    own = b"\0".join([launch.variables, start.variables, b"SUPPLE_CHECKPOINT_DIR=" + checkpoints, marker])
    environment = _submitted(start.environment) | variables(own)
    command = _script_command(start, script_path, user) if start.script else launch.command
    os.umask(launch.umask)
    with ExitStack() as opened:
        with acting_as(user):
            with _doing("enter", launch.workdir):
                os.chdir(launch.workdir)
            with suppress(OSError, ValueError):  # most jobs never use it, and one that does will say so
                _make_directory(checkpoints)
            descriptors, copied = _open_streams(start, child, opened, check_lease)
        check_lease()
        with _doing("run", command[0]):
            if copied:
                child.scribe = start_scribe(start, copied, user)
            if not user and (start.confinement is None or cgroups.can_visit(start.confinement)):
                _visit(start, opened)
                child.pid = _spawn_plainly(command, environment, descriptors)
                return
            # A process that the user can stop must not be waited for, so the keeper hears of the exec later.
            child.starting, tell = os.pipe()
            opened.callback(os.close, tell)
            if (pid := os.fork()) == 0:
                _become_program(start, user, command, environment, descriptors, tell)
            child.pid = pid


def user_of(launch: Launch) -> User | None:
    if not launch.user:
        return None
    if os.geteuid():
        raise LaunchError(f"it is user {launch.user}'s, and the agent is not root")
    try:
        return look_up(launch.user)
    except KeyError:
        raise LaunchError(f"there is no user {launch.user}") from None


def checkpoint_directory(launch: Launch, user: User | None) -> bytes:
    if user and launch.checkpoints.startswith(b"~/"):
        return os.fsencode(user.home) + launch.checkpoints[1:]
    return os.path.expanduser(launch.checkpoints)


def variables(joined: bytes) -> Environment:
    return {name: value for name, _, value in (entry.partition(b"=") for entry in joined.split(b"\0")) if name}


_submitted = lru_cache(maxsize=4)(variables)


def _visit(start: Start, stack: ExitStack) -> None:
    """Take on the job's limits for a moment, so that it inherits them. A fork would cost several times the spawn."""
    if start.cpus:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
    if start.confinement:
        stack.callback(cgroups.leave, start.confinement.entries)
    _confine(start)


def _confine(start: Start) -> None:
    with _doing("confine", start.launch.command[0]):
        if start.confinement:
            cgroups.enter(start.confinement.entries)
        if start.cpus:
            os.sched_setaffinity(0, start.cpus)


def _spawn_plainly(command: list[bytes], environment: Environment, descriptors: list[int]) -> int:
    os.putenv(b"PATH", environment.get(b"PATH", os.fsencode(os.defpath)))  # the search uses ours
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, stream) for stream, descriptor in enumerate(descriptors, 1)]
    with _running(command, environment, descriptors[1]):
        return os.posix_spawnp(
            command[0], command, environment, file_actions=actions, setsid=True, setsigdef=IGNORED, setsigmask=()
        )


def _become_program(
    start: Start, user: User | None, command: list[bytes], environment: Environment, descriptors: list[int], tell: int
) -> NoReturn:
    try:
        os.setsid()
        _confine(start)
        with _doing("run", command[0]):
            for stream, descriptor in enumerate(descriptors, 1):
                os.dup2(descriptor, stream)
            processes.close_all_but(tell)
            become(user)
        for number in IGNORED:
            signal.signal(number, signal.SIG_DFL)
        with _running(command, environment, 2):
            os.execvpe(command[0], command, environment)
    except LaunchError as error:
        os.write(tell, bytes([error.exit_code]) + os.fsencode(str(error)))
    finally:
        os._exit(1)


@contextmanager
def _running(command: list[bytes], environment: Environment, errors: int) -> Iterator[None]:
    """A failure is told where a shell would tell it."""
    try:
        with _doing("run", command[0]):
            yield
    except LaunchError as error:
        with suppress(OSError):
            os.write(
                errors, b"supple: %b (on %b)\n" % (printable(str(error)).encode(), environment[b"SLURMD_NODENAME"])
            )
        raise


@contextmanager
def _doing(verb: str, path: bytes) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LaunchError(f"cannot {verb} {readable(path)}: {error}") from None
    except OSError as error:
        problem = "it has no #! line" if error.errno == errno.ENOEXEC else error.strerror
        code = 1 if verb != "run" else 127 if error.errno == errno.ENOENT else 126
        raise LaunchError(f"cannot {verb} {readable(path)}: {problem}", code) from None


def _make_directory(path: bytes) -> None:
    try:
        os.mkdir(path, 0o700)
    except FileNotFoundError:
        os.makedirs(path, 0o700, exist_ok=True)


def _open_streams(
    start: Start, child: Child, opened: ExitStack, check_lease: Callable[[], None]
) -> tuple[list[int], dict[int, int]]:
    """The program's output and error descriptors, and the pipes that a scribe must copy to files."""
    files, launch = start.task.files or start.launch.files, start.launch
    descriptors: list[int] = []
    copied: dict[int, int] = {}
    for stream, path in enumerate((files.output, files.error), 1):
        with _doing("write to", path or b"a pipe"):
            if not path:
                source, descriptor = os.pipe()
                opened.callback(os.close, descriptor)
                os.set_blocking(source, False)
                child.forwarded[source] = stream
            elif stream == 2 and path == files.output:
                descriptors.append(descriptors[0])
                break
            else:
                opened.callback(os.close, descriptor := _open_output(path))
                regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
                if regular and path in files.truncate:
                    check_lease()
                    os.ftruncate(descriptor, 0)
                if launch.label or (launch.spans and regular):
                    file, (source, descriptor) = descriptor, os.pipe()
                    opened.callback(os.close, source)
                    opened.callback(os.close, descriptor)
                    copied[source] = file
        descriptors.append(descriptor)
    return descriptors, copied


def _open_output(path: bytes) -> int:
    # Copies of a job share the file, so each appends. A pipe with no reader must not hang the keeper.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _script_command(start: Start, path: str, user: User | None) -> list[bytes]:
    """Do what the kernel does with #!, so that the copy can lie on a file system mounted noexec."""
    with _doing("write to", os.fsencode(path)):
        with suppress(FileNotFoundError):
            os.unlink(path)  # its last owner may still have it open
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(start.script)
            os.fchmod(file.fileno(), 0o600)
            if user:
                os.fchown(file.fileno(), user.uid, user.gid)
    interpreter = start.script[2:].partition(b"\n")[0].strip().split(maxsplit=1)
    return [*interpreter, os.fsencode(path), *start.launch.command[1:]]
