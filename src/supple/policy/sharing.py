"""Sizes: waiting jobs come first, then sizes that were asked for, then equal shares of the CPUs."""

from math import inf
from typing import Final

from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout, size_of
from supple.core.plan import SHRINKING, Wait
from supple.core.spec import RESTART
from supple.policy.draft import Draft, kept
from supple.policy.growth import Grower, fence_for, grow, running_grower, starting_growers
from supple.policy.recall import Donor, recall, space_without
from supple.policy.space import Fence
from supple.policy.stages import Place, Size

FIRST_CALM_SECONDS: Final = 0.25
CALM_DOUBLINGS: Final = 8
RECENT_SECONDS: Final = 600.0


class EqualShares(Size):
    def __init__(self, place: Place) -> None:
        self.place = place

    def at_start(self, draft: Draft, job: Job, fence: Fence | None) -> int:
        request = job.request
        if request.smallest * request.cpus > draft.reach.cpus:
            return 0
        most = request.at_most(draft.reach.capacity(request, request.preferred, NOWHERE, fence))
        if most <= request.smallest:
            return most
        # Each job still in the queue counts as a sharer, so that this one is not shrunk as soon as it starts.
        newcomers = max(draft.state.queue.length, job.waiting) if request.malleable else 1
        size = _share(draft, newcomers) // request.cpus
        if not request.malleable:  # it has this one chance; a malleable job gets the rest from `adjust`
            size = max(size, draft.soon.capacity(request, most, NOWHERE, fence))
        elif request.mode != RESTART:  # growing costs it little, so it need not wait for others to shrink
            size = request.at_most(draft.free.capacity(request, size, NOWHERE, fence)) or size
        return request.at_most(min(size, most)) or request.smallest

    def provide(self, draft: Draft, job: Job, size: int, fence: Fence | None) -> None:
        rooms = draft.free.rooms(job.request, size, NOWHERE, fence)
        if size_of(rooms) >= size:
            layout = self.place.choose(job.request, size, rooms)
            draft.plan.starts.append((job, layout))
        else:
            layout = self._claim(draft, job, size, NOWHERE, fence, _donors(draft, 0, even_asked=True))
        draft.admit(job, layout, fence)

    def adjust(self, draft: Draft) -> None:
        if draft.state.flexible or any(job.request.malleable for job, _ in draft.plan.starts):
            self._resize(draft)

    def _resize(self, draft: Draft) -> None:
        starting = starting_growers(draft)
        running = [grower for job, run in draft.state.flexible.items() if (grower := _grower(draft, job, run))]
        running.sort(key=lambda grower: grower.cpus)
        for grower in running:
            if asked := _asked(grower):
                self._serve(draft, grower, asked, _donors(draft, 0, even_asked=False))
        if running:
            self._level(draft, [grower for grower in running if not _asked(grower)])
        running = [
            grower for grower in running if grower.job not in draft.plan.shrinks and grower.job not in draft.plan.waits
        ]
        self._deal_out(draft, starting + running)
        draft.plan.grows = {grower.job: grower.more for grower in running if grower.more} | draft.plan.grows

    def _level(self, draft: Draft, growers: list[Grower]) -> None:
        """Bring those below an equal share up to it, at the cost of those above."""
        share = _share(draft, 0)
        donors = _donors(draft, share, even_asked=False)
        for grower in growers:
            if donors or draft.soon.cpus:
                self._serve(draft, grower, share // grower.job.request.cpus, donors)
                if grower.job in draft.plan.waits:
                    donors = _donors(draft, share, even_asked=False)

    def _serve(self, draft: Draft, grower: Grower, size: int, donors: list[Donor]) -> None:
        job, request = grower.job, grower.job.request
        wanted = grower.units_towards(size)
        if not wanted or job in draft.plan.shrinks:
            return
        fence = fence_for(draft, job)
        available = space_without(draft, donors).capacity(request, wanted, grower.held, fence)
        units = grower.units_towards(grower.size + available)
        if units and draft.free.capacity(request, units, grower.held, fence) < units:
            draft.take(job, grower.held, self._claim(draft, job, units, grower.held, fence, donors), fence)
        elif units:
            grow(draft, grower, grower.size + units, self.place)
            draft.plan.grows[job] = grower.more

    def _deal_out(self, draft: Draft, growers: list[Grower]) -> None:
        """Level the growers with what is idle; what one cannot use goes to whichever can."""
        growers.sort(key=lambda grower: grower.cpus, reverse=True)
        held = sum(grower.cpus for grower in growers)
        for done, grower in enumerate(growers):
            level = (draft.free.cpus + held) // (len(growers) - done)
            held -= grower.cpus
            grow(draft, grower, level // grower.job.request.cpus, self.place)
        for grower in reversed(growers):
            grow(draft, grower, grower.ceiling, self.place)

    def _claim(
        self, draft: Draft, job: Job, units: int, held: Layout, fence: Fence | None, donors: list[Donor]
    ) -> Layout:
        """Nothing is remembered: each pass makes the claim again, until the room is really free."""
        layout = recall(draft, job, units, held, fence, donors, self.place)
        giving = {
            other: run for other, run in draft.state.flexible.items() if draft.target(other, run) < run.allocation.size
        }
        deadlines = [
            run.notice.deadline if run.notice else draft.now + other.request.grace for other, run in giving.items()
        ]
        draft.plan.waits[job] = Wait(SHRINKING, list(giving), max(deadlines, default=inf))
        return layout


def _asked(grower: Grower) -> int:
    return grower.job.run.asked if grower.job.run else 0


def _share(draft: Draft, newcomers: int) -> int:
    """The CPUs for each job whose size is left to the scheduler."""
    cpus, sharers = draft.soon.cpus, newcomers
    for job, run in draft.state.flexible.items():
        if job.request.malleable and not run.asked and not run.ending:
            cpus += (draft.target(job, run) + size_of(draft.plan.grows.get(job, NOWHERE))) * job.request.cpus
            sharers += 1
    return cpus // max(sharers, 1)


def _donors(draft: Draft, keep_cpus: int, even_asked: bool) -> list[Donor]:
    donors = []
    for job, run in draft.state.flexible.items():
        size, request = draft.target(job, run), job.request
        if size > kept(job, run) and (even_asked or not run.asked) and job not in draft.plan.grows:
            floor = max(request.smallest, -(-keep_cpus // request.cpus))
            floor = next((choice for choice in request.choices if choice >= floor), floor)
            if size > floor and (not keep_cpus or job not in draft.plan.waits):
                donors.append(Donor(job, run, size, floor))
    return donors


def _grower(draft: Draft, job: Job, run: Run) -> Grower | None:
    grower = running_grower(job, run)
    if grower and job.request.mode == RESTART and not run.asking and (time := _calm_until(job)) > draft.now:
        draft.plan.wake = min(draft.plan.wake, time)
        return None
    return grower


def _calm_until(job: Job) -> float:
    """Each resize restarts the program. If growth keeps being taken back, wait ever longer to try again."""
    last = job.sizes[-1][0]
    recent = sum(time > last - RECENT_SECONDS for time, _, _ in job.sizes[-2 * CALM_DOUBLINGS - 1 :])
    return last + FIRST_CALM_SECONDS * (1 << (recent - 1) // 2)
