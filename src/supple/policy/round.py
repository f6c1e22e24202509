"""One round of resizing, after the queue has had its turn.

Nothing is remembered: a job for which others must shrink makes its claim again in each pass, until the room is free.
"""

from typing import Final

from supple.core.job import Job, Run
from supple.core.spec import RESTART
from supple.policy.division import Division, Share
from supple.policy.draft import Draft
from supple.policy.fairness import Fairness
from supple.policy.growth import Grower, grow, running_grower, starting_grower
from supple.policy.recall import Donor, await_room, describe_room, recall, repay, space_without
from supple.policy.space import Space, kept
from supple.policy.stages import Limit, Place, focus

FIRST_CALM_SECONDS: Final = 0.25
CALM_DOUBLINGS: Final = 8
RECENT_SECONDS: Final = 600.0
NEXT_SAMPLE_SECONDS: Final = 1.0


class Round:
    def __init__(self, draft: Draft, division: Division, fairness: Fairness, place: Place, limits: list[Limit]) -> None:
        self._draft = draft
        self._division = division
        self._fairness = fairness
        self._place = place
        self._limits = limits
        self._shares: list[Share] = []
        self._surplus = 0  # the CPUs that they hold above their targets
        self._lent: Space | None = None  # what would be free without that

    def play(self, running: dict[Job, Run]) -> None:
        draft = self._draft
        self._gather(running)
        grows = draft.preempting is None and not draft.is_spent  # or it would only be taken back
        if grows:
            for job, run in draft.state.unsettled.items():
                if run.asked > run.allocation.size:
                    self._serve(job, run)
            self._divide()
            for share in self._shares:
                if share.target > share.size and not draft.is_spent:
                    self._raise(share)
        if draft.soon.cpus < 0:
            self._repay()
        if grows and draft.free.cpus:
            self._deal_out()
        if draft.plan.grows and draft.free.cpus and len(running) < len(draft.state.flexible):
            draft.wake_at(draft.now + NEXT_SAMPLE_SECONDS)
        if draft.making_room:
            describe_room(draft, draft.making_room)

    def _gather(self, running: dict[Job, Run]) -> None:
        draft = self._draft
        for admission in draft.admitted:
            if admission.job.request.malleable:
                self._shares.append(Share(admission.job, None, admission, admission.size))
        for job, run in running.items():
            if job.request.malleable and not run.asked and not run.ending:
                self._shares.append(Share(job, run, None, draft.target(job, run)))

    def _serve(self, job: Job, run: Run) -> None:
        draft, grower = self._draft, running_grower(job, run)
        if grower is None or job in draft.plan.shrinks or (not run.asking and self._is_unsettled(job)):
            return
        focus(draft, job, self._limits)
        self._count_surplus()
        units = self._obtainable(grower, run.asked)
        if units and not job.request.malleable:
            units = self._fairness.grant(draft, grower, units)
        self._obtain(grower, units)

    def _divide(self) -> None:
        draft, shares = self._draft, self._shares
        if not shares:
            return
        if on_gpus := [share for share in shares if _gpus_of_a_unit(share.job)]:
            self._divide_gpus(on_gpus)
        pool = draft.soon.cpus
        for share in shares:
            pool += share.size * share.unit
        self._division.divide(draft, shares, pool)
        for share in shares:
            if share.job.request.choices:
                share.target = max(share.job.request.at_most(share.target), share.least)
        self._count_surplus()

    def _divide_gpus(self, shares: list[Share]) -> None:
        """A job's part of the GPUs bounds its part of the CPUs."""
        pool = self._draft.soon.gpus
        for share in shares:
            share.unit = _gpus_of_a_unit(share.job)
            pool += share.size * share.unit
        self._division.divide(self._draft, shares, pool)
        for share in shares:
            share.most, share.target, share.unit = share.target, share.least, share.job.request.cpus

    def _raise(self, share: Share) -> None:
        draft, job, grower = self._draft, share.job, self._grower(share, share.target)
        if grower is None:
            return
        focus(draft, job, self._limits)
        if share.admission and job.request.mode != RESTART and not grower.waits:
            grow(draft, grower, share.target, self._place)  # more costs it little later, so it starts now
            self._lent = None
            if grower.size < share.target:
                draft.wake_at(draft.now)
        elif (units := self._obtainable(grower, share.target)) and self._pays(share, share.size + units):
            self._obtain(grower, units)
        share.size = grower.size

    def _deal_out(self) -> None:
        """What the targets leave idle goes first to the jobs that are starting or growing anyway."""
        draft = self._draft
        for changing in (True, False):
            for share in self._shares:
                job = share.job
                if draft.free.cpus < job.request.cpus or share.size >= job.request.largest:
                    continue
                if changing == (share.run is None or job in draft.plan.grows):
                    size = min(share.size + draft.free.cpus // job.request.cpus, job.request.largest)
                    if (grower := self._grower(share, size)) and not grower.waits:
                        focus(draft, job, self._limits)
                        grow(draft, grower, size, self._place)
                        share.size = grower.size

    def _grower(self, share: Share, size: int) -> Grower | None:
        """None if the job should not grow towards that size now."""
        job = share.job
        if job.request.reservation and self._draft.making_room:  # it could take what another is giving up for others
            return None
        if share.grower is None and share.admission:
            share.grower = starting_grower(share.admission)
        elif share.grower is None and share.run and self._pays(share, size) and job not in self._draft.plan.shrinks:
            grower = running_grower(job, share.run)
            share.grower = None if grower is None or self._is_unsettled(job) else grower
        return share.grower

    def _pays(self, share: Share, size: int) -> bool:
        return share.run is None or self._division.pays(self._draft, share, size)

    def _is_unsettled(self, job: Job) -> bool:
        """If growth keeps being taken back from a job that restarts or measures itself, wait ever longer."""
        if job.request.mode != RESTART and not (job.measures and job.measures.reports):
            return False
        last, recent = job.sizes[-1][0], 0
        for change in range(max(len(job.sizes) - 2 * CALM_DOUBLINGS - 1, 0), len(job.sizes)):
            recent += job.sizes[change][0] > last - RECENT_SECONDS
        calm = last + FIRST_CALM_SECONDS * (1 << (recent - 1) // 2)
        if calm > self._draft.now:
            self._draft.wake_at(calm)
        return calm > self._draft.now

    def _obtainable(self, grower: Grower, size: int) -> int:
        """How many units it could add towards a size, if the others went down to their targets."""
        draft, request, units = self._draft, grower.job.request, grower.units_towards(size)
        if draft.free.counts(request, None):
            units = min(units, draft.soon.cpus + self._surplus)
        elif draft.free.capacity(request, units, grower.layout, None) < units:
            self._lent = self._lent or space_without(draft, self._donors())
            units = self._lent.capacity(request, units, grower.layout, None)
        return grower.units_towards(grower.size + units)

    def _obtain(self, grower: Grower, units: int) -> None:
        """All at once, so that it is one resize."""
        draft, job, held = self._draft, grower.job, grower.layout
        if not units:
            return
        self._lent = None
        if not grower.waits and draft.free.capacity(job.request, units, held, None) == units:
            grow(draft, grower, grower.size + units, self._place)
            return
        await_room(draft, job)
        if job.run is None and not grower.waits:
            draft.plan.starts = [start for start in draft.plan.starts if start[1] is not grower.more]
        grower.size, grower.waits = grower.size + units, True
        if draft.free.counts(job.request, None):
            draft.promise(units, None)
        else:
            draft.take(job, held, recall(draft, job, units, held, None, self._donors(), self._place), None)
            self._count_surplus()

    def _donors(self) -> list[Donor]:
        return [
            Donor(share.job, share.run, share.size, share.target)
            for share in self._shares
            if share.run and share.size > share.target and share.grower is None
        ]

    def _count_surplus(self) -> None:
        draft, self._surplus, self._lent = self._draft, 0, None
        for share in self._shares:
            if share.run and share.grower is None:
                share.size = draft.target(share.job, share.run)
                if share.size > share.target:
                    self._surplus += draft.cpus_between(share.job, share.run, share.target, share.size)

    def _repay(self) -> None:
        """From the jobs above their targets; failing that from any, and last from those that asked for their size."""
        draft = self._draft
        above = [share for share in self._shares if share.size > share.target and share.grower is None]
        for share in sorted(above, key=_giving_order) if len(above) > 1 else above:
            if share.run:
                repay(draft, share.job, share.run, share.target)
        for asked in (False, True) if draft.soon.cpus < 0 else ():
            for job, run in draft.state.giving.items():
                if bool(run.asked) == asked and job not in draft.plan.grows:
                    repay(draft, job, run, kept(job, run))


def _gpus_of_a_unit(job: Job) -> int:
    request = job.request
    return request.gpus + (request.node_gpus if request.units_per_node == 1 else 0)


def _giving_order(share: Share) -> tuple[int, int]:
    return share.turn, (share.target - share.size) * share.unit
