"""What the core is told of a logged job: all that its user asked for, and not how long it ran."""

from typing import Final

from msgspec.structs import replace

from supple.core.request import Request
from supple.core.spec import MAX_SIZE, RESTART, Spec
from supple.core.terms import Terms
from supple.formats.logs.job import LoggedJob
from supple.formats.logs.traits import EVOLVING, MOLDABLE, Needs, Scaling
from supple.formats.site import Site

MOST_KEPT: Final = 50_000


class Requests:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._pooled = site.pooled
        self._plain: dict[tuple[int, float], Request] = {}
        self._others: dict[Spec, Request] = {}

    def rigid(self, job: LoggedJob) -> Request:
        if not self._pooled and job.needs:
            return self._shared(self._on_nodes(job, job.needs))
        key = (job.size, job.limit)
        request = self._plain.get(key)
        if request is None:
            if len(self._plain) > MOST_KEPT:
                self._plain.clear()
            request = self._plain[key] = Request(Spec(job.size, job.size, job.size, limit=job.limit, grace=0.0))
        return request

    def flexible(self, job: LoggedJob, scaling: Scaling) -> Request:
        """Its memory goes with its CPUs, which may lie on any number of nodes. A resize restarts it."""
        spec = Spec(
            scaling.smallest,
            scaling.largest,
            scaling.preferred,
            limit=_scaled_limit(job.limit, scaling),
            mode="" if scaling.kind == MOLDABLE else RESTART,
            evolving=scaling.kind == EVOLVING,
            grace=0.0,
        )
        if not self._pooled and job.needs:
            spec = replace(spec, memory=job.needs.memory // job.size, only=self._nodes_for(job.needs))
        return self._shared(spec)

    def under(self, terms: Terms, request: Request, user: str) -> Request:
        return self._shared(terms.applied(request.spec, user))

    def _on_nodes(self, job: LoggedJob, needs: Needs) -> Spec:
        nodes = min(needs.nodes, job.size) or (1 if needs.gpus else 0)
        return Spec(
            job.size,
            job.size,
            job.size,
            memory=0 if nodes else needs.memory // job.size,
            node_memory=needs.memory // nodes if nodes else 0,
            node_gpus=-(-needs.gpus // nodes) if nodes else 0,
            min_nodes=nodes or 1,
            max_nodes=nodes or MAX_SIZE,
            only=self._nodes_for(needs),
            limit=job.limit,
            grace=0.0,
        )

    def _nodes_for(self, needs: Needs) -> tuple[str, ...]:
        partition = self._site.partitions.get(needs.partition)
        return partition.nodes if partition and len(partition.nodes) < len(self._site.nodes) else ()

    def _shared(self, spec: Spec) -> Request:
        request = self._others.get(spec)
        if request is None:
            if len(self._others) > MOST_KEPT:
                self._others.clear()
            request = self._others[spec] = Request(spec)
        return request


def _scaled_limit(limit: float, scaling: Scaling) -> float:
    """At the preferred size, and long enough for the same work at any other, even for a job that slows as it grows."""
    sizes = (scaling.smallest, scaling.preferred, scaling.largest)
    return max([limit / scaling.speed(size) * min(size / scaling.preferred, 1.0) for size in sizes])
