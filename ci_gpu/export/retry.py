"""Sends one signal's closed batches: what goes in a request, and when to try again."""

import random
import time
from collections.abc import Callable, Iterator
from itertools import chain, takewhile

from ci_gpu.export.encode.encoder import MAX_REQUEST_BYTES, Encoded, Encoder
from ci_gpu.export.transport.client import Client
from ci_gpu.export.transport.outcome import MAX_RETRY_AFTER_S, Outcome
from ci_gpu.export.warnings import ExportWarnings
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.checkpoint import Batch, Checkpoint
from ci_gpu.system.clock import Clock

_BUSY_ATTEMPTS = 4  # a receiver that is busy for fewer in a row gets no warning
_LAST_RETRY_S = 0.1  # the pause in `send_all`, which doubles after each attempt
_MAX_REJECTED = 1 << 32  # bounds the count that a receiver claims for one request


class _BackOff:
    """A pause that doubles with each failure in a row."""

    def __init__(self, longest_s: float) -> None:
        self.until_ns = 0
        self.failures = 0
        self._longest_s = longest_s

    def fail(self, now_ns: int) -> None:
        """Counts a failure, and begins a pause. Jitter keeps many jobs from trying again at once."""
        pause_s = min(2 ** min(self.failures, 16), self._longest_s) * random.uniform(0.8, 1.2)
        self.until_ns = now_ns + round(pause_s * NS_PER_S)
        self.failures += 1

    def succeed(self) -> None:
        """Ends the pause, and forgets the failures."""
        self.until_ns = 0
        self.failures = 0


class RetrySender:
    """Sends the batches that one signal owes, the oldest first, and tries failed ones again.

    A batch that the receiver refuses is passed over, and tried again on a schedule of its own. One that it
    calls invalid is left to a later `flush`. A batch is known by its position in the checkpoint.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        client: Client,
        encoder: Encoder,
        clock: Clock,
        warnings: ExportWarnings,
        on_sent: Callable[[Batch], None],
    ) -> None:
        self.client = client
        self._encoder = encoder
        self._on_sent = on_sent
        self._checkpoint = checkpoint
        self._clock = clock
        self._warnings = warnings
        self._signal = client.endpoint.signal
        self._receiver_pause = _BackOff(longest_s=30)
        self._refusal_pause = _BackOff(longest_s=300)
        self._retry_after_ns = 0  # until when the receiver has asked to be left alone
        # Positions in the checkpoint:
        self._untried_from = 0  # every earlier batch that is still owed was refused
        self._alone_until = 0  # earlier ones get a request each, to find the one that is refused
        self._next_refused = 0  # the refused ones take turns
        self._invalid: set[int] = set()

    def send_due(self) -> int | None:
        """Sends what no pause holds back. Returns when to call again, or None if nothing is owed."""
        if self._clock.now_ns() >= self._free_at_ns():
            failure = self._send_untried()
            if failure is None:
                self._send_due_refused()
        if self._has_untried():
            return self._free_at_ns()
        if self._has_refused():
            return max(self._free_at_ns(), self._refusal_pause.until_ns)
        return None

    def send_all(self, timeout_s: float) -> None:
        """Tries every owed batch a last time. It waits only for a busy receiver, and obeys Retry-After."""
        for attempt in range(_BUSY_ATTEMPTS):
            asked_pause_s = (self._retry_after_ns - self._clock.now_ns()) / NS_PER_S
            own_pause_s = _LAST_RETRY_S * 2**attempt if attempt else 0
            pause_s = max(asked_pause_s, own_pause_s)
            if pause_s > timeout_s:
                return
            time.sleep(pause_s)
            timeout_s -= pause_s
            failure = self._send_untried()
            if failure is None:
                failure = self._send_each_refused()
            if failure is None or failure.kind != "busy":
                return

    def _free_at_ns(self) -> int:
        """The time from which the receiver may be sent anything again."""
        return max(self._receiver_pause.until_ns, self._retry_after_ns)

    def _has_untried(self) -> bool:
        return next(self._checkpoint.owed(self._signal, self._untried_from), None) is not None

    def _has_refused(self) -> bool:
        return next(self._refused_from(0), None) is not None

    def _refused_from(self, start: int) -> Iterator[int]:
        """The positions, from `start` on, of the refused batches that are worth another try."""
        owed = self._checkpoint.owed(self._signal, start)
        tried = takewhile(lambda position: position < self._untried_from, owed)
        return (position for position in tried if position not in self._invalid)

    def _send_untried(self) -> Outcome | None:
        """Sends the batches that the receiver has not judged yet. Returns the failure that stopped it."""
        self._checkpoint.refresh()  # a flush may have sent some
        while self._has_untried():
            if failure := self.client.connect():
                return self._fail(failure)
            positions, encoded = self._encode_group()
            outcome = self._send(positions, encoded)
            if outcome.is_receivers_failure:
                return outcome
            if outcome.kind != "accepted" and len(positions) > 1:
                self._alone_until = positions[-1] + 1
                continue
            self._untried_from = positions[-1] + 1
            if outcome.kind == "refused" and not self._refusal_pause.failures:
                self._refusal_pause.fail(self._clock.now_ns())
        return None

    def _encode(self, position: int) -> Encoded:
        return self._encoder.encode(self._checkpoint[position], self._signal)

    def _encode_group(self) -> tuple[list[int], Encoded]:
        """Encodes as many untried batches as fit in one request, and returns their positions too."""
        owed = self._checkpoint.owed(self._signal, self._untried_from)
        positions: list[int] = []
        bodies: list[bytes] = []
        for position in owed:
            encoded = self._encode(position)
            if positions:
                if not _fit_in_one_request(bodies, encoded):
                    break
            elif encoded.is_lost:
                return [position], encoded
            positions.append(position)
            bodies = [b"".join(bodies + encoded.bodies)] if bodies else encoded.bodies
            if self._must_go_alone(position):
                break
        return positions, Encoded(bodies, is_lost=False)

    def _must_go_alone(self, position: int) -> bool:
        if self._receiver_pause.failures:
            return True  # building a full request for a dead receiver wastes CPU
        return position < self._alone_until

    def _send_due_refused(self) -> None:
        """Tries refused batches again, for as long as the receiver takes them."""
        while self._clock.now_ns() >= self._refusal_pause.until_ns and self._has_refused():
            if self._send_next_refused().kind != "accepted":
                return

    def _send_next_refused(self) -> Outcome:
        position = next(chain(self._refused_from(self._next_refused), self._refused_from(0)))
        self._next_refused = position + 1
        outcome = self._send([position], self._encode(position))
        if outcome.kind == "accepted":
            self._refusal_pause.succeed()
        else:
            self._refusal_pause.fail(self._clock.now_ns())
        return outcome

    def _send_each_refused(self) -> Outcome | None:
        """Tries each refused batch once. Returns the failure that stopped it."""
        for _ in list(self._refused_from(0)):
            if not self._has_refused():
                break
            outcome = self._send_next_refused()
            if outcome.is_receivers_failure:
                return outcome
        return None

    def _send(self, positions: list[int], encoded: Encoded) -> Outcome:
        """Sends the requests of these batches, and records in the checkpoint what became of them."""
        is_empty = not encoded.bodies and not encoded.is_lost
        if is_empty and self._owes_earlier_than(positions[0]):
            return Outcome("refused")  # an empty batch counts as sent only once those before it are
        rejected = 0
        for body in encoded.bodies:
            outcome = self.client.send(body)
            if outcome.kind == "invalid" and len(positions) == 1:
                self._invalid.update(positions)
            if outcome.kind != "accepted":
                return self._fail(outcome)
            rejected += min(max(outcome.rejected, 0), _MAX_REJECTED)
            self._receiver_pause.succeed()
        if encoded.is_lost:
            self._warnings.lost(positions, self._signal)
        else:
            self._mark_sent(positions, rejected)
        return Outcome("accepted")

    def _owes_earlier_than(self, position: int) -> bool:
        return next(self._checkpoint.owed(self._signal), 0) < position

    def _mark_sent(self, positions: list[int], rejected: int) -> None:
        rejected_spans = rejected if self._signal == "traces" else 0
        self._checkpoint.mark_sent(positions, self._signal, rejected_spans)
        for position in positions:
            self._on_sent(self._checkpoint[position])
        if rejected:
            self._warnings.partly_rejected(self.client.endpoint)

    def _fail(self, outcome: Outcome) -> Outcome:
        """Begins the pauses that a failure calls for, tells the user, and returns the failure."""
        now_ns = self._clock.now_ns()
        if outcome.is_receivers_failure:
            self._receiver_pause.fail(now_ns)
        may_pass = False
        if outcome.kind == "busy":
            may_pass = self._receiver_pause.failures < _BUSY_ATTEMPTS
            if outcome.retry_after_s:
                pause_s = min(outcome.retry_after_s, MAX_RETRY_AFTER_S)
                self._retry_after_ns = now_ns + round(pause_s * NS_PER_S)
        self._warnings.not_sent(self.client.endpoint, outcome.detail, quietly=may_pass)
        return outcome


def _fit_in_one_request(bodies: list[bytes], more: Encoded) -> bool:
    if more.is_lost:
        return False  # it is marked as lost, and the others as sent
    return sum(map(len, bodies + more.bodies)) <= MAX_REQUEST_BYTES
