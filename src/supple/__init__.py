"""Supple: a batch system whose jobs grow and shrink while they run."""

__all__ = ["SuppleError", "UsageError", "__version__", "connect", "current_job"]

from supple import compiled
from supple.core.errors import SuppleError, UsageError
from supple.version import __version__

compiled.install()

TYPE_CHECKING = False
if TYPE_CHECKING:
    from supple.client.cluster import connect
    from supple.runtime.job import current_job
else:

    def __getattr__(name):
        # Every command and daemon imports this file, so it loads the API only when asked.
        if name == "connect":
            from supple.client.cluster import connect as found
        elif name == "current_job":
            from supple.runtime.job import current_job as found
        else:
            raise AttributeError(f"module 'supple' has no attribute {name!r}")
        return found
