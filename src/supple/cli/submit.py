"""`supple submit` and `supple run`."""

import re
import time
from contextlib import suppress

from supple.cli.output import print_lines, say
from supple.client.cluster import Cluster, Job, connect
from supple.client.connection import NoController
from supple.client.submission import build_submission
from supple.core.errors import SuppleError, UsageError
from supple.formats import options as table
from supple.formats.values import UNSENT_MAIL_TYPES
from supple.protocol import calls

LOOK_SECONDS = 2.0  # between looks at why the job waits, and whether the controller lives
TIMED_OUT = 124  # as timeout(1) has it


def submit(arguments: list[str]) -> None:
    if _wants_help(arguments):
        _help("supple submit [OPTIONS] SCRIPT [ARGUMENT...]\n       supple submit [OPTIONS] -- COMMAND...")
        return
    options, words = table.from_arguments(arguments)
    script = b""
    if words and arguments[: -len(words)][-1:] != ["--"]:
        from supple.formats.script import read_script

        script, directives = read_script(words[0])
        options = table.overridden(directives, options)
    elif not words and "wrap" not in options:
        raise UsageError("give a script, or -- and a command, as in `supple submit -- sleep 10`")
    print(_send(connect(), build_submission(words, options, script), options).id)


def run(arguments: list[str]) -> int:
    if _wants_help(arguments):
        _help("supple run [OPTIONS] -- COMMAND...")
        return 0
    options, words = table.from_arguments(arguments)
    submission, cluster = build_submission(words, options), connect()
    submission.program.forward = not submission.program.output
    interrupts, job = _Interrupts(), _send(cluster, submission, options)
    try:
        info = _attend(cluster, job, submission, interrupts)
    except NoController as error:
        raise SuppleError(f"job {job.id} has not ended, but {error}; `supple cancel {job.id}` ends it") from None
    if info.state != "completed" and not info.reason.startswith(("exit status", "cannot run")):
        say(f"job {job.id} {'timed out' if info.state == 'timeout' else info.state}: {info.reason}")
    if interrupts.received:
        return 128 + interrupts.received[0]
    return 0 if info.state == "completed" else TIMED_OUT if info.state == "timeout" else info.exit_code or 1


class _Interrupts:
    """Notes a signal instead of dying of it, so that none can fall between submitting and cancelling."""

    def __init__(self) -> None:
        import signal

        self.received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self.received.append(number))


def _attend(cluster: Cluster, job: Job, submission: calls.Submit, interrupts: _Interrupts) -> calls.JobDetails:
    from supple.cli.follow import Follower
    from supple.cli.forwarded import Forwarded

    array = bool(submission.indices)
    copier: Follower | Forwarded | None = None if array else Follower(job)
    if submission.program.forward:
        copier = Forwarded(cluster.connection, job.id, submission.token)
    look_at, explained, cancelled = time.monotonic() + LOOK_SECONDS, array, False

    def tick() -> None:
        nonlocal look_at, explained, cancelled
        if len(interrupts.received) > 1 and cancelled:
            say(f"job {job.id} is cancelled, and is killed at the end of its grace period")
            raise KeyboardInterrupt
        if interrupts.received and not cancelled:
            cancelled = True
            cluster.revive()
            job.cancel()
        if time.monotonic() > look_at:
            look_at = time.monotonic() + LOOK_SECONDS
            with suppress(SuppleError):
                cluster.revive()
                if isinstance(copier, Forwarded):
                    copier.attend()
                if not explained and (why := job.why()).state == "pending":
                    say(f"job {job.id} is waiting. {why.message} {why.advice}".strip())
                explained = True
        if copier:
            copier.tick()

    try:
        info = job.wait(tick=tick)
        if copier:
            copier.finish()
    except OSError:  # nobody reads the output any more
        job.cancel()
        raise
    return info


def _send(cluster: Cluster, submission: calls.Submit, options: table.Options) -> Job:
    """A script that was written for another site must not stop where its names mean nothing."""
    job, unused = cluster.send(submission), table.without_effect(options)
    if options.keys() & {"partition", "account", "qos", "mail-type", "mail-user"}:
        with suppress(SuppleError):  # the job is in, and its id matters more
            undefined = cluster.call(calls.Unused(), list[str])
            unsent = [] if "mail-type" in undefined else options.get("mail-type", [])
            unused[:0] = [f"--{name}" for name in options if name in undefined]
            unused += [f"--mail-type={name}" for name in unsent if name in UNSENT_MAIL_TYPES]
    if unused:
        say(f"accepted, with no effect here: {', '.join(unused)}")
    if re.search(rb"^\s*srun\s", submission.script, re.MULTILINE):
        say("this script calls srun, which Supple does not provide; an srun on its PATH would call Slurm")
    return job


def _wants_help(arguments: list[str]) -> bool:
    return arguments[:1] in (["-h"], ["--help"])


def _help(usage: str) -> None:
    print_lines([f"usage: {usage}", "", *(f"  {spelling:<26}{text}" for spelling, text in table.help_rows())])
