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
_ANSWERED = ("accepted", "refused", "invalid")
_LAST_RETRY_S = 0.1  # doubled after each attempt


class _BackOff:
    """A pause that doubles with each failure in a row."""

    def __init__(self, longest_s: float) -> None:
        self.until_ns = 0
        self.failures = 0
        self._longest_s = longest_s

    def fail(self, now_ns: int) -> None:
        pause_s = min(2 ** min(self.failures, 16), self._longest_s) * random.uniform(0.8, 1.2)
        self.until_ns = now_ns + round(pause_s * NS_PER_S)
        self.failures += 1

    def succeed(self) -> None:
        self.until_ns = self.failures = 0


class RetrySender:
    """Batches go oldest first. A refused one is passed over, and tried again on its own schedule.

    One that the receiver calls invalid is left to a later `flush`.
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
        self._receiver = _BackOff(longest_s=30)
        self._refused = _BackOff(longest_s=300)
        self._retry_after_ns = 0
        # Positions in the checkpoint:
        self._untried_from = 0  # every earlier batch that is still owed was refused
        self._alone_until = 0  # earlier ones get a request each, to find the one that is refused
        self._next_refused = 0
        self._invalid: set[int] = set()

    def send_due(self) -> int | None:
        """Returns when to call again, or None if nothing is owed."""
        if self._clock.now_ns() >= self._free_at_ns() and self._send_untried() is None:
            while self._clock.now_ns() >= self._refused.until_ns and self._has_refused():
                if self._send_next_refused().verdict != "accepted":
                    break
        if self._has_untried():
            return self._free_at_ns()
        return max(self._free_at_ns(), self._refused.until_ns) if self._has_refused() else None

    def send_all(self, timeout_s: float) -> None:
        """A last try. It waits only for a receiver that is busy, and never sends before Retry-After."""
        for attempt in range(_BUSY_ATTEMPTS):
            asked_s = (self._retry_after_ns - self._clock.now_ns()) / NS_PER_S
            pause_s = max(asked_s, _LAST_RETRY_S * 2**attempt if attempt else 0)
            if pause_s > timeout_s:
                return
            time.sleep(pause_s)
            timeout_s -= pause_s
            failure = self._send_untried() or self._send_each_refused()
            if failure is None or failure.verdict != "busy":
                return

    def _free_at_ns(self) -> int:
        return max(self._receiver.until_ns, self._retry_after_ns)

    def _has_untried(self) -> bool:
        return next(self._checkpoint.owed(self._signal, self._untried_from), None) is not None

    def _has_refused(self) -> bool:
        return next(self._refused_from(0), None) is not None

    def _refused_from(self, start: int) -> Iterator[int]:
        tried = takewhile(self._untried_from.__gt__, self._checkpoint.owed(self._signal, start))
        return (position for position in tried if position not in self._invalid)

    def _send_untried(self) -> Outcome | None:
        """Returns the failure that stopped it."""
        self._checkpoint.refresh()  # a flush may have sent some
        while self._has_untried():
            if failure := self.client.connect():
                return self._fail(failure)
            positions, encoded = self._encode_group()
            outcome = self._send(positions, encoded)
            if outcome.verdict not in _ANSWERED:
                return outcome
            if outcome.verdict != "accepted" and len(positions) > 1:
                self._alone_until = positions[-1] + 1
                continue
            self._untried_from = positions[-1] + 1
            if outcome.verdict == "refused" and not self._refused.failures:
                self._refused.fail(self._clock.now_ns())
        return None

    def _encode(self, position: int) -> Encoded:
        return self._encoder.encode(self._checkpoint[position], self._signal)

    def _encode_group(self) -> tuple[list[int], Encoded]:
        """After a failure it is one batch, since building a full request for a dead receiver wastes CPU."""
        positions: list[int] = []
        bodies: list[bytes] = []
        for position in self._checkpoint.owed(self._signal, self._untried_from):
            more = self._encode(position)
            if more.is_lost and not positions:
                return [position], more
            if positions and (more.is_lost or sum(map(len, bodies + more.bodies)) > MAX_REQUEST_BYTES):
                break
            positions.append(position)
            bodies = [b"".join(bodies + more.bodies)] if bodies else more.bodies
            if self._receiver.failures or position < self._alone_until:
                break
        return positions, Encoded(bodies, is_lost=False)

    def _send_next_refused(self) -> Outcome:
        position = next(chain(self._refused_from(self._next_refused), self._refused_from(0)))
        self._next_refused = position + 1
        outcome = self._send([position], self._encode(position))
        if outcome.verdict == "accepted":
            self._refused.succeed()
        else:
            self._refused.fail(self._clock.now_ns())
        return outcome

    def _send_each_refused(self) -> Outcome | None:
        for _ in list(self._refused_from(0)):
            outcome = self._send_next_refused() if self._has_refused() else None
            if outcome and outcome.verdict not in _ANSWERED:
                return outcome
        return None

    def _send(self, positions: list[int], encoded: Encoded) -> Outcome:
        if (
            not (encoded.bodies or encoded.is_lost)
            and next(self._checkpoint.owed(self._signal), 0) < positions[0]
        ):
            return Outcome("refused")  # an empty batch counts as sent only once those before it are
        rejected = 0
        for body in encoded.bodies:
            outcome = self.client.send(body)
            if outcome.verdict != "accepted":
                if outcome.verdict == "invalid" and len(positions) == 1:
                    self._invalid.update(positions)
                return self._fail(outcome)
            rejected += min(max(outcome.rejected, 0), 1 << 32)
            self._receiver.succeed()
        if encoded.is_lost:
            self._warnings.lost(positions, self._signal)
            return Outcome("accepted")
        self._checkpoint.mark_sent(positions, self._signal, rejected if self._signal == "traces" else 0)
        for position in positions:
            self._on_sent(self._checkpoint[position])
        if rejected:
            self._warnings.partly_rejected(self.client.endpoint)
        return Outcome("accepted")

    def _fail(self, outcome: Outcome) -> Outcome:
        now_ns = self._clock.now_ns()
        if outcome.verdict not in _ANSWERED:
            self._receiver.fail(now_ns)
        if outcome.retry_after_s and outcome.verdict == "busy":
            self._retry_after_ns = now_ns + round(min(outcome.retry_after_s, MAX_RETRY_AFTER_S) * NS_PER_S)
        may_pass = outcome.verdict == "busy" and self._receiver.failures < _BUSY_ATTEMPTS
        self._warnings.not_sent(self.client.endpoint, outcome.detail, quietly=may_pass)
        return outcome
