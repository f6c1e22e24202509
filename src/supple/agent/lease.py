"""Until when this node may run jobs that the controller would otherwise start again elsewhere.

It lies in a file, so that keepers hold to it even if their agent is dead or stuck.
"""

import os
import struct
import time

RECORD = struct.Struct("qd")  # a clock, and the end by that clock


class Lease:
    def __init__(self, directory: str) -> None:
        self._file = os.open(f"{directory}/lease", os.O_RDWR | os.O_CREAT, 0o600)

    def left(self) -> float:
        data = os.pread(self._file, RECORD.size, 0)
        clock, end = RECORD.unpack(data) if data else (time.CLOCK_MONOTONIC, 0.0)
        return float(end - time.clock_gettime(clock))

    def set(self, clock: int, end: float) -> None:
        os.pwrite(self._file, RECORD.pack(clock, end), 0)
