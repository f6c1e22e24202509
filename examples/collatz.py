"""Finds the start below a limit with the longest Collatz chain: a checkpointing program for `--elastic=restart`.

    supple run -N 1 -n 1-8 --elastic=restart -- python examples/collatz.py 5000000

It saves its place after each batch, so it can simply die of the signal and carry on when it is run again.
"""

import json
import sys
from multiprocessing import Pool

import supple

BATCH = 20_000


def steps(number: int) -> int:
    count = 0
    while number != 1:
        number, count = 3 * number + 1 if number % 2 else number // 2, count + 1
    return count


def longest(starts: range) -> list[int]:
    best = max(starts, key=steps)
    return [steps(best), -best]  # of two chains as long, the smaller start wins


def main(limit: int) -> None:
    me = supple.current_job()
    checkpoint = me.checkpoint_dir / "place.json"
    place, best = json.loads(checkpoint.read_text()) if checkpoint.exists() else (1, [0, -1])
    print(f"from {place}, at size {me.size}", flush=True)
    batches = [range(low, min(low + BATCH, limit)) for low in range(place, limit, BATCH)]
    with Pool(me.size) as pool:
        for batch, found in zip(batches, pool.imap(longest, batches), strict=True):
            best = max(best, found)
            draft = checkpoint.with_suffix(".new")
            draft.write_text(json.dumps([batch.stop, best]))
            draft.replace(checkpoint)
            me.report(progress=batch.stop / limit)
    print(f"the longest chain below {limit}, of {best[0]} steps, starts at {-best[1]}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000)
