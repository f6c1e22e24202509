from typing import Final

from mypy_extensions import mypyc_attr

from supple.formats.logs.traits import Needs, Scaling

NO_SUBMIT_TIME: Final = "no submit time"
NO_SIZE: Final = "no size"
NO_RUN_TIME: Final = "no run time"

MAX_SECONDS: Final = 1e10  # of any time in a log, so that sums keep their precision


@mypyc_attr(acyclic=True)
class LoggedJob:
    __slots__ = (
        "held",
        "limit",
        "name",
        "needs",
        "number",
        "repairs",
        "run",
        "scaling",
        "size",
        "submit",
        "user",
        "wait",
    )

    def __init__(
        self, number: int, submit: float, run: float, size: int, limit: float = 0.0, user: str = "", name: str = ""
    ) -> None:
        self.number = number
        self.submit = submit  # on the log's clock
        self.run = run
        self.size = size
        self.limit = limit  # 0 if the log has none
        self.user = user
        self.name = name  # its id, where that is not its number
        self.wait = -1.0  # as recorded; negative if it is not
        self.held = 0  # the processors that it was really given, where those were more
        self.repairs: tuple[str, ...] = ()
        self.needs: Needs | None = None
        self.scaling: Scaling | None = None

    def __reduce__(self) -> tuple[object, ...]:
        rest = {name: getattr(self, name) for name in ("wait", "held", "repairs", "needs", "scaling")}
        return LoggedJob, (self.number, self.submit, self.run, self.size, self.limit, self.user, self.name), rest

    def __setstate__(self, rest: dict[str, object]) -> None:
        for name, value in rest.items():
            setattr(self, name, value)

    @property
    def id(self) -> str:
        return self.name or str(self.number)

    @property
    def flaw(self) -> str:
        """Why it cannot be replayed, or an empty string."""
        if self.size <= 0:
            return NO_SIZE
        if not 0 < self.run < MAX_SECONDS:
            return NO_RUN_TIME
        return "" if 0 <= self.submit < MAX_SECONDS else NO_SUBMIT_TIME
