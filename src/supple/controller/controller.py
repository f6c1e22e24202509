"""One turn of the controller: apply all that has arrived, schedule, commit, and only then speak.

It has no clock and no sockets of its own. If a turn fails, as on a full disk, memory is ahead of the
store; the controller then reloads from the store, exactly as after a crash.
"""

import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

import msgspec

from supple.controller.agents import Agents, Links, Peer
from supple.controller.checkpoints import clear_unused
from supple.controller.commands import Commands
from supple.controller.damage import is_damage
from supple.controller.launch import Launches
from supple.controller.ledger import Ledger
from supple.controller.questions import NotYet, Questions
from supple.controller.records import Entry
from supple.controller.store import Damaged, Store
from supple.controller.supervisor import Supervisor
from supple.core import events
from supple.core.errors import ClosingError, StoreError, SuppleError, UsageError
from supple.core.job import CANCELLED
from supple.core.terms import Terms
from supple.formats.text import counted, listed
from supple.policy.presets import build
from supple.protocol import calls
from supple.protocol.orders import Hello, Launch, Leave, Report, Stop
from supple.protocol.settings import Settings

log = logging.getLogger(__name__)

Letter = tuple[Peer, object]  # a message, or None when the peer has gone

GATHER_SECONDS = 2.0  # after a start, for agents to dial in before anything is decided without them
RETRY_SECONDS = 1.0
LEAVE_SECONDS = 5.0

_encode = msgspec.msgpack.Encoder().encode


def reply(value: object) -> calls.Reply:
    if isinstance(value, SuppleError):
        return calls.Reply(value.exit_status, msgspec.Raw(_encode(os.fsencode(str(value)))))
    return calls.Reply(0, msgspec.Raw(_encode(value)))


class Controller:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        launches: Launches,
        send: Callable[[Peer, object], None],
        now: float,
    ) -> None:
        self.settings = settings
        self.closers: list[Peer] | None = None  # those who asked it to stop, once it is stopping
        self.stopped = False
        self._store, self._launches, self._send = store, launches, send
        self._terms = settings.terms
        self._links = Links()
        self._parked: dict[int, list[tuple[Peer, calls.Question]]] = {}
        self._parked_on: dict[Peer, int] = {}
        self._unstored: list[Letter] = []  # what must be applied again after a failed turn
        self._retry_at = self._leave_by = inf
        self._gather_until = now + GATHER_SECONDS
        self._last_use = now
        self._load(now)

    def next_turn(self, now: float) -> float:
        """When a turn is due even if nothing arrives."""
        if self._retry_at < inf:
            return self._retry_at
        if self.closers is not None:
            return min(self._leave_by, self._agents.next_expiry)
        return min(max(self.ledger.core.next_pass(now), self._gather_until), self._agents.next_expiry)

    def turn(self, inbox: Sequence[Letter], now: float) -> None:
        questions = [(peer, message) for peer, message in inbox if isinstance(message, calls.Question)]
        letters = [letter for letter in inbox if not isinstance(letter[1], calls.Question)]
        for peer, message in inbox:
            if message is None:
                self._unpark(peer)
        if self._retry_at == inf or now >= self._retry_at or any(isinstance(m, calls.Command) for _, m in letters):
            letters, self._unstored = self._unstored + letters, []
            try:
                replies = self._decide(letters, now)
                changed = self.ledger.commit()
            except Exception as error:
                self._recover(letters, error, now)
            else:
                questions += self._announce(replies, changed, now)
        else:
            self._unstored += letters
        for peer, question in questions:
            self._answer(peer, question, now)
        self._wind_down(bool(inbox), now)

    def _load(self, now: float) -> None:
        self.ledger = Ledger(self._store, self._terms, self._launches.user, now)
        self._supervisor = Supervisor(self.ledger, self._launches)
        self._agents = Agents(self.ledger, self._supervisor, self._links, self.settings.lease_seconds)
        self._commands = Commands(self.ledger, self._supervisor)
        self._questions = Questions(self.ledger, self._launches, self._links)
        self._agents.restore(self.settings.node_names, now)

    def _decide(self, letters: list[Letter], now: float) -> list[Letter]:
        replies: list[Letter] = []
        for peer, message in letters:
            if isinstance(message, Report):
                self._agents.report(peer, message, now)
            elif isinstance(message, calls.Command):
                try:
                    if (value := self._perform(peer, message, now)) is not None:
                        replies.append((peer, value))
                except SuppleError as error:
                    replies.append((peer, error))
            elif isinstance(message, Hello):
                self._agents.hello(peer, message, now)
                if self._links.peers.keys() >= set(self.settings.node_names):
                    self._gather_until = 0.0
            else:
                self._agents.lost(peer, now)
        if self._links.silent_since:
            self._agents.expire_leases(now)
        self._supervisor.supervise(now)
        if self.closers is None and now >= max(self.ledger.core.next_pass(now), self._gather_until):
            self.ledger.apply(events.Schedule(), now)
            self._supervisor.supervise(now)
        return replies

    def _perform(self, peer: Peer, call: calls.Command, now: float) -> object:
        if isinstance(call, calls.Down):
            self._close(peer, call.cancel, now)
            return None
        if self.closers is not None and isinstance(call, calls.Submit):
            raise ClosingError("the cluster is stopping; try again")
        return self._commands.perform(call, now)

    def _announce(
        self, replies: list[Letter], changed: dict[int, Entry], now: float
    ) -> list[tuple[Peer, calls.Question]]:
        """Speak, now that it is all on disk. Returns the waiting questions that may have an answer."""
        self._retry_at, self._questions.problem = inf, ""
        ended = [entry.job for entry in changed.values() if entry.job.ended is not None and entry.job.sizes]
        first = [order for _, order in self._supervisor.orders if isinstance(order, Launch) and order.key[1] == 1]
        clear_unused([self._launches.checkpoints(job) for job in ended], [order.checkpoints for order in first])
        for peer, answer in self._agents.answers:
            self._send(peer, answer)
        for name, order in self._supervisor.orders:
            if name in self._links.peers:  # otherwise its next Hello shows what it has missed
                self._send(self._links.peers[name], order)
        self._agents.answers.clear()
        self._supervisor.orders.clear()
        for peer, value in replies:
            if peer is not None:
                self._send(peer, reply(value))
        woken = [pair for number in changed for pair in self._parked.pop(number, ())]
        if self.ledger.sweep_due(now):
            with suppress(sqlite3.Error):
                self.ledger.sweep_blobs()
        return woken

    def _recover(self, letters: list[Letter], error: Exception, now: float) -> None:
        problem = self._describe(error)
        if self._retry_at == inf:
            log.error("%s", problem, exc_info=not isinstance(error, sqlite3.Error))
        # A cancel takes effect even so: the job may be the very one that is filling the disk.
        for name, order in self._supervisor.orders:
            job = self.ledger.state.jobs.get(order.key[0]) if isinstance(order, Stop) else None
            if job and job.run and job.run.ending == CANCELLED and name in self._links.peers:
                self._send(self._links.peers[name], order)
        for peer, message in letters:
            if not isinstance(message, calls.Command):
                self._unstored.append((peer, message))
            elif isinstance(message, calls.Cancel) and isinstance(error, sqlite3.Error):
                self._unstored.append((None, message))
                if peer is not None:
                    self._send(
                        peer,
                        reply(SuppleError(f"the job is being stopped, but that is not stored yet: {problem}")),
                    )
            elif peer is not None:
                refused = "the job was not accepted" if isinstance(message, calls.Submit) else "nothing was changed"
                kind = StoreError if isinstance(error, sqlite3.Error) and not is_damage(error) else SuppleError
                self._send(peer, reply(kind(f"{refused}: {problem}")))
                if isinstance(message, calls.Down):
                    self.closers = None
        self._load(now)
        self._retry_at, self._questions.problem = now + RETRY_SECONDS, problem

    def _describe(self, error: Exception) -> str:
        if is_damage(error):
            return str(Damaged(f"{self._store.path} is damaged ({getattr(error, 'what', error)})"))
        if isinstance(error, sqlite3.Error):
            return f"cannot write to {self._store.path} ({error}); free some space there, and the cluster carries on"
        return f"the controller hit a bug ({error!r}); the details are in logs/controller.log in the state directory"

    def _adopt(self, terms: Terms, now: float) -> bool:
        """Between turns all is stored, so a new policy takes over as it would after a restart."""
        if terms != self._terms:
            build(terms)  # first, so that terms that do not work change nothing
            self._terms = terms
            self._load(now)
        return True

    def _answer(self, peer: Peer, question: calls.Question, now: float) -> None:
        value: object
        try:
            if isinstance(question, calls.Adopt):
                value = self._adopt(msgspec.msgpack.decode(question.terms, type=Terms), now)
            else:
                value = self._questions.answer(question, now)
        except SuppleError as error:
            value = error
        except Exception as error:
            log.exception("could not answer %r", question)
            value = SuppleError(self._describe(error))
        if isinstance(value, NotYet):
            self._parked.setdefault(value.number, []).append((peer, question))
            self._parked_on[peer] = value.number
        else:
            self._parked_on.pop(peer, None)
            try:
                self._send(peer, reply(value))
            except UsageError as error:
                self._send(peer, reply(SuppleError(f"the answer is too long: {error}")))

    def _unpark(self, peer: Peer) -> None:
        number = self._parked_on.pop(peer, 0)
        if others := [pair for pair in self._parked.pop(number, ()) if pair[0] is not peer]:
            self._parked[number] = others

    def _close(self, peer: Peer, cancel: bool, now: float) -> None:
        state = self.ledger.state
        if state.running and not cancel:
            running = listed([job.id for job in state.timeline.times])
            raise SuppleError(
                f"{counted(state.running, 'job')} still running ({running}); wait, or use `supple down --cancel`"
            )
        for job in list(state.jobs.values()) if cancel else ():
            if job.ended is None:
                self.ledger.apply(events.Cancel(job), now)
        self.closers = [*(self.closers or ()), peer]

    def _wind_down(self, used: bool, now: float) -> None:
        """Stop when asked or long idle: first the jobs end, then the agents leave."""
        if used or self.ledger.state.running or self._parked:
            self._last_use = now
        if self.closers is None and 0 < self.settings.idle_seconds <= now - self._last_use:
            self.closers = []
        if self.closers is None or self.ledger.state.running:
            return
        if self._leave_by == inf:
            self._leave_by = now + LEAVE_SECONDS
            for peer in self._links.peers.values():
                self._send(peer, Leave("the cluster is stopping"))
        self.stopped = not self._links.peers or now >= self._leave_by
