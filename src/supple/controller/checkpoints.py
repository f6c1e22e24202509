"""Jobs' checkpoint directories. A keeper makes one that is missing; one that a job has used is kept."""

import os
import stat
from contextlib import suppress

UNTOUCHED = stat.S_IFDIR | 0o700


def clear_unused(ended: list[bytes], wanted: list[bytes]) -> None:
    """Making and removing a directory is a fifth of the cost of a short job, so pass them on where possible."""
    for path in ended:
        with suppress(OSError):
            if wanted and os.lstat(path).st_mode == UNTOUCHED and not os.listdir(path):
                os.rename(path, wanted.pop())
            else:
                os.rmdir(path)
