"""Who may make which call. One that is not listed here is for the cluster's owner alone."""

import grp
import os
import pwd
from contextlib import suppress
from hmac import compare_digest

from supple.controller.ledger import Ledger
from supple.core.errors import SuppleError
from supple.protocol import calls
from supple.protocol.channel import Channel
from supple.protocol.settings import Settings

FOR_ALL = (
    calls.Submit,
    calls.Show,
    calls.Wait,
    calls.Why,
    calls.ListJobs,
    calls.Status,
    calls.Nodes,
    calls.Inventory,
    calls.Usage,
    calls.Unused,
)
FROM_INSIDE = (calls.Acknowledge, calls.StartWorker, calls.Progress, calls.Resize)
FOR_ITS_USER = (calls.Cancel, calls.Hold, calls.Outputs, calls.Read, calls.Watch, calls.Granted, calls.WaitWorker)
FOR_ADMINISTRATORS = (calls.Drain, calls.Remove)


class Caller:
    __slots__ = ("asking", "line", "user")

    def __init__(self, user: str, line: Channel | tuple[int, int]) -> None:
        self.user = user  # empty for the user that the daemon on its host runs as
        self.line = line  # its own connection, or an agent's ticket and its number there
        self.asking = False


def authorize(call: calls.Call, caller: Caller, ledger: Ledger, settings: Settings) -> None:
    if caller.user and not settings.multi_user:
        raise SuppleError(f"this cluster belongs to user {ledger.owner}, not to user {caller.user}")
    if isinstance(call, FOR_ALL):
        return
    if isinstance(call, FROM_INSIDE + FOR_ITS_USER):
        _check_job(call, call.id, caller, ledger, settings)
    elif isinstance(call, FOR_ADMINISTRATORS):
        if not is_administrator(caller, settings):
            raise SuppleError(f"only an administrator may do that, and user {caller.user} is none")
    elif caller.user or not isinstance(caller.line, Channel):
        raise SuppleError(f"only user {ledger.owner} may do that, on the controller's machine")


def is_administrator(caller: Caller, settings: Settings) -> bool:
    names = settings.administrators
    return not caller.user or caller.user in names or any(_is_in(caller.user, name) for name in names)


def controls(caller: Caller, user: str, settings: Settings) -> bool:
    """Whether the caller may act on a job of that user's, and read all of it."""
    return caller.user == user or is_administrator(caller, settings)


def _check_job(call: calls.Call, id: str, caller: Caller, ledger: Ledger, settings: Settings) -> None:
    inside = isinstance(call, FROM_INSIDE) and (not isinstance(call, calls.Resize) or call.inside)
    if not (caller.user or inside):
        return
    entry = ledger.find(id)
    if not controls(caller, entry.job.user, settings):
        raise SuppleError(f"job {entry.job.id} is user {entry.job.user}'s; only they or an administrator may do that")
    if (
        inside
        and entry.work.secret
        and not compare_digest(getattr(call, "secret", "").encode(), entry.work.secret.encode())
    ):
        raise SuppleError(f"only job {entry.job.id} itself may do that, and this call does not come from it")


def _is_in(user: str, group: str) -> bool:
    with suppress(KeyError):
        return group[:1] == "@" and grp.getgrnam(group[1:]).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    return False
