"""The probe's end of its connection to the sidecar."""

from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.protocol import Command, Message, PackedTick
from ci_gpu.system.clock import Clock
from ci_gpu.system.spawn import MessageReader, send_message


class ProbeChannel:
    """Sends the probe's messages, receives its commands, and keeps its heartbeat up to date.

    Messages are buffered until `flush`, so that a tick wakes the sidecar only once.
    """

    def __init__(self, commands: MessageReader, descriptor: int, heartbeat: Heartbeat, clock: Clock) -> None:
        self.heartbeat = heartbeat
        self._commands = commands
        self._descriptor = descriptor
        self._clock = clock
        self._polled = [commands.descriptor]
        self._unsent: list[object] = []
        self._sent_ticks = 0

    def send(self, message: Message) -> None:
        """Queues a message."""
        self._unsent.append(message)

    def send_tick(self, tick: PackedTick) -> None:
        """Queues a tick's result."""
        self._sent_ticks += 1
        self._unsent.append(tick)

    def send_first(self, message: Message) -> None:
        """Queues a message ahead of those that are waiting."""
        self._unsent.insert(0, message)

    def flush(self) -> None:
        """Sends the queued messages."""
        if self._unsent:
            messages = self._unsent
            self._unsent = []
            send_message(self._descriptor, messages)

    @property
    def has_unrecorded_tick(self) -> bool:
        """Whether the sidecar has yet to put the latest tick into the recording."""
        return self.heartbeat.recorded_ticks < self._sent_ticks

    def next_command(self, until_ns: int) -> Command | None:
        """Flushes, and sleeps until a command comes. Returns None if none has come by `until_ns`.

        Raises EOFError once the probe is dismissed.
        """
        self.flush()
        self.heartbeat.expect_beat_in(max(0, until_ns - self._clock.now_ns()))
        has_command = self._commands.has_waiting() or self._clock.wait(self._polled, until_ns)
        self.heartbeat.beat()
        return self._commands.read_one() if has_command else None
