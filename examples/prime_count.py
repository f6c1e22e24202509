"""Counts the primes below a limit without finding them, by Legendre's recurrence. It is an ordinary, rigid job."""

import sys
from math import isqrt


def count_primes(highest: int) -> int:
    root = isqrt(highest)
    bounds = sorted({highest // k for k in range(1, root + 1)} | set(range(1, root + 1)), reverse=True)
    unsieved = {bound: bound - 1 for bound in bounds}  # the numbers from 2 to each bound that are left
    for prime in range(2, root + 1):
        smaller = unsieved[prime - 1]
        if unsieved[prime] > smaller:
            for bound in bounds:
                if bound < prime * prime:
                    break
                unsieved[bound] -= unsieved[bound // prime] - smaller
    return unsieved.get(highest, 0)


if __name__ == "__main__":
    limit = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000_000
    print(f"primes below {limit}: {count_primes(limit - 1)}")
