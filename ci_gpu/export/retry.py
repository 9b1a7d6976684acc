"""Sends one signal's closed batches, grouping them into requests and retrying failures."""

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

_BUSY_ATTEMPTS = 4  # consecutive "busy" answers before the user is warned; also the attempts in `send_all`
_LAST_RETRY_S = 0.1  # the base delay between attempts in `send_all`, doubled for each attempt
_MAX_REJECTED = 1 << 32  # caps the number of rejected items that a receiver reports for one request


class _BackOff:
    """Exponential back-off: a delay that doubles with each consecutive failure."""

    def __init__(self, longest_s: float) -> None:
        self.until_ns = 0
        self.failures = 0
        self._longest_s = longest_s

    def fail(self, now_ns: int) -> None:
        """Records a failure, and starts a delay. Jitter keeps many jobs from retrying at the same moment."""
        pause_s = min(2 ** min(self.failures, 16), self._longest_s) * random.uniform(0.8, 1.2)
        self.until_ns = now_ns + round(pause_s * NS_PER_S)
        self.failures += 1

    def succeed(self) -> None:
        """Ends the delay, and resets the failure count."""
        self.until_ns = 0
        self.failures = 0


class RetrySender:
    """Sends one signal's unsent batches, oldest first, and retries those that fail.

    A batch that the receiver refuses is skipped, and retried on a separate back-off schedule. A batch that
    the receiver reports as invalid is left for a later `flush`. Batches are identified by their position in
    the checkpoint.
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
        self._receiver_backoff = _BackOff(longest_s=30)  # delays all requests while the receiver is failing
        self._refusal_backoff = _BackOff(longest_s=300)  # delays only the retries of refused batches
        self._retry_after_ns = 0  # the receiver's Retry-After forbids requests until this time
        # The remaining attributes are positions in the checkpoint.
        self._untried_from = 0  # any unsent batch before this position has been refused
        self._alone_until = 0  # batches before this position are sent singly, to isolate the refused batch
        self._next_refused = 0  # the next refused batch to retry, in round-robin order
        self._invalid: set[int] = set()  # batches that this sender will not retry

    def send_due(self) -> int | None:
        """Sends the batches that are not backing off. Returns when to call again, or None if none is left."""
        if self._clock.now_ns() >= self._may_send_at_ns():
            failure = self._send_untried()
            if failure is None:
                self._send_due_refused()
        if self._has_untried():
            return self._may_send_at_ns()
        if self._has_refused():
            return max(self._may_send_at_ns(), self._refusal_backoff.until_ns)
        return None

    def send_all(self, timeout_s: float) -> None:
        """Makes a final attempt at every unsent batch.

        It waits only for a busy receiver or for Retry-After.
        """
        for attempt in range(_BUSY_ATTEMPTS):
            retry_after_s = (self._retry_after_ns - self._clock.now_ns()) / NS_PER_S
            backoff_s = _LAST_RETRY_S * 2**attempt if attempt else 0
            pause_s = max(retry_after_s, backoff_s)
            if pause_s > timeout_s:
                return
            time.sleep(pause_s)
            timeout_s -= pause_s
            failure = self._send_untried()
            if failure is None:
                failure = self._send_each_refused()
            if failure is None or failure.kind != "busy":
                return

    def _may_send_at_ns(self) -> int:
        """The earliest time at which the next request may be sent."""
        return max(self._receiver_backoff.until_ns, self._retry_after_ns)

    def _has_untried(self) -> bool:
        return next(self._checkpoint.owed(self._signal, self._untried_from), None) is not None

    def _has_refused(self) -> bool:
        return next(self._refused_from(0), None) is not None

    def _refused_from(self, start: int) -> Iterator[int]:
        """The positions, from `start` on, of the refused batches that should be retried."""
        owed = self._checkpoint.owed(self._signal, start)
        tried = takewhile(lambda position: position < self._untried_from, owed)
        return (position for position in tried if position not in self._invalid)

    def _send_untried(self) -> Outcome | None:
        """Sends the batches not yet accepted or refused.

        Returns the failure that stopped the sending, if any.
        """
        self._checkpoint.refresh()  # a concurrent `flush` may have sent some batches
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
            if outcome.kind == "refused" and not self._refusal_backoff.failures:
                self._refusal_backoff.fail(self._clock.now_ns())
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
        if self._receiver_backoff.failures:
            return True  # building a full request for a dead receiver wastes CPU
        return position < self._alone_until

    def _send_due_refused(self) -> None:
        """Retries refused batches for as long as the receiver accepts them."""
        while self._clock.now_ns() >= self._refusal_backoff.until_ns and self._has_refused():
            if self._send_next_refused().kind != "accepted":
                return

    def _send_next_refused(self) -> Outcome:
        position = next(chain(self._refused_from(self._next_refused), self._refused_from(0)))
        self._next_refused = position + 1
        outcome = self._send([position], self._encode(position))
        if outcome.kind == "accepted":
            self._refusal_backoff.succeed()
        else:
            self._refusal_backoff.fail(self._clock.now_ns())
        return outcome

    def _send_each_refused(self) -> Outcome | None:
        """Retries each refused batch once. Returns the failure that stopped the retries, if any."""
        for _ in list(self._refused_from(0)):
            if not self._has_refused():
                break
            outcome = self._send_next_refused()
            if outcome.is_receivers_failure:
                return outcome
        return None

    def _send(self, positions: list[int], encoded: Encoded) -> Outcome:
        """Sends these batches' requests, and records the result in the checkpoint."""
        is_empty = not encoded.bodies and not encoded.is_lost
        if is_empty and self._owes_earlier_than(positions[0]):
            return Outcome("refused")  # an empty batch counts as sent only after all earlier batches are sent
        rejected = 0
        for body in encoded.bodies:
            outcome = self.client.send(body)
            if outcome.kind == "invalid" and len(positions) == 1:
                self._invalid.update(positions)
            if outcome.kind != "accepted":
                return self._fail(outcome)
            rejected += min(max(outcome.rejected, 0), _MAX_REJECTED)
            self._receiver_backoff.succeed()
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
        """Starts the back-off that a failure requires, reports the failure, and returns it."""
        now_ns = self._clock.now_ns()
        if outcome.is_receivers_failure:
            self._receiver_backoff.fail(now_ns)
        is_transient = False
        if outcome.kind == "busy":
            is_transient = self._receiver_backoff.failures < _BUSY_ATTEMPTS
            if outcome.retry_after_s:
                pause_s = min(outcome.retry_after_s, MAX_RETRY_AFTER_S)
                self._retry_after_ns = now_ns + round(pause_s * NS_PER_S)
        self._warnings.not_sent(self.client.endpoint, outcome.detail, quietly=is_transient)
        return outcome


def _fit_in_one_request(bodies: list[bytes], more: Encoded) -> bool:
    if more.is_lost:
        return False  # a lost batch goes alone, because it is marked as lost and the others as sent
    return sum(map(len, bodies + more.bodies)) <= MAX_REQUEST_BYTES
