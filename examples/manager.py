"""Keeps a worker on each unit of its job: the skeleton of a runtime for `--elastic=managed`.

    supple run -n 1-8 --elastic=managed -- python examples/manager.py 1000000000

The workers are copies of primes.py. It waits for rank 0, which prints the result.
"""

import sys
import threading
from pathlib import Path

import supple

me = supple.current_job()
worker = [sys.executable, Path(__file__).with_name("primes.py"), *sys.argv[1:]]


def fill(size: int) -> None:
    for rank in range(1, size):
        me.start_worker(rank, worker)  # does nothing where one runs already


def follow_notices() -> None:
    while notice := me.next_notice():
        # A runtime that keeps state in its workers would first move it off the ranks from notice.size up.
        notice.acknowledge()
        fill(notice.size)


me.start_worker(0, worker)
fill(me.size)
threading.Thread(target=follow_notices, daemon=True).start()
sys.exit(me.wait_worker(0))
