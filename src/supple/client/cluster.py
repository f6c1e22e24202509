"""A cluster and its jobs, as Python objects."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Self, TypeVar

import msgspec

from supple.client.connection import REDIAL_SECONDS, Connection, NoController
from supple.core.errors import ClosingError, UsageError
from supple.formats.text import readable
from supple.protocol import calls
from supple.protocol.home import Home

if TYPE_CHECKING:
    from supple.client.submission import Word
    from supple.protocol.hardware import Parts

T = TypeVar("T")

MAX_STARTS = 5  # for one submission; more would mean that the controller dies of it


def connect(home: "str | os.PathLike[str] | None" = None) -> "Cluster":
    """The cluster in this state directory, by default the one that SUPPLE_HOME names."""
    return Cluster(Home(home))


class Cluster:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.connection = Connection(home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. The cluster and its jobs go on."""
        self.connection.close()

    def submit(
        self, command: "Sequence[Word]" = (), *, env: Mapping[str, str] | None = None, **options: object
    ) -> "Job":
        """Submit a command, starting the cluster if none is up. Returns once the job is on disk.

        The options are those of `supple submit`, with underscores. `env` replaces this process's environment.
        """
        from supple.client.submission import build_submission
        from supple.formats.options import from_keywords

        return self.send(build_submission(command, from_keywords(options), env=env))

    def submit_script(
        self, path: "Word", *arguments: "Word", env: Mapping[str, str] | None = None, **options: object
    ) -> "Job":
        """Submit a batch script as it is now. These options win over its #SBATCH and #SUPPLE lines."""
        from supple.client.submission import build_submission
        from supple.formats.options import from_keywords, overridden
        from supple.formats.script import read_script

        script, directives = read_script(os.fsdecode(path))
        return self.send(
            build_submission([path, *arguments], overridden(directives, from_keywords(options)), script, env)
        )

    def send(self, submission: calls.Submit) -> "Job":
        starts = 0
        while True:
            try:
                return Job(self, self.connection.call(submission, str))
            except ClosingError:
                time.sleep(REDIAL_SECONDS)
            except NoController as error:
                submission.retry = True
                if error.crashed and self._inside_own_job():
                    time.sleep(REDIAL_SECONDS)  # a controller started from here would end with this job
                elif (starts := starts + 1) > MAX_STARTS:
                    raise
                else:
                    self._start()

    def job(self, id: str | int) -> "Job":
        """A handle for an id. Nothing is asked until it is used."""
        return Job(self, str(id).encode(errors="replace").decode())

    def jobs(self, ended: bool = False) -> list[calls.JobInfo]:
        """The pending and running jobs, and with `ended` all others too, oldest first."""
        return [job for page in self.job_pages(ended) for job in msgspec.json.decode(page, type=list[calls.JobInfo])]

    def job_pages(self, ended: bool) -> Iterator[bytes]:
        """The same as JSON lists, a few thousand jobs at a time."""
        after = 0
        while True:
            page = self.call(calls.ListJobs(after, ended), calls.Page)
            yield page.json
            if not (after := page.after):
                return

    def status(self) -> calls.ClusterInfo:
        return self.connection.call(calls.Status(), calls.ClusterInfo)

    def nodes(self) -> list[calls.NodeInfo]:
        return self.call(calls.Nodes(), list[calls.NodeInfo])

    def parts(self) -> "Parts":
        """The entities, what has failed, and each node's hardware."""
        from supple.protocol.hardware import Parts

        return self.call(calls.Inventory(), Parts)

    def usage(self) -> list[calls.UsageInfo]:
        """The bill and the share of each account and user."""
        return self.call(calls.Usage(), list[calls.UsageInfo])

    def drain(self, *nodes: str, reason: str = "") -> None:
        """Start nothing more on these nodes, given as names or lists such as n[1-4]. What runs there goes on.

        A rack, switch or other entity takes out what depends on it.
        """
        self.call(calls.Drain(_expanded(nodes), readable(os.fsencode(reason))), bool)

    def resume(self, *nodes: str) -> None:
        self.call(calls.Drain(_expanded(nodes), None), bool)

    def remove(self, *nodes: str) -> None:
        """Forget nodes that are down for good."""
        self.call(calls.Remove(_expanded(nodes)), bool)

    def call(self, call: calls.Call, kind: type[T]) -> T:
        """A cluster that stopped only because it was idle is started again, so that nobody need notice."""
        try:
            return self.connection.call(call, kind)
        except NoController as error:
            from supple.client.daemons import stopped_when_idle

            if error.crashed or not stopped_when_idle(self.home):
                raise
        self._start()
        return self.connection.call(call, kind)

    def revive(self) -> None:
        """Restart the controller if it has died."""
        try:
            self.status()
        except NoController as error:
            if error.crashed and not self._inside_own_job():
                self._start()

    def _start(self) -> None:
        from supple.client.daemons import up_on_demand

        if not self.home.is_startable:
            time.sleep(REDIAL_SECONDS)  # its owner or its agent may yet bring it back
            return
        try:
            message = up_on_demand(self.home)
        except NoController:
            return  # it died while starting; the caller's next try finds out
        if message:
            print(f"supple: {message}", file=sys.stderr)

    def _inside_own_job(self) -> bool:
        return "SUPPLE_JOB_ID" in os.environ and os.environ.get("SUPPLE_HOME") == self.home.path


def own_secret() -> str:
    return os.environ.get("SUPPLE_JOB_SECRET", "")


def _expanded(lists: Sequence[str]) -> list[str]:
    from supple.formats import hostlist

    try:
        return hostlist.expand(readable(os.fsencode(",".join(lists))))
    except ValueError as error:
        raise UsageError(str(error)) from None


class Job:
    def __init__(self, cluster: Cluster, id: str) -> None:
        self.id = id
        self._cluster = cluster
        self._final: calls.JobDetails | None = None

    def __repr__(self) -> str:
        return f"<supple job {self.id}>"

    def info(self) -> calls.JobDetails:
        """All that `supple show` tells, as of now."""
        return self._final or self._cluster.call(calls.Show(self.id), calls.JobDetails)

    @property
    def state(self) -> str:
        return self.info().state

    @property
    def size(self) -> int:
        return self.info().size

    @property
    def exit_code(self) -> int | None:
        return self.info().exit_code

    def wait(self, timeout: float | None = None, tick: Callable[[], None] | None = None) -> calls.JobDetails:
        """Return when the job has ended, in whatever state, or raise TimeoutError.

        This outlasts a restart of the controller. `tick` is called several times a second meanwhile.
        """
        if self._final is None:
            connection, call = self._cluster.connection, calls.Wait(self.id)
            # However short the timeout, a job that has already ended gets the time to say so.
            deadline = inf if timeout is None else time.monotonic() + max(timeout, 0.05)
            try:
                try:
                    self._final = connection.call_patiently(call, calls.JobDetails, deadline, tick)
                except NoController:
                    self.info()  # wakes a cluster that stopped when idle
                    self._final = connection.call_patiently(call, calls.JobDetails, deadline, tick)
            except TimeoutError:
                raise TimeoutError(f"job {self.id} has not ended after {timeout} s") from None
        return self._final

    def why(self) -> calls.Explanation:
        return self._cluster.call(calls.Why(self.id), calls.Explanation)

    def cancel(self) -> bool:
        """False if it had already ended. Its processes may take the grace period to go."""
        return self._cluster.call(calls.Cancel(self.id), bool)

    def hold(self) -> None:
        self._cluster.call(calls.Hold(self.id, held=True), bool)

    def release(self) -> None:
        self._cluster.call(calls.Hold(self.id, held=False), bool)

    def resize(self, size: int | str | None) -> int:
        """Ask for a size and return what was granted. None or "auto" leaves the size to the scheduler again."""
        inside = self._cluster._inside_own_job() and self.id in (
            os.environ["SUPPLE_JOB_ID"],
            os.environ.get("SLURM_JOB_ID"),
        )
        text = "auto" if size is None else str(size)
        if text != "auto" and not (text.isdecimal() and len(text) < 10 and int(text)):
            raise UsageError(f"{size!r} is not a size; give a whole number from 1 up, or auto")
        connection = self._cluster.connection
        call = connection.call_patiently if inside else self._cluster.call
        call(calls.Resize(self.id, 0 if text == "auto" else int(text), inside, own_secret()), bool)
        return connection.call_patiently(calls.Granted(self.id), calls.SizeInfo).size

    def output_files(self) -> list[tuple[bytes, bytes]]:
        """The output and error file of each of its processes; none before it starts."""
        return self._cluster.call(calls.Outputs(self.id), list[tuple[bytes, bytes]])
