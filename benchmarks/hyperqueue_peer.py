"""Runs HyperQueue, without a journal, and times the requests that arrive on standard input."""

import json
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def make_job(command: list[str], tasks: int = 1, output: str | None = None) -> Job:
    job = Job()
    for _ in range(tasks):
        job.program(command, stdout=output, stderr=None)
    return job


def has_completed(job_id: int) -> bool:
    """Its own wait looks once a second, which would count against it. This looks once and returns."""
    seen = {}

    def look(jobs: dict) -> None:
        seen.update(jobs[job_id])
        raise InterruptedError

    try:
        client.connection.wait_for_jobs([job_id], look)
    except Exception:
        if not seen:
            raise
    assert not seen["failed"]
    return seen["completed"]


def wait(job_ids: list[int], pause: float = 0.03) -> None:
    for job_id in job_ids:
        while not has_completed(job_id):
            time.sleep(pause)


def array(jobs: int) -> float:
    job = make_job(["/bin/true"], jobs)
    start = time.perf_counter()
    wait([client.submit(job).id])
    return time.perf_counter() - start


def spread(workers: int) -> float:
    """As many tasks as there are workers of one core. It is free to give a worker two, which Supple is not."""
    job = make_job(["/bin/true"], workers)
    start = time.perf_counter()
    wait([client.submit(job).id], 0.003)
    return time.perf_counter() - start


def ready(_: None) -> float:
    """The client is connected by now."""
    return 0.0


def separate(jobs: int) -> float:
    start = time.perf_counter()
    job_ids = [client.submit(make_job(["/bin/true"])).id for _ in range(jobs)]
    wait(job_ids[-1:])
    seconds = time.perf_counter() - start
    wait(job_ids)
    return seconds


def stamp(path: str) -> float:
    start = time.time()
    client.submit(make_job(["/bin/date", "+%s.%N"], output=path))
    return start


def serve(pipe: Connection) -> None:
    """In a process of its own: its workers fork, which would get slower as the client's memory grew."""
    with LocalCluster(sys.argv[1]) as cluster:
        for _ in range(int(sys.argv[2])):
            cluster.start_worker(WorkerConfig(cores=int(sys.argv[3])))
        pipe.send(str(cluster.cluster.server_dir))
        pipe.poll(None)  # until the other end closes


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,)).start()
    theirs.close()
    with ours:
        client = Client(ours.recv())
        for line in sys.stdin:
            name, argument = json.loads(line)
            print("answer", globals()[name](argument), flush=True)
