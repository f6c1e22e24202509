class SuppleError(Exception):
    """A failure whose message names the cause and the next step."""

    exit_status = 1


class UsageError(SuppleError):
    """A wrong call or unusable input. Repeating it unchanged cannot help."""

    exit_status = 2


class ClosingError(SuppleError):
    """The cluster is stopping. Nothing was done, and the call may be made again to the next one."""

    exit_status = 3  # seen only between the controller and the client, which retries


class StoreError(SuppleError):
    """It cannot be done just now, as on a full disk or during a prolog. Nothing was done."""

    exit_status = 4  # likewise
