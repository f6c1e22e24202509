"""How a daemon starts. Its standard output carries the reason why it could not, or closes when it is ready."""

import fcntl
import logging
import os
import pwd
import resource
import sys
from collections.abc import Callable

from supple.core.errors import SuppleError


def run_daemon(name: str, log_path: str, prepare: Callable[[], Callable[[], None]]) -> None:
    """Leave the parent, call `prepare`, report the outcome, and run what `prepare` returned."""
    if os.fork():
        os._exit(0)  # or the daemon would linger as a zombie of the program that started it
    os.umask(0o077)
    name_process(name)
    try:
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        start_log(log_path)
        serve = prepare()
    except (SuppleError, OSError) as error:
        os.write(1, os.fsencode(str(error)))
        sys.exit(1)
    os.dup2(log, 1)
    os.dup2(log, 2)
    serve()


def start_log(path: str | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO, filename=path)


def allow_many_descriptors() -> None:
    """Each waiting client holds one."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in many containers
        return str(uid)


def name_process(name: str) -> None:
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)


def lock_directory(path: str) -> bool:
    """Hold it until this process ends; False if another does. systemd-tmpfiles spares a locked directory."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True
