"""One turn of the controller: apply all that has arrived, schedule, commit, and only then speak.

It has no clock and no sockets of its own. If a turn fails, as on a full disk, memory is ahead of the
store; the controller then reloads from the store, exactly as after a crash.
"""

import logging
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import msgspec

from supple.controller import mail
from supple.controller.access import Caller, authorize
from supple.controller.agents import Agents
from supple.controller.checkpoints import clear_unused
from supple.controller.commands import Commands
from supple.controller.damage import is_damage
from supple.controller.gathering import Gathering
from supple.controller.inventory import Checked, Checks, Inventory
from supple.controller.launch import Launches
from supple.controller.ledger import Ledger
from supple.controller.links import Links
from supple.controller.questions import NotYet, Questions
from supple.controller.readers import Readers
from supple.controller.records import Entry
from supple.controller.store import Damaged, Store
from supple.controller.supervisor import Supervisor
from supple.controller.switchboard import Letter, Switchboard
from supple.controller.waiting import Waiting
from supple.core import events
from supple.core.errors import ClosingError, StoreError, SuppleError
from supple.core.job import CANCELLED
from supple.formats.text import counted, listed
from supple.policy.presets import build
from supple.protocol import calls
from supple.protocol.frames import Delivery, packed
from supple.protocol.orders import Dismiss, Hello, Leave, Output, Report, Rules, Stop
from supple.protocol.settings import Settings

log = logging.getLogger(__name__)

MUSTER_SECONDS = 2.5  # after a start, for agents to dial in before anything is decided without them
RETRY_SECONDS = 1.0
LEAVE_SECONDS = 5.0

Replies = list[tuple[Caller | None, object]]


class Controller:
    def __init__(self, store: Store, settings: Settings, launches: Launches, board: Switchboard, now: float) -> None:
        self.closers: list[Caller] | None = None  # those who asked it to stop, once it is stopping
        self.stopped = False
        self._store, self._settings, self._launches, self._board = store, settings, launches, board
        self._links = Links()
        self._readers = Readers(board.order)
        self._checks = Checks(board.errands)
        self._waiting = Waiting()
        self._gathering = Gathering()
        self._unstored: list[Letter] = []  # what must be applied again after a failed turn
        self._retry_at = self._leave_by = inf
        self._muster_until = now + MUSTER_SECONDS
        self._last_use = now
        self._checks.follow(settings)
        self._load(now)

    def next_turn(self, now: float) -> float:
        """When a turn is due even if nothing arrives."""
        if self._retry_at < inf:
            return self._retry_at
        expiry = min(now + self._agents.seconds_to_expiry(), self._gathering.due)
        if self.closers is not None:
            return min(self._leave_by, expiry)
        return min(max(self.ledger.core.next_pass(now), self._muster_until), expiry, self._checks.next)

    def turn(self, inbox: Sequence[Letter], now: float) -> None:
        letters, questions = self._sort(inbox, now)
        if self._retry_at == inf or now >= self._retry_at or any(isinstance(m, calls.Command) for _, m in letters):
            letters, self._unstored = self._unstored + letters, []
            try:
                replies = self._decide(letters, now)
                changed = self.ledger.commit()
            except Exception as error:
                self._recover(letters, error, now)
            else:
                self._announce(replies, changed, now)
                questions += self._waiting.wake(changed)
        else:
            self._unstored += letters
        for caller, question in questions:
            self._answer(caller, question, now)
        self._checks.start_due(now)
        self._wind_down(any(isinstance(sender, Caller) for sender, _ in inbox), now)

    def _sort(self, inbox: Sequence[Letter], now: float) -> tuple[list[Letter], list[tuple[Caller, calls.Question]]]:
        """Into what may change the store, and questions. The rest is dealt with here."""
        letters: list[Letter] = []
        questions: dict[Caller, calls.Question] = {}
        for letter in inbox:
            sender, message = letter
            if type(message) is Report and self._gathering.holds(self.ledger, letter, message, now):
                continue
            if isinstance(sender, Caller) and isinstance(message, calls.Question):
                questions[sender] = message
            elif isinstance(sender, Caller) and message is None:
                questions.pop(sender, None)
                self._waiting.remove(sender)
                self._readers.hang_up(sender, now)
            elif isinstance(message, Output) and isinstance(sender, int):
                questions.update(self._waiting.wake(self._readers.add(self.ledger, sender, message, now)))
            else:
                letters.append(letter)
                if isinstance(message, Checked):
                    self._checks.ended(message.entity, now)
        return self._gathering.release(self.ledger, now) + letters, list(questions.items())

    def _load(self, now: float) -> None:
        settings = self._settings
        ledger = self.ledger = Ledger(self._store, settings.terms, self._launches.user, now)
        self._supervisor = Supervisor(ledger, self._launches, settings.hooks)
        self._inventory = Inventory(ledger, self._links, settings)
        self._agents = Agents(ledger, self._supervisor, self._inventory, self._links, settings, self._rules())
        self._commands = Commands(ledger, self._supervisor, self._inventory, settings)
        self._questions = Questions(ledger, self._inventory, self._links, settings, self._board.listening)
        self._agents.restore(now)

    def _rules(self) -> Rules:
        given = self._settings
        lease = self._board.lease_seconds
        return Rules(given.adopt_seconds, lease, given.multi_user, given.confine, given.bind, given.hooks)

    def _decide(self, letters: list[Letter], now: float) -> Replies:
        replies: Replies = []
        moves = [
            (ticket, news) for ticket, news in letters if (news is None or type(news) is Hello) and type(ticket) is int
        ]
        if moves:
            self._agents.arrive_and_leave(moves, now)
            if self._muster_until and self._agents.all_here:
                self._muster_until = 0.0
        for sender, message in letters:
            if isinstance(sender, int):
                self._agents.hear(sender, message, now)
            elif isinstance(message, calls.Command):
                try:
                    if (value := self._perform(sender, message, now)) is not None:
                        replies.append((sender, value))
                except SuppleError as error:
                    replies.append((sender, error))
            elif isinstance(message, Report):
                self._supervisor.observe(message, now)
            elif isinstance(message, Checked):
                self._inventory.take_check(message, now)
        self._agents.expire_leases(now)
        self._readers.cancel_unread(self.ledger, self._settings.lease_seconds, now)
        self._supervisor.supervise(now)
        if self.closers is None and now >= max(self.ledger.core.next_pass(now), self._muster_until):
            self.ledger.apply(events.Schedule(), now)
            self._supervisor.supervise(now)
        return replies

    def _perform(self, caller: Caller | None, call: calls.Command, now: float) -> object:
        """A call with no caller was allowed in an earlier turn, which could not be stored."""
        if caller:
            authorize(call, caller, self.ledger, self._settings)
        if caller and isinstance(call, calls.Down):
            self._close(caller, call.cancel, now)
            return None
        if self.closers is not None and isinstance(call, calls.Submit):
            raise ClosingError("the cluster is stopping; try again")
        return self._commands.perform(call, caller, now)

    def _announce(self, replies: Replies, changed: dict[int, Entry], now: float) -> None:
        """Speak, now that it is all on disk."""
        board = self._board
        self._retry_at, self._questions.problem = inf, ""
        if changed:
            self._clear_checkpoints(changed)
        if answers := self._agents.take_answers():
            board.deliver(Delivery({ticket: packed(orders) for ticket, orders in answers.items()}), {})
        for delivery, blobs in self._supervisor.outbox.empty(self._links.tickets):
            board.deliver(delivery, blobs)
        for caller, value in replies:
            if caller:
                board.reply(caller, value)
        while self.ledger.to_mail:
            mail.send(board.errands, self._settings.hooks, *self.ledger.to_mail.popleft())
        if self.ledger.sweep_due(now):
            with suppress(sqlite3.Error):
                self.ledger.sweep_blobs()

    def _clear_checkpoints(self, changed: dict[int, Entry]) -> None:
        """Those in the state directory. Keepers see to the others."""
        ours = {number: entry for number, entry in changed.items() if not entry.work.checkpoints and entry.job.sizes}
        if ended := [self._launches.checkpoints(entry) for entry in ours.values() if entry.job.ended is not None]:
            launches = [launch for launch in self._supervisor.outbox.launches if launch.job in ours]
            first = [launch.checkpoints for launch in launches if ours[launch.job].work.launches == 1]
            clear_unused(ended, [] if self.ledger.has_joined else first)

    def _recover(self, letters: list[Letter], error: Exception, now: float) -> None:
        problem = self._describe(error)
        if self._retry_at == inf:
            log.error("%s", problem, exc_info=not isinstance(error, sqlite3.Error))
        # A cancel takes effect even so: the job may be the very one that is filling the disk.
        for name, order in self._supervisor.outbox.others:
            job = self.ledger.state.jobs.get(order.key[0]) if isinstance(order, Stop) else None
            if job and job.run and job.run.ending == CANCELLED and name in self._links.tickets:
                self._board.order(self._links.tickets[name], order)
        self._load(now)
        for sender, message in letters:
            if isinstance(message, calls.Command):
                self._turn_down(sender if isinstance(sender, Caller) else None, message, error, problem)
            elif isinstance(error, sqlite3.Error) or message is None:
                self._unstored.append((sender, message))
            elif isinstance(sender, int):  # it may be the cause, and would fail every turn. A new link repeats it
                self._board.order(sender, Dismiss(problem))
        self._retry_at, self._questions.problem = now + RETRY_SECONDS, problem

    def _turn_down(self, caller: Caller | None, call: calls.Command, error: Exception, problem: str) -> None:
        storage = isinstance(error, sqlite3.Error)
        try:
            if caller:
                authorize(call, caller, self.ledger, self._settings)
            if isinstance(call, calls.Cancel) and storage:
                self._unstored.append((None, call))
                raise SuppleError(f"the job is being stopped, but that is not stored yet: {problem}")
            if isinstance(call, calls.Down):
                self.closers = None
            refused = "the job was not accepted" if isinstance(call, calls.Submit) else "nothing was changed"
            raise (StoreError if storage and not is_damage(error) else SuppleError)(f"{refused}: {problem}")
        except SuppleError as refusal:
            if caller:
                self._board.reply(caller, refusal)

    def _describe(self, error: Exception) -> str:
        if is_damage(error):
            return str(Damaged(f"{self._store.path} is damaged ({getattr(error, 'what', error)})"))
        if isinstance(error, sqlite3.Error):
            return f"cannot write to {self._store.path} ({error}); free some space there, and the cluster carries on"
        return f"the controller hit a bug ({error!r}); the details are in logs/controller.log in the state directory"

    def _adopt(self, settings: Settings, now: float) -> bool:
        """Between turns all is stored, so new settings take over as they would after a restart."""
        if settings != self._settings:
            build(settings.terms)  # first, so that terms that do not work change nothing
            self._settings = settings
            self._board.configure(settings)
            self._checks.follow(settings)
            self._load(now)
            self._board.deliver(Delivery(dict.fromkeys(self._links.agents, packed([self._rules()]))), {})
        return True

    def _answer(self, caller: Caller, question: calls.Question, now: float) -> None:
        value: object
        try:
            authorize(question, caller, self.ledger, self._settings)
            if isinstance(question, calls.Adopt):
                value = self._adopt(msgspec.msgpack.decode(question.settings, type=Settings), now)
            elif isinstance(question, calls.Rekey):
                value = self._board.rekey(question)
            elif isinstance(question, calls.Read):
                value = self._readers.read(self.ledger, question, caller, now)
            else:
                value = self._questions.answer(question, caller, now)
        except SuppleError as error:
            value = error
        except Exception as error:
            log.exception("could not answer %s", type(question).__name__)
            value = SuppleError(self._describe(error))
        if isinstance(value, NotYet):
            self._waiting.add(value.number, caller, question)
        else:
            self._board.reply(caller, value)

    def _close(self, caller: Caller, cancel: bool, now: float) -> None:
        state = self.ledger.state
        if state.running and not cancel:
            running = listed([job.id for job in state.timeline.times])
            raise SuppleError(
                f"{counted(state.running, 'job')} still running ({running}); wait, or use `supple down --cancel`"
            )
        for job in list(state.jobs.values()) if cancel else ():
            if job.ended is None:
                self.ledger.apply(events.Cancel(job), now)
        self.closers = [*(self.closers or ()), caller]

    def _wind_down(self, used: bool, now: float) -> None:
        """Stop when asked or long idle: first the jobs end, then this machine's agents leave."""
        if used or self.ledger.state.running or self._waiting:
            self._last_use = now
        if self.closers is None and 0 < self._settings.idle_seconds <= now - self._last_use:
            self.closers = []
        if self.closers is None or self.ledger.state.running:
            return
        local = [presence.ticket for presence in self._links.agents.values() if not presence.hello.joined]
        if self._leave_by == inf:
            self._leave_by = now + LEAVE_SECONDS
            for ticket in local:
                self._board.order(ticket, Leave("the cluster is stopping"))
        self.stopped = not local or now >= self._leave_by
