"""Loads a site's own stages, and keeps their mistakes from harming the rest."""

from typing import Final

from supple.core.errors import UsageError
from supple.core.events import Effect
from supple.core.machine import Layout
from supple.core.request import Request
from supple.policy.stages import Admit, Factor, Forecast, Limit, Order, Place, Size, Stage, fault

GROUP: Final = "supple.stages"
KINDS: Final = "Factor, Limit, Place, Order, Admit, Size or Forecast"


def load(name: str) -> Stage:
    from importlib.metadata import entry_points

    found = entry_points(group=GROUP)
    if name not in found.names:
        known = f"those installed are {', '.join(sorted(found.names))}" if found else "none is installed"
        raise UsageError(f"no package has an entry point {name!r} in the group {GROUP}; {known}")
    try:
        stage: object = found[name].load()()
    except Exception as error:
        raise UsageError(f"cannot load the stage {name} from {found[name].value}: {error!r}") from error
    if not isinstance(stage, (Factor, Limit, Place, Order, Admit, Size, Forecast)):
        raise UsageError(f"the stage {name} must be a {KINDS}, not a {type(stage).__name__}")
    return stage


class Listener(Stage):
    """What has happened has happened, whatever the stage makes of it."""

    def __init__(self, name: str, stage: Stage, problems: dict[str, str]) -> None:
        self._name = name
        self._stage = stage
        self._problems = problems

    def learn(self, effects: list[Effect], now: float) -> None:
        try:
            self._stage.learn(effects, now)
        except Exception as error:
            self._problems[self._name] = f"the stage {self._name} failed to learn: {fault(error)}"


class CheckedPlace(Place):
    def __init__(self, name: str, place: Place) -> None:
        self._name = name
        self._place = place

    def choose(self, request: Request, units: int, rooms: Layout) -> Layout:
        layout = self._place.choose(request, units, dict(rooms))
        placed = [layout[node] for node, room in rooms.items() if 0 < layout.get(node, 0) <= room]
        if sum(placed) != units or len(placed) != len(layout):
            raise ValueError(f"the stage {self._name} must put {units} units on the keys of `rooms`, within their room")
        return layout
