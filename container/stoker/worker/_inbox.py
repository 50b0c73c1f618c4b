"""Taking requests from the front, and forming batches of them."""

import select
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from time import monotonic

from stoker.ipc import Channel, SharedState, leave, wire
from stoker_handler._for_server import HandlerRequest, Session

# Callers that have just been answered often call again at once. One that misses the batch by a
# moment waits for two, so a batch waits a little for them, for as long as that fills it.
_MOST_WAITING_PER_BATCH, _MOST_WAITING_S = 0.25, 0.02
_BATCHES_BEFORE_WAITING_AGAIN = 8


class Inbox:
    def __init__(
        self,
        channel: Channel,
        shared: SharedState,
        batch_size: int,
        obey: Callable[[wire.Message], None],
    ) -> None:
        """`obey` gets the orders that are neither requests nor checks, even in mid-batch."""
        self._obey = obey
        self._channel, self._reader = channel, channel.reader
        self._shared = shared
        self._batch_size = batch_size
        self._last_read = 0
        self._arrivals = select.poll()
        self._arrivals.register(channel.socket, select.POLLIN)
        self._last_size = self._batches_until_waiting = 0
        self._last_batch_s = self._last_ended_at = 0.0

    def take(self) -> HandlerRequest | wire.Check | None:
        """Wait for the front's next order. A request has then begun. None if it needs no more."""
        head = self._reader.message()
        if not isinstance(head, wire.Request):
            return head if isinstance(head, wire.Check) else self._obey(head)
        body, self._last_read = self._reader.body(), head.number
        if not (began_at := self._shared.begin(head.slot, head.number)):
            return None
        if self._shared.is_cancelled(head.slot):
            with self._channel.lock:
                self._channel.send(wire.Failed(head.slot, 499, "cancelled", "", {}))
            return None
        deadline_at = min(head.deadline_at, began_at + head.deadline_s)
        return HandlerRequest(
            head.id,
            body,
            head.headers,
            deadline_at,
            head.deadline_s,
            head.query,
            head.operation,
            head.model_name,
            head.slot,
            _session_of(head.session) if head.session else None,
            head.no_room_for_session,
            # Kept only where a batch may be tried again.
            body_as_sent=bytes(body) if self._batch_size > 1 else b"",
        )

    def fill(
        self, batch: list[HandlerRequest], hold: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[HandlerRequest]:
        """The batch's one request, then each that arrives in time to be added to it."""
        patience_s = self._patience_s()
        yield batch[0]
        while len(batch) < self._batch_size:
            with hold():
                if self._shared.last_sent() <= self._last_read:
                    # A fuller batch is not worth a missed deadline.
                    left_s = min(each.deadline_at for each in batch) - monotonic()
                    is_expected = len(batch) < self._last_size and left_s > 2 * self._last_batch_s
                    if not is_expected or (patience_s := self._await_caller(patience_s)) <= 0:
                        return
                try:
                    latecomer = self.take()
                except wire.ChannelClosed:
                    return
                except BaseException:  # A MemoryError, say, or one from the handler's own alarm.
                    traceback.print_exc()
                    leave(1)  # The rest of the request would be taken for the next.
                if not isinstance(latecomer, HandlerRequest):
                    continue
                batch.append(latecomer)
            yield latecomer

    def note_batch(self, size: int, batch_s: float) -> None:
        self._last_size = size + int(self._shared.last_sent()) - self._last_read
        self._last_batch_s, self._last_ended_at = batch_s, monotonic()

    def _patience_s(self) -> float:
        self._batches_until_waiting -= 1
        is_under_load = monotonic() - self._last_ended_at < _MOST_WAITING_S
        if not is_under_load or self._batches_until_waiting > 0:
            return 0.0
        return min(self._last_batch_s * _MOST_WAITING_PER_BATCH, _MOST_WAITING_S)

    def _await_caller(self, patience_s: float) -> float:
        """Gives the patience that is left, which is none if nobody came."""
        if patience_s <= 0:
            return 0.0
        give_up_at = monotonic() + patience_s
        self._shared.enter_step("batch_wait")
        if self._arrivals.poll(patience_s * 1000):
            return max(give_up_at - monotonic(), 1e-9)
        self._batches_until_waiting = _BATCHES_BEFORE_WAITING_AGAIN
        return 0.0


def _session_of(named: wire.NamedSession) -> Session:
    return Session(
        named.id, named.key, named.is_sequence, is_new=named.is_empty and bool(named.key)
    )
