"""The probe's end of its connection to the sampler."""

from ci_gpu.sampler.heartbeat import MAX_KEY_BYTES, Heartbeat
from ci_gpu.sampler.protocol import Command, Message, Tick
from ci_gpu.system.clock import Clock
from ci_gpu.system.spawn import MessageReader, send_message


class Channel:
    """Messages gather until `flush`, so that a tick wakes the sampler once."""

    def __init__(self, commands: MessageReader, descriptor: int, heartbeat: Heartbeat, clock: Clock) -> None:
        self.heartbeat = heartbeat
        self._commands = commands
        self._descriptor = descriptor
        self._clock = clock
        self._polled = [commands.descriptor]
        self._unsent: list[object] = []
        self._ticks = 0
        self._keys: dict[str, bytes] = {}
        self.source = ""

    def send(self, message: Message) -> None:
        if type(message) is Tick:
            self._ticks += 1
            self._unsent.append(message.pack())
        else:
            self._unsent.append(message)

    def send_first(self, message: Message) -> None:
        self._unsent.insert(0, message)

    def flush(self) -> None:
        if self._unsent:
            messages = self._unsent
            self._unsent = []
            send_message(self._descriptor, messages)

    @property
    def has_unrecorded_tick(self) -> bool:
        return self.heartbeat.recorded_ticks < self._ticks

    def next_command(self, until_ns: int) -> Command | None:
        """Sleeps until one comes, or until that time. Raises EOFError once the probe is dismissed."""
        self.flush()
        self.heartbeat.work_on(b"\0")
        self.heartbeat.expect_beat_in(max(0, until_ns - self._clock.now_ns()))
        has_command = self._commands.has_waiting() or self._clock.wait(self._polled, until_ns)
        self.heartbeat.beat()
        return self._commands.read_one() if has_command else None

    def use_source(self, name: str) -> None:
        self.source = name
        self._keys = {}
        self.working_on("")

    def working_on(self, key: str) -> None:
        """If the probe hangs or dies now, this device of the source is to blame."""
        if key not in self._keys:
            self._keys[key] = f"{self.source}\t{key}".encode()[:MAX_KEY_BYTES] + b"\0"
        self.heartbeat.work_on(self._keys[key])
        self.heartbeat.beat()
