"""`kill -9` of the controller."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import alive, kill, until
from msgspec.structs import replace

from supple import SuppleError
from supple.controller.store import Changes, Store

KILLS_PER_SEED = 50


def test_jobs_pending_running_and_mid_resize_survive_and_an_exit_meanwhile_is_recorded(cluster):
    ending, leaver = cluster.start()
    elastic = cluster.submit("-n 1-3 --elastic=workers --grace 600")
    staying, *departing = cluster.arrivals(3)
    for copy in departing:
        copy.ignore()
    waiting = cluster.submit("-n 2")
    assert cluster.show(waiting)["reason"] == "shrinking"
    kill(cluster.controller())
    assert "`supple up` restarts it" in cluster.error("queue", status=1)
    leaver.exit(3)
    cluster.run("up")
    assert cluster.wait(ending)["exit_code"] == 3
    assert all(alive(copy.pid) for copy in (staying, *departing))
    for copy in departing:
        copy.exit()
    assert waiting in {each.env["SUPPLE_JOB_ID"] for each in cluster.arrivals(2)}
    assert (staying("os.getpid()"), cluster.sizes(elastic)) == (staying.pid, [3, 1, 2])


def test_a_launch_that_never_reached_its_agent_is_made_once(cluster):
    agent = cluster.agent()
    os.kill(agent, signal.SIGSTOP)
    id = cluster.submit("", "sh", "-c", "echo ran >> runs")
    kill(cluster.controller())
    kill(agent)
    cluster.run("up")
    cluster.run("wait", id)
    assert (cluster.work / "runs").read_text() == "ran\n"


def test_a_node_is_known_by_the_identity_that_an_earlier_release_has_stored(cluster):
    agent = cluster.agent()
    os.kill(agent, signal.SIGSTOP)
    id = cluster.submit("", "true")
    kill(cluster.controller())
    kill(agent)
    with closing(Store(str(cluster.home / "state.db"))) as store:
        nodes = [replace(node, identity=node.identity.split()[-1], hardware=None) for node in store.nodes()]
        store.commit(Changes(store.next_number(), 1, nodes=nodes))
    cluster.run("up")
    cluster.run("wait", id)


def test_after_a_reboot_a_running_job_is_failed_and_not_run_again(cluster):
    id, program = cluster.start()
    waiting = cluster.submit("-n 4", "true")
    runtime = cluster.api.home.address().runtime
    for pid in [*(daemon.pid for daemon in cluster.daemons()), program.pid]:
        kill(pid)
    os.rename(runtime, cluster.work / "lost")
    cluster.run("wait", cluster.submit("", "true"), waiting)
    assert (cluster.show(id)["state"], cluster.show(id)["restarts"]) == ("failed", 0)


class Load:
    """Submits short jobs without pause. Each notes its run in one file, and exits with a status of its own."""

    def __init__(self, site, seed):
        self.acknowledged = []  # id, label, tasks
        self.progress = threading.Semaphore(0)
        self.stop = threading.Event()
        self._site, self._rng = site, random.Random(seed)

    def run(self):
        label = 0
        while not self.stop.is_set():
            label += 1
            try:
                self._submit(label)
            except SuppleError:
                continue  # not acknowledged, so it may have been accepted or not
            self.progress.release()

    def _submit(self, label):
        tasks = self._rng.choice([1, 1, 1, 3])
        line = f"echo {label}_${{SLURM_ARRAY_TASK_ID:-1}} >> runs; exit {label % 3}"
        options = {"array": f"1-{tasks}" if tasks > 1 else None, "ntasks": self._rng.choice([1, 1, 3])}
        job = self._site.api.submit(["sh", "-c", line], name=str(label), output=os.devnull, **options)
        self.acknowledged.append((job.id, label, tasks))


def controller_pid(site):
    try:
        return site.api.status().controller_pid
    except SuppleError:
        return None  # the load's next submission starts one


@pytest.mark.parametrize("seed", range(4))
def test_no_job_is_lost_or_run_twice_in_200_kills_under_load(site, seed):
    site.up(nodes=2)
    steady, bystander = site.start()
    # Each copy holds a lock for its rank, so a second process on one unit would fail the job.
    line = 'exec flock --nonblock --no-fork "rank-$SUPPLE_RANK" sleep 600'
    elastic = site.submit("-n 1-7 --elastic=workers", "sh", "-c", line)
    rng, load = random.Random(seed), Load(site, seed)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load.run)
        try:
            for _ in range(KILLS_PER_SEED):
                pid = until(lambda: controller_pid(site))
                while load.progress.acquire(blocking=False):
                    pass
                for _ in range(rng.randint(1, 4)):
                    assert load.progress.acquire(timeout=60)
                time.sleep(rng.choice([0, rng.uniform(0, 0.005), rng.uniform(0, 0.15)]))  # the moment under test
                kill(pid)
        finally:
            load.stop.set()
        loading.result()
    site.run("up")
    until(lambda: (status := site.api.status()).pending == 0 and status.running == 2)

    ids = [id for id, _, _ in load.acknowledged]
    assert len(set(ids)) == len(ids) >= KILLS_PER_SEED
    runs = Counter((site.work / "runs").read_text().split())
    assert set(runs.values()) == {1}
    for id, label, tasks in load.acknowledged:
        job = site.api.job(id).info()
        assert (job.name, job.exit_code) == (str(label), label % 3)
        assert all(f"{label}_{task}" in runs for task in range(1, tasks + 1))
    assert len(site.api.jobs(ended=True)) == len(runs) + 2
    assert (bystander("os.getpid()"), site.show(steady)["state"]) == (bystander.pid, "running")
    until(lambda: site.api.job(elastic).size == 7)
    assert site.show(elastic)["restarts"] == 0
    assert len(site.sizes(elastic)) > 2
