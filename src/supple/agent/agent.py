"""Carries out the controller's orders, and remembers each launch until the controller has stored its end."""

import time
from collections.abc import Callable

from supple.agent.keepers import Keepers
from supple.protocol.orders import Forget, Key, Launch, Order, Report, Stop


class Agent:
    def __init__(self, keepers: Keepers, tell: Callable[[Report], None]) -> None:
        self.reports: dict[Key, Report] = {}
        self.leaving = ""  # the reason, once it has been told to
        self._keepers = keepers
        self._tell = tell

    def obey(self, order: Order) -> None:
        if isinstance(order, Launch):
            if order.key not in self.reports:
                self._launch(order)
        elif isinstance(order, Forget):
            if order.key in self.reports and self.reports[order.key].ended:
                del self.reports[order.key]
                self._keepers.forget(order.key)
        elif isinstance(order, Stop):
            self._keepers.stop(order)
        else:
            self.leaving = order.reason

    def observe(self, report: Report) -> None:
        self.reports[report.key] = report
        self._tell(report)

    def _launch(self, launch: Launch) -> None:
        self.reports[launch.key] = Report(launch.key)
        try:
            self._keepers.start(launch)
        except OSError as error:
            problem = f"cannot start a keeper process: {error.strerror}"
            self.observe(Report(launch.key, ended=time.time(), error=problem, fatal=True))
