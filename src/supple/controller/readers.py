"""Output on its way from keepers to `supple run`. It is only in memory, since agents keep it until it is taken."""

from collections.abc import Callable
from math import inf

from supple.controller.access import Caller
from supple.controller.ledger import Ledger
from supple.controller.questions import NotYet
from supple.core import events
from supple.core.errors import SuppleError
from supple.protocol.calls import Read
from supple.protocol.frames import Ticket
from supple.protocol.orders import Order, Taken
from supple.protocol.output import Chunks, Key, Output

ANSWER_BYTES = 4 << 20


class Reader:
    def __init__(self, now: float) -> None:
        self.chunks: dict[tuple[Key, int], Output] = {}  # in the order of their arrival
        self.senders: dict[Key, set[Ticket]] = {}
        self.caller: Caller | None = None
        self.absent_since = now


class Readers:
    def __init__(self, order: Callable[[Ticket, Order], None]) -> None:
        self._order = order
        self._readers: dict[int, Reader] = {}  # by job, or by array

    def add(self, ledger: Ledger, ticket: Ticket, chunk: Output, now: float) -> list[int]:
        """Returns the job whose reader has something new, if any. It may have ended."""
        try:
            job = (ledger.entries.get(chunk.key[0]) or ledger.find(str(chunk.key[0]))).job
        except SuppleError:
            return []
        number = job.array_number or job.number
        reader = self._readers.setdefault(number, Reader(now))
        reader.chunks[chunk.key, chunk.number] = chunk
        reader.senders.setdefault(chunk.key, set()).add(ticket)
        return [number]

    def read(self, ledger: Ledger, call: Read, caller: Caller, now: float) -> Chunks | NotYet:
        entry = ledger.find(call.id)
        if entry.work.token != call.token:
            raise SuppleError(f"the output of job {entry.job.id} goes to the command that submitted it")
        reader = self._readers.setdefault(entry.job.number, Reader(now))
        reader.caller, reader.absent_since = caller, inf
        if call.taken is None:
            return Chunks([])
        if call.taken:
            self._take(reader, dict(call.taken))
            call.taken = []  # it may be asked again
        chunks, size = [], 0
        for chunk in reader.chunks.values():
            chunks.append(chunk)
            if (size := size + len(chunk.data) + 64) >= ANSWER_BYTES:
                break
        if chunks:
            return Chunks(chunks)
        if entry.job.ended is None:
            return NotYet(entry.job)
        del self._readers[entry.job.number]
        return Chunks([], entry.work.untaken)

    def hang_up(self, caller: Caller, now: float) -> None:
        for reader in self._readers.values():
            if reader.caller is caller:
                reader.caller, reader.absent_since = None, now

    def cancel_unread(self, ledger: Ledger, patience: float, now: float) -> None:
        """A job whose output has nowhere to go would otherwise wait for ever."""
        for number in [number for number, reader in self._readers.items() if reader.absent_since <= now - patience]:
            if self._readers.pop(number).chunks and (job := ledger.state.jobs.get(number)):
                ledger.apply(events.Cancel(job, f"the command that read its output was gone for {patience:g} s"), now)

    def _take(self, reader: Reader, taken: dict[Key, int]) -> None:
        reader.chunks = {at: chunk for at, chunk in reader.chunks.items() if at[1] > taken.get(at[0], 0)}
        left = {key for key, _ in reader.chunks}
        for key in taken.keys() & reader.senders.keys():  # any other will come again, or is not this reader's
            for ticket in reader.senders[key] if key in left else reader.senders.pop(key):
                self._order(ticket, Taken(key, taken[key]))
