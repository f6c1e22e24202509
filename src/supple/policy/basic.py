"""The simplest stage of three kinds: order of arrival, arrays' throttles, and packing."""

from collections.abc import Iterator

from mypy_extensions import mypyc_attr

from supple.core.job import Job
from supple.core.machine import Layout
from supple.core.plan import THROTTLED, Wait
from supple.core.request import Request
from supple.policy.draft import Draft
from supple.policy.stages import Limit, Order, Place


class Arrival(Order):
    def walk(self, draft: Draft) -> Iterator[Job]:
        return draft.state.queue.walk(draft.sieve)


@mypyc_attr(allow_interpreted_subclasses=True)
class Throttle(Limit):
    def check(self, draft: Draft, job: Job) -> Wait | None:
        parent = job.parent or job
        array = parent.array
        if array and array.throttle and array.running + draft.tasks.get(parent, 0) >= array.throttle:
            return Wait(THROTTLED, [parent])
        return None


class Pack(Place):
    """As few nodes as will do. A job that asked for several is spread evenly over them."""

    def choose(self, request: Request, units: int, rooms: Layout) -> Layout:
        layout: Layout = {}
        left = units
        for node, room in rooms.items():
            if left <= 0 and len(layout) >= min(request.min_nodes, units):
                break
            layout[node] = min(room, left) if request.min_nodes == 1 else room
            left -= room
        if request.min_nodes > 1:
            for done, node in enumerate(sorted(layout, key=rooms.__getitem__)):
                layout[node] = min(rooms[node], units // (len(layout) - done))
                units -= layout[node]
        return layout
