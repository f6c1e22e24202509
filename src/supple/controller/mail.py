"""Tells users of their jobs by the site's mail command, which is called as mail(1) is."""

import logging
import re

from supple.controller.errands import Errands, run_line
from supple.controller.records import Entry
from supple.core.errors import UsageError
from supple.core.job import CANCELLED, COMPLETED, PENDING, RUNNING, TIMEOUT, Job
from supple.formats.hostlist import compress
from supple.formats.text import duration, moment, printable, readable
from supple.protocol.calls import Program
from supple.protocol.settings import Hooks

log = logging.getLogger(__name__)

ADDRESS = re.compile(r"\w[\w.+'=-]*(@[\w.-]+)?", re.ASCII)  # mail programs take other text for an option or a file
VERBS = {RUNNING: "began", PENDING: "was queued again", CANCELLED: "was cancelled", TIMEOUT: "timed out"}


def recipients(program: Program, user: str) -> list[str]:
    addresses = [address.strip() for address in (program.mail_user[:1024] or user).split(",")]
    if not all(map(ADDRESS.fullmatch, addresses)):
        raise UsageError(f"--mail-user {','.join(addresses)[:80]!r}: give names or addresses such as ann@example.org")
    return addresses


def send(errands: Errands, hooks: Hooks, entry: Entry, state: str) -> None:
    """`state` is the one that the job has just entered."""
    job, program = entry.job, entry.work.program
    if not (hooks.mail and _types(job, state).intersection(program.mail_types)):
        return
    subject = f"Supple job {job.id} ({printable(readable(program.name))[:100]}) {VERBS.get(state, state)}"
    body = "".join(
        f"{name}: {printable(str(value))}\n" for name, value in _facts(job, state) if value not in ("", None)
    )

    def errand() -> None:
        try:
            arguments = ["-s", subject, *recipients(program, job.user)]
            problem = run_line(f'{hooks.mail.strip()} "$@"', arguments, hooks.timeout_seconds, body)
        except UsageError as error:
            problem = str(error)
        if problem:
            log.warning("could not send mail for job %s: %s", job.id, problem)

    if not errands.queue(errand):
        log.warning("dropped the mail for job %s, since too much is waiting", job.id)


def _types(job: Job, state: str) -> set[str]:
    """The mail types that cover this event."""
    if state in (RUNNING, PENDING):
        return {"ALL", "BEGIN" if state == RUNNING else "REQUEUE"}
    types = {"ALL", "END"} | (set() if state in (COMPLETED, CANCELLED) else {"FAIL"})
    types |= {"TIME_LIMIT"} if state == TIMEOUT else set()
    return types | ({"INVALID_DEPEND"} if job.reason.startswith("it depends on") else set())


def _facts(job: Job, state: str) -> list[tuple[str, object]]:
    ended = None if state in (RUNNING, PENDING) else job.ended
    return [
        ("job", job.id),
        ("user", job.user),
        ("state", state),
        ("reason", job.reason if state != RUNNING else ""),
        ("hosts", compress(job.hosts)),
        ("submitted", moment(job.submitted)),
        ("started", job.started and moment(job.started)),
        ("run time", ended and job.started and duration(ended - job.started)),
        ("exit code", ended and job.exit_code),
    ]
