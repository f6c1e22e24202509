"""The commands that look at jobs and act on them."""

import os
import sys
import time
from collections.abc import Callable

from supple.cli.output import parser, print_json, print_lines, print_table, say
from supple.client.cluster import Cluster, Job, connect
from supple.core.errors import SuppleError, UsageError
from supple.formats.hostlist import compress
from supple.formats.text import duration, moment, printable, printable_json
from supple.protocol.calls import JobDetails, JobInfo

NAME_WIDTH = 40


def queue(arguments: list[str]) -> None:
    command = parser("queue", json=True)
    command.add_argument("-a", "--all", action="store_true", help="jobs that have ended too")
    command.add_argument("-u", "--user", help="only this user's")
    given = command.parse_args(arguments)
    if given.user or not given.json:
        cluster = connect()
        jobs = [job for job in cluster.jobs(given.all) if given.user in (None, job.user)]
        if given.json:
            print_json(jobs)
            return
        rows = [_row(job, time.time()) for job in jobs]
        rows.insert(0, ("ID", "USER", "NAME", "STATE", "SIZE", "ASKED", "TIME", "HOSTS", "REASON"))
        print_table(rows if cluster.status().multi_user else [row[:1] + row[2:] for row in rows])
        return
    separator = b"["
    for page in connect().job_pages(given.all):
        if page != b"[]":
            sys.stdout.buffer.writelines((separator, memoryview(printable_json(page))[1:-1]))
            separator = b","
    sys.stdout.buffer.write(b"[]\n" if separator == b"[" else b"]\n")


def show(arguments: list[str]) -> None:
    command = parser("show", json=True)
    command.add_argument("id")
    given = command.parse_args(arguments)
    info = _job(connect(), given.id).info()
    if given.json:
        print_json(info)
    else:
        print_table([(name, value) for name, value in _fields(info) if value not in ("", None)])


def wait(arguments: list[str]) -> int:
    command = parser("wait")
    command.add_argument("ids", nargs="+", metavar="id", help="an array's id means all its tasks")
    command.add_argument("--timeout", type=float, metavar="SECONDS", help="give up after this long")
    given, cluster = command.parse_args(arguments), connect()
    jobs = [_job(cluster, id) for id in given.ids]
    for job in jobs[1:]:
        _check_exists(job)
    started, status = time.monotonic(), 0
    for job in jobs:
        try:
            info = job.wait(None if given.timeout is None else started + given.timeout - time.monotonic())
        except TimeoutError:
            raise SuppleError(f"job {job.id} has not ended after {given.timeout:g} s") from None
        if info.state != "completed":
            say(f"job {job.id} ended as {info.state}: {info.reason}")
            status = 1
    return status


def why(arguments: list[str]) -> None:
    command = parser("why", json=True)
    command.add_argument("id")
    given = command.parse_args(arguments)
    answer = _job(connect(), given.id).why()
    if given.json:
        print_json(answer)
        return
    lines = [answer.message, answer.advice]
    if answer.state == "pending":
        outlook = "Waiting will help." if answer.waiting_helps else "Waiting will not help."
        lines = [f"Job {answer.id} is pending: {answer.reason}. {outlook}", *lines]
    print_lines(printable(line) for line in [*lines, answer.estimate] if line)
    if answer.factors:
        rows = [(each.name, f"{each.value:.3f}", f"{each.weight:.3g}", f"{each.days:.3f}") for each in answer.factors]
        total = ("priority", "", "", f"{answer.priority:.3f}")
        print_lines([""])
        print_table([("FACTOR", "VALUE", "WEIGHT", "DAYS"), *rows, total], right_from=1)


def resize(arguments: list[str]) -> None:
    command = parser("resize")
    command.add_argument("id", help="inside a job, self is its id")
    command.add_argument("size", help="a number, or auto to leave it to the scheduler again")
    given = command.parse_args(arguments)
    if given.size != "auto" and not (given.size.isdecimal() and len(given.size) < 20):
        raise UsageError(f"the size must be a whole number or auto, not {given.size!r}")
    asked = None if given.size == "auto" else int(given.size)
    granted = _job(connect(), given.id).resize(asked)
    print(granted)
    if asked and granted < asked:
        say(f"asked for size {asked}, and {granted} is all that can be had now")


def logs(arguments: list[str]) -> None:
    from supple.cli.follow import Follower

    command = parser("logs")
    command.add_argument("id")
    command.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    given = command.parse_args(arguments)
    job = _job(connect(), given.id)
    follower = Follower(job)
    if given.follow:
        job.wait(tick=follower.tick)
    follower.finish()
    if follower.denied:
        raise SuppleError(f"you may not read {os.fsdecode(follower.denied)}; the file's own permissions decide that")
    if not follower.found:
        info = job.info()
        if info.started is None or info.state == "running":
            say(f"job {job.id} is {info.state} and has written nothing")
        else:
            path = os.fsdecode(job.output_files()[0][0])
            if not path:
                raise SuppleError(f"the output of job {job.id} was streamed by `supple run`, and is not kept")
            raise SuppleError(f"{path} does not exist here; it was removed, never made, or lies on another machine")


def cancel(arguments: list[str]) -> int:
    def cancel_one(job: Job) -> None:
        if not job.cancel():
            say(f"job {job.id} had already ended")

    return _for_each("cancel", arguments, cancel_one)


def hold(arguments: list[str]) -> int:
    return _for_each("hold", arguments, Job.hold)


def release(arguments: list[str]) -> int:
    return _for_each("release", arguments, Job.release)


def _for_each(name: str, arguments: list[str], action: Callable[[Job], None]) -> int:
    """One wrong id does not keep the others from being acted on."""
    command = parser(name)
    command.add_argument("ids", nargs="+", metavar="id", help="an array's id means all its tasks")
    ids, cluster, status = command.parse_args(arguments).ids, connect(), 0
    for id in ids:
        try:
            action(_job(cluster, id))
        except UsageError as error:
            say(str(error))
            status = error.exit_status
    return status


def _job(cluster: Cluster, id: str) -> Job:
    if id == "self" and "SUPPLE_JOB_ID" not in os.environ:
        raise UsageError("`self` means the job that this command runs in, and it runs in none; give an id")
    return cluster.job(os.environ["SUPPLE_JOB_ID"] if id == "self" else id)


def _check_exists(job: Job) -> None:
    """A mistyped id should not come to light only after hours of waiting for another."""
    try:
        job.info()
    except UsageError:
        raise
    except SuppleError:
        return  # the wait itself outlasts a dead controller


def _row(job: JobInfo, now: float) -> tuple[object, ...]:
    name = job.name if len(job.name) <= NAME_WIDTH else job.name[: NAME_WIDTH - 3] + "..."
    elapsed = "" if job.started is None else duration((job.ended or now) - job.started)
    reason = f"{job.reason} ({_tasks(job)})" if job.tasks and job.ended is None else job.reason
    return job.id, job.user, name, job.state, job.size or "", job.requested, elapsed, compress(job.hosts), reason


def _tasks(job: JobInfo) -> str:
    return ", ".join(f"{count} {state}" for state, count in (job.tasks or {}).items())


def _bill(job: JobDetails) -> str:
    return f"{job.billed_cpu_s:,.1f} CPU-seconds" + ", in full since it missed a deadline to shrink" * job.forfeited


def _fields(job: JobDetails) -> list[tuple[str, object]]:
    import shlex

    times = {"submitted": job.submitted, "started": job.started, "ended": job.ended}
    return [
        ("id", job.id),
        ("name", job.name),
        ("user", job.user),
        ("account", job.account),
        ("class", job.qos),
        ("partition", job.partition),
        ("state", job.state),
        ("reason", job.reason),
        ("tasks", _tasks(job)),
        ("command", shlex.join(job.command)),
        ("workdir", job.workdir),
        ("asked", f"{job.requested}, elastic ({job.elastic})" if job.elastic else job.requested),
        ("size", job.size or None),
        ("hosts", compress(job.hosts)),
        ("gpus", ",".join(job.gpus)),
        ("time limit", job.time_limit_s and duration(job.time_limit_s)),
        ("progress", None if job.progress is None else f"{job.progress:.0%}"),
        ("speeds", ", ".join(f"{speed:.3%}/s at size {size}" for size, speed in job.speeds.items())),
        ("resize cost", None if job.resize_cost_s is None else f"{job.resize_cost_s:.2f} s"),
        ("billed", _bill(job) if job.sizes else None),
        ("exit code", job.exit_code),
        ("restarts", job.restarts or None),
        *((name, seconds and moment(seconds)) for name, seconds in times.items()),
        *(
            ("" if position else "sizes", f"{moment(change.time)}  {change.size}  {change.cause}")
            for position, change in enumerate(job.sizes)
        ),
    ]
