"""`supple submit` and `supple run`."""

import os
import time
from contextlib import suppress

from supple.cli.output import print_lines, say
from supple.client.cluster import Job, connect
from supple.client.connection import NoController
from supple.client.submission import build_submission
from supple.core.errors import SuppleError, UsageError
from supple.formats import options as table
from supple.protocol import calls

EXPLAIN_AFTER_SECONDS = 2.0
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
    print(connect().send(_submission(words, options, script)).id)


def run(arguments: list[str]) -> int:
    if _wants_help(arguments):
        _help("supple run [OPTIONS] -- COMMAND...")
        return 0
    options, words = table.from_arguments(arguments)
    submission, cluster = _submission(words, options, b""), connect()
    spool = os.fsencode(cluster.home.file(f"output/{submission.token.hex()}"))
    files = None if submission.program.output else _spool(submission.program, spool)
    interrupts = _Interrupts()
    try:
        return _attend(cluster.send(submission), files, interrupts, bool(submission.indices))
    finally:
        for suffix in (b".out", b".err"):
            with suppress(OSError):
                os.unlink(spool + suffix)


class _Interrupts:
    """Notes a signal instead of dying of it, so that none can fall between submitting and cancelling."""

    def __init__(self) -> None:
        import signal

        self.received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self.received.append(number))


def _attend(job: Job, files: list[tuple[bytes, bytes]] | None, interrupts: _Interrupts, array: bool) -> int:
    from supple.cli.follow import Follower

    follower = Follower(job, files if files or not array else [])
    explain_at, cancelled = time.monotonic() + EXPLAIN_AFTER_SECONDS, False

    def tick() -> None:
        nonlocal explain_at, cancelled
        if len(interrupts.received) > 1 and cancelled:
            raise KeyboardInterrupt
        if interrupts.received and not cancelled:
            cancelled = True
            try:
                job.cancel()
            except NoController as error:
                raise SuppleError(f"job {job.id} is not cancelled: {error}; then `supple cancel {job.id}`") from None
        if explain_at and time.monotonic() > explain_at:
            explain_at = 0.0
            with suppress(SuppleError):
                if (why := job.why()).state == "pending" and not array:
                    say(f"job {job.id} is waiting. {why.message} {why.advice}".strip())
        follower.tick()

    try:
        info = job.wait(tick=tick)
        follower.finish()
    except OSError:  # nobody reads the output any more
        job.cancel()
        raise
    if info.state != "completed" and not info.reason.startswith(("exit status", "cannot run")):
        say(f"job {job.id} {'timed out' if info.state == 'timeout' else info.state}: {info.reason}")
    if interrupts.received:
        return 128 + interrupts.received[0]
    return 0 if info.state == "completed" else TIMED_OUT if info.state == "timeout" else info.exit_code or 1


def _spool(program: calls.Program, base: bytes) -> list[tuple[bytes, bytes]]:
    """Send the output to files in the state directory, and return those to stream."""
    program.spool = base
    return [(base + b".out", base + b".err")]


def _submission(words: list[str], options: table.Options, script: bytes) -> calls.Submit:
    submission = build_submission(words, options, script)
    if unused := table.without_effect(options):
        say(f"accepted, with no effect here: {', '.join(unused)}")
    return submission


def _wants_help(arguments: list[str]) -> bool:
    return arguments[:1] in (["-h"], ["--help"])


def _help(usage: str) -> None:
    print_lines([f"usage: {usage}", "", *(f"  {spelling:<26}{text}" for spelling, text in table.help_rows())])
