"""Sizes: waiting jobs come first, then sizes that were asked for, and malleable jobs divide the rest."""

from typing import Final

from supple.core.events import Effect
from supple.core.job import Job, Run
from supple.core.machine import NOWHERE, Layout
from supple.policy.division import Division
from supple.policy.draft import Draft
from supple.policy.fairness import Fairness
from supple.policy.recall import Donor, await_room, recall
from supple.policy.round import Round
from supple.policy.space import Fence, kept
from supple.policy.stages import Limit, Place, Size

SAMPLE: Final = 200


class Sharing(Size):
    def __init__(self, division: Division, fairness: Fairness, place: Place, limits: list[Limit]) -> None:
        self.division = division
        self.fairness = fairness
        self.place = place
        self.limits = limits
        self._rounds = 0

    def at_start(self, draft: Draft, job: Job, fence: Fence | None) -> int:
        """A malleable job is admitted at its smallest, and gets the rest from `adjust`."""
        request = job.request
        if request.least_cpus > draft.reach.cpus:
            return 0
        space = draft.reach if draft.reach is draft.soon or self.division.lends(draft) else draft.soon
        wanted = request.smallest if request.malleable else request.preferred
        most = request.at_most(space.capacity(request, min(wanted, draft.ceiling // request.cpus), NOWHERE, fence))
        if most <= request.smallest:
            return most
        size = max(_equal_share(draft) // request.cpus, draft.soon.capacity(request, most, NOWHERE, fence))
        return request.at_most(min(size, most)) or request.smallest

    def provide(self, draft: Draft, job: Job, size: int, fence: Fence | None) -> None:
        request = job.request
        layout: Layout = {}
        starts = draft.free.capacity(request, size, NOWHERE, fence) == size
        if starts:
            layout = self.place.choose(request, size, draft.free.rooms(request, size, NOWHERE, fence))
        else:
            await_room(draft, job)
            if not draft.free.counts(request, fence):
                layout = recall(draft, job, size, NOWHERE, fence, _donors(draft), self.place)
        draft.admit(job, size, layout, fence, starts)

    def adjust(self, draft: Draft) -> None:
        if draft.state.flexible or (draft.admitted and any(each.job.request.malleable for each in draft.admitted)):
            Round(draft, self.division, self.fairness, self.place, self.limits).play(self._in_turn(draft))

    def _in_turn(self, draft: Draft) -> dict[Job, Run]:
        """The running jobs that take part in this round. Of thousands, each round evens out another sample."""
        state = draft.state
        if len(state.flexible) <= 2 * SAMPLE:
            return state.flexible
        self._rounds += 1
        return _sample(state.giving, self._rounds) | _sample(state.flexible, self._rounds)

    def learn(self, effects: list[Effect], now: float) -> None:
        self.division.learn(effects, now)
        self.fairness.learn(effects, now)


def _sample(runs: dict[Job, Run], turn: int) -> dict[Job, Run]:
    stride = len(runs) // SAMPLE + 1
    return {job: runs[job] for job in list(runs)[turn % stride :: stride]}


def _equal_share(draft: Draft) -> int:
    """The CPUs that a newcomer would get as one more of the malleable jobs."""
    cpus, sharers = draft.soon.cpus, 1
    for job, run in draft.state.flexible.items():
        if job.request.malleable and not run.asked and not run.ending:
            cpus += draft.target(job, run) * job.request.cpus
            sharers += 1
    return cpus // sharers


def _donors(draft: Draft) -> list[Donor]:
    return [
        Donor(job, run, draft.target(job, run), kept(job, run))
        for job, run in draft.state.giving.items()
        if draft.target(job, run) > kept(job, run)
    ]
