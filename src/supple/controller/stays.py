"""A job's stay on each of its nodes, from the site's prolog to its epilog.

These run as launches of their own, with serials below zero. Nothing starts on a node before its prolog has passed,
and the job holds a node until its epilog has ended.
"""

from collections.abc import Collection

from supple.controller.launch import hook_orders
from supple.controller.ledger import Ledger
from supple.controller.outbox import Outbox
from supple.controller.records import Entry, Stay
from supple.core.job import Run
from supple.protocol.orders import EPILOG, PROLOG
from supple.protocol.settings import Hooks


class Stays:
    def __init__(self, ledger: Ledger, outbox: Outbox, hooks: Hooks) -> None:
        self._ledger, self._outbox, self._hooks = ledger, outbox, hooks

    def restore(self) -> set[str]:
        """A job that began before there were hooks is past its prologs. Returns the nodes on which hooks run."""
        nodes: set[str] = set()
        for entry, run in self._ledger.running():
            work = entry.work
            if work.stay:
                nodes.update(node for node, _ in work.stay.hooks.values())
            elif (self._hooks.prolog or self._hooks.epilog) and work.launches > work.earlier_launches:
                work.stay = Stay({node.name for node in run.allocation.held})
                self._ledger.changed[entry.job.number] = entry
        return nodes

    def prepare(self, entry: Entry, run: Run) -> Collection[str]:
        """Begin a stay on each new node. Returns those on which nothing may start yet."""
        work = entry.work
        if work.stay is None and not (self._hooks.prolog or self._hooks.epilog):
            return ()
        stay = work.stay = work.stay or Stay()
        if new := [node.name for node in run.allocation.layout(run.target) if node.name not in stay.nodes]:
            stay.nodes.update(new)
            self._start(entry, run, stay, new if self._hooks.prolog else [], PROLOG)
        return {node for node, _ in stay.hooks.values()}

    def leave(self, entry: Entry, run: Run, size: int) -> bool:
        """End the stays on the nodes that it does not need at this size. Returns whether that is done."""
        if (stay := entry.work.stay) is None:
            return True
        kept = {node.name for node in run.allocation.layout(size)}
        busy = {node for node, _ in stay.hooks.values()} | {process.node for process in entry.work.processes.values()}
        if left := sorted(stay.nodes - kept - busy):
            stay.nodes.difference_update(left)
            self._start(entry, run, stay, left if self._hooks.epilog else [], EPILOG)
        return stay.nodes <= kept and all(node in kept for node, _ in stay.hooks.values())

    def repeat(self, nodes: Collection[str]) -> None:
        """For agents that may have missed an order. One that has not ignores it."""
        for entry, run in self._ledger.running():
            if stay := entry.work.stay:
                self._order(entry, run, {serial: hook for serial, hook in stay.hooks.items() if hook[0] in nodes})

    def give_up(self, nodes: set[str]) -> dict[str, str]:
        """Returns those that miss an epilog by it, each with a job."""
        missed: dict[str, str] = {}
        for entry, _ in self._ledger.running():
            stay = entry.work.stay
            if stay and (lost := nodes & stay.nodes.union(node for node, _ in stay.hooks.values())):
                missed |= dict.fromkeys(lost if self._hooks.epilog else (), entry.job.id)
                stay.nodes -= nodes
                stay.hooks = {serial: hook for serial, hook in stay.hooks.items() if hook[0] not in nodes}
                self._ledger.touch(entry)
        return missed

    def _start(self, entry: Entry, run: Run, stay: Stay, nodes: list[str], name: str) -> None:
        hooks = {-stay.hooks_run - at: (node, name) for at, node in enumerate(nodes, 1)}
        stay.hooks_run += len(nodes)
        stay.hooks |= hooks
        self._ledger.changed[entry.job.number] = entry
        self._order(entry, run, hooks)

    def _order(self, entry: Entry, run: Run, hooks: dict[int, tuple[str, str]]) -> None:
        for node, order in hook_orders(entry, run, hooks) if hooks else ():
            self._outbox.add(node, order)
