"""How a keeper that runs as root acts as a job's user."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from supple.agent import processes


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def look_up(name: str) -> User:
    """By this node's own account of the name. Raises KeyError."""
    entry = pwd.getpwnam(name)
    return User(entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid), entry.pw_dir)


@contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    """Files are reached with the user's rights alone. The real id stays, so the user cannot signal the keeper."""
    if user is None:
        yield
        return
    uid, gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    os.setgroups(user.groups)
    try:
        os.setegid(user.gid)
        os.seteuid(user.uid)
        processes.hide_memory()  # or a path such as /proc/self/mem might be the user's to write
        yield
    finally:
        os.seteuid(uid)
        os.setegid(gid)
        os.setgroups(groups)


def become(user: User | None) -> None:
    """For good."""
    if user:
        os.setgroups(user.groups)
        os.setresgid(user.gid, user.gid, user.gid)
        os.setresuid(user.uid, user.uid, user.uid)
        processes.hide_memory()
