"""Counts the primes below a limit with a segmented sieve: a work queue for `--elastic=workers`.

    supple run -n 1-8 --elastic=workers -- python examples/primes.py 1000000000

The queue is a directory with a file for each segment. A copy locks a segment while it sieves it, so
when Supple ends that copy, the kernel hands the segment back. The program needs no code for resizing.
"""

import fcntl
import sys
from math import isqrt
from pathlib import Path

import supple

SEGMENT = 10_000_000


def sieve(low: int, high: int, odd_primes: list[int]) -> bytearray:
    """One flag for each odd number from the even `low` up to `high`: 1 if it is prime."""
    flags = bytearray(b"\1") * ((high - low) // 2)
    for prime in odd_primes:
        multiple = max(prime * prime, (low + prime) // (2 * prime) * 2 * prime + prime)
        first = (multiple - low) // 2
        flags[first::prime] = bytes(len(range(first, len(flags), prime)))
    if low == 0 and flags:
        flags[0] = 0
    return flags


def odd_primes_to(limit: int) -> list[int]:
    flags = sieve(0, limit + 1, odd_primes_to(isqrt(limit)) if limit >= 9 else [])
    return [2 * position + 1 for position, flag in enumerate(flags) if flag]


def count_segment(queue: Path, low: int, limit: int, odd_primes: list[int], wait: bool) -> int | None:
    """None if another copy is at it."""
    with open(queue / str(low), "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        file.seek(0)
        if done := file.read():
            return int(done)
        count = sieve(low, min(low + SEGMENT, limit), odd_primes).count(1)
        file.write(str(count))
        return count


def main(limit: int) -> None:
    me, odd_primes = supple.current_job(), odd_primes_to(isqrt(limit))
    segments = range(0, limit, SEGMENT)
    for low in segments:
        count_segment(me.checkpoint_dir, low, limit, odd_primes, wait=False)
        if me.rank == 0:
            me.report(progress=low / limit)
    if me.rank == 0:
        odd = sum(count_segment(me.checkpoint_dir, low, limit, odd_primes, wait=True) for low in segments)
        print(f"primes below {limit}: {odd + (limit > 2)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000_000)
