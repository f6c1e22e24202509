"""`supple submit` and `supple run`."""

import os
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from supple.cli.output import print_lines, say
from supple.client.cluster import Cluster, Job, connect
from supple.client.connection import NoController
from supple.client.submission import build_submission
from supple.core.errors import SuppleError, UsageError
from supple.formats import options as table
from supple.protocol import calls

if TYPE_CHECKING:
    from supple.cli.pipes import Pipe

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
    print(connect().send(_submission(words, options, script)).id)


def run(arguments: list[str]) -> int:
    from supple.cli.pipes import Pipe

    if _wants_help(arguments):
        _help("supple run [OPTIONS] -- COMMAND...")
        return 0
    options, words = table.from_arguments(arguments)
    submission, cluster = _submission(words, options, b""), connect()
    interrupts, pipes = _Interrupts(), []
    try:
        if not submission.program.output:
            cluster.home.prepare()
            spool = submission.program.spool = os.fsencode(cluster.home.file(f"output/{submission.token.hex()}"))
            pipes += [Pipe(spool + b".out", 1), Pipe(spool + b".err", 2)]
        job = cluster.send(submission)
        try:
            info = _attend(cluster, job, pipes, interrupts, bool(submission.indices))
        except NoController as error:
            raise SuppleError(f"job {job.id} has not ended, but {error}; `supple cancel {job.id}` ends it") from None
    finally:
        for pipe in pipes:
            pipe.remove()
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


def _attend(cluster: Cluster, job: Job, pipes: "list[Pipe]", interrupts: _Interrupts, array: bool) -> calls.JobDetails:
    from supple.cli.follow import Follower

    follower = None if pipes or array else Follower(job)
    look_at, explained, cancelled = time.monotonic() + LOOK_SECONDS, array, False

    def tick() -> None:
        nonlocal look_at, explained, cancelled
        if len(interrupts.received) > 1 and cancelled:
            raise KeyboardInterrupt
        if interrupts.received and not cancelled:
            cancelled = True
            cluster.revive()
            job.cancel()
        if time.monotonic() > look_at:
            look_at = time.monotonic() + LOOK_SECONDS
            with suppress(SuppleError):
                cluster.revive()
                if not explained and (why := job.why()).state == "pending":
                    say(f"job {job.id} is waiting. {why.message} {why.advice}".strip())
                explained = True
        for pipe in pipes:
            pipe.check()
        if follower:
            follower.tick()

    try:
        info = job.wait(tick=tick)
        for copier in [follower] if follower else pipes:
            copier.finish()
    except OSError:  # nobody reads the output any more
        job.cancel()
        raise
    return info


def _undefined(options: table.Options) -> list[str]:
    """A script that was written for another site must not stop where such names mean nothing."""
    kinds = {"partition": "partitions", "account": "accounts", "qos": "classes"}
    if not options.keys() & kinds.keys():
        return []
    from supple.protocol.home import Home
    from supple.protocol.settings import stored_settings

    terms = stored_settings(Home()).terms
    return [f"--{name}" for name in options if name in kinds and not getattr(terms, kinds[name])]


def _submission(words: list[str], options: table.Options, script: bytes) -> calls.Submit:
    submission = build_submission(words, options, script)
    if unused := _undefined(options) + table.without_effect(options):
        say(f"accepted, with no effect here: {', '.join(unused)}")
    if re.search(rb"^\s*srun\s", script, re.MULTILINE):
        say("this script calls srun, which Supple does not provide; an srun on its PATH would call Slurm")
    return submission


def _wants_help(arguments: list[str]) -> bool:
    return arguments[:1] in (["-h"], ["--help"])


def _help(usage: str) -> None:
    print_lines([f"usage: {usage}", "", *(f"  {spelling:<26}{text}" for spelling, text in table.help_rows())])
