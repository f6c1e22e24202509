"""The controller's sockets. It turns what arrives into letters, whether from this host or by way of the agents."""

import logging
import os
import time
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

import msgspec

from supple.controller.access import Caller
from supple.controller.errands import Errands
from supple.core.errors import UsageError
from supple.protocol import calls
from supple.protocol.branch import Branch
from supple.protocol.channel import MAX_MESSAGE_BYTES, Channel, ProtocolError, decoded, listen
from supple.protocol.daemon import user_name
from supple.protocol.frames import Delivery, Shape, Ticket, Up, packed
from supple.protocol.home import Address, Home, set_access
from supple.protocol.hub import Hub
from supple.protocol.orders import LEASE_SHARE, Answer, Dismiss, Hangup, News, Order, Report, Request
from supple.protocol.settings import Settings

if TYPE_CHECKING:
    from supple.controller.gate import Gate

log = logging.getLogger(__name__)

Letter = tuple[Caller | Ticket | None, object]  # the sender, and a message or None when it has gone

_CALL = reduce(or_, calls.Command.__subclasses__() + calls.Question.__subclasses__())
MESSAGES = msgspec.msgpack.Decoder(_CALL | Up | Report)
CALLS = msgspec.msgpack.Decoder(_CALL)
NEWS = msgspec.msgpack.Decoder(News)


class Switchboard:
    def __init__(self, home: Home, address: Address) -> None:
        self.hub = Hub(calls.refusal)
        self.errands = Errands(self.hub)
        self.lease_seconds = 0.0  # as agents have it
        self._home, self._address = home, address
        self._branch = Branch(self.hub, lambda: self.lease_seconds)
        self._gate: Gate | None = None
        self._local: dict[Channel, Caller] = {}
        self._relayed: dict[Ticket, dict[int, Caller]] = {}

    @property
    def listening(self) -> str:
        return self._gate.address if self._gate else ""

    def open(self, settings: Settings) -> None:
        if settings.listen:
            from supple.controller.gate import Gate  # ZeroMQ takes time and memory that most clusters can spare

            self._gate = Gate(self._home, self.hub, settings)
        self.hub.serve(listen(self._address.socket), lambda sock: Channel(sock, MESSAGES))
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        set_access(self._address, self._home.address_file, settings.multi_user)
        self.hub.multi_user, self.lease_seconds = settings.multi_user, settings.lease_seconds * LEASE_SHARE
        self._branch.shape = Shape(settings.fanout, min(settings.lease_seconds / 20, 5.0))
        self._admit()

    def rekey(self, call: calls.Rekey) -> bytes:
        if self._gate is None:
            raise UsageError("no other machine can join this cluster; start it with `supple up --listen HOST`")
        self._gate.rekey(call.rotate, call.revoke)
        self._admit()
        return os.fsencode(self._gate.join_file)

    def poll(self, seconds: float) -> list[Letter]:
        letters: list[Letter] = []
        branch = self._branch
        inbox, now = self.hub.poll(0.0 if branch.gone else seconds), time.monotonic()
        for link, message in inbox:
            if not isinstance(link, Channel) or link in branch.children:
                branch.hear(link, message if isinstance(message, Up) else None, now)
            elif message is None or isinstance(message, calls.Call):
                self._hear_client(link, message, letters)
            elif link.user != os.geteuid():
                self.hub.refuse(link, f"user {link.user} spoke as an agent")
                self._hear_client(link, None, letters)
            elif isinstance(message, Up):
                branch.hear(link, message, now)
            else:
                letters.append((None, message))  # from a keeper whose agent is gone
        branch.expire(now)
        if branch.news or branch.gone:
            self._take_news(letters)
        return letters + self.errands.results()

    def reply(self, caller: Caller, value: object) -> None:
        reply, caller.asking = calls.reply(value), False
        if len(reply.value) > MAX_MESSAGE_BYTES - 64:
            reply = calls.refusal(f"the answer takes {len(reply.value)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
        if isinstance(caller.line, Channel):
            self.hub.send(caller.line, reply)
        else:
            self.order(caller.line[0], Answer(caller.line[1], packed(reply)))

    def order(self, ticket: Ticket, order: Order) -> None:
        self.deliver(Delivery({ticket: packed([order])}), {})

    def deliver(self, delivery: Delivery, blobs: Mapping[bytes, bytes]) -> None:
        self._branch.deliver(delivery, blobs)

    def flush(self) -> None:
        self._branch.flush()
        self.hub.flush()

    def _admit(self) -> None:
        branch, keys = self._branch, self._gate.keys if self._gate else []
        for peer in self._gate.listener.admit(keys) if self._gate else ():
            branch.refuse(peer, "its join file has been revoked")
        branch.reshape(Shape(branch.shape.fanout, branch.shape.beat_seconds, keys))

    def _hear_client(self, channel: Channel, call: calls.Call | None, letters: list[Letter]) -> None:
        caller = self._local.get(channel)
        if call and caller and caller.asking:
            self.hub.refuse(channel, "it made a call before the last was answered")
            call = None
        if call is None:
            if caller:
                letters.append((self._local.pop(channel), None))
        elif caller or channel.socket.fileno() >= 0:
            if caller is None:
                user = "" if channel.user in (os.geteuid(), None) else user_name(channel.user or 0)
                caller = self._local[channel] = Caller(user, channel)
            caller.asking = True
            letters.append((caller, call))

    def _take_news(self, letters: list[Letter]) -> None:
        branch = self._branch
        for ticket, raw in branch.news:
            try:
                news = decoded(NEWS, raw)
            except ProtocolError as error:
                self.hub.log_refusal("an agent's message", str(error))
                self.order(ticket, Dismiss(str(error)))
                continue
            if type(news) is Request:
                self._hear_relayed(ticket, news, letters)
            elif type(news) is not Hangup:
                letters.append((ticket, news))
            elif caller := self._relayed.get(ticket, {}).pop(news.client, None):
                letters.append((caller, None))
        for ticket in branch.gone:
            letters += [(caller, None) for caller in self._relayed.pop(ticket, {}).values()]
            letters.append((ticket, None))
        branch.news, branch.gone = [], []

    def _hear_relayed(self, ticket: Ticket, request: Request, letters: list[Letter]) -> None:
        callers = self._relayed.setdefault(ticket, {})
        caller = callers.setdefault(request.client, Caller(request.user, (ticket, request.client)))
        try:
            letters.append((caller, decoded(CALLS, request.call)))
        except ProtocolError as error:
            self.hub.log_refusal("a call", str(error))
            self.reply(caller, error)
