"""Keeps `neuron-monitor` running, and holds its latest record for as long as that is current."""

import json
import math
import os
import re

from ci_gpu.devices.common.rows import UnknownLayout
from ci_gpu.devices.common.tools import LineStream, ToolOutput
from ci_gpu.devices.host import Host
from ci_gpu.devices.neuron.records import MonitorRecord, parse_record
from ci_gpu.devices.source import SourceError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

_AWS_ID = re.compile(r"\b(i|ami|subnet)-[0-9a-f]{8,}")
_CURRENT_FOR_PERIODS = 2
_REST_OF_LINE_S = 0.05
_FIRST_PAUSE_S = 1
_LONGEST_PAUSE_S = 60


class MonitorProcess:
    """Runs `neuron-monitor`.

    If the tool ends or falls silent, the user is told once, and it is started again after a pause.
    """

    def __init__(self, path: str, host: Host) -> None:
        self.printed_after_ns = 0  # of the latest record
        self._path = path
        self._host = host
        self._now_ns = host.clock.now_ns
        self._period_s = 1 if host.only_looks else max(1, int(host.interval_s))  # more would fill the pipe
        self._stream: LineStream | None = None
        self._record: MonitorRecord | None = None
        self._heard_ns = 0  # when the latest record came
        self._drained_ns = 0  # when the pipe was last read
        self._restart_ns: float = 0  # when the tool may be started again
        self._pause_s = _FIRST_PAUSE_S
        self._has_warned = False
        metrics = [{"type": "neuroncore_counters"}, {"type": "memory_used"}]
        runtimes = [{"tag_filter": ".*", "metrics": metrics}]
        config = {"period": f"{self._period_s}s", "neuron_runtimes": runtimes, "system_metrics": []}
        self._config = os.memfd_create("neuron-monitor.json")  # so that not even SIGKILL leaves a file
        os.write(self._config, json.dumps(config).encode())

    @property
    def is_running(self) -> bool:
        """Whether the tool has been started, and has not failed since."""
        return self._stream is not None

    def latest(self, wait_s: float = 0) -> MonitorRecord | None:
        """Returns the latest record, or None if it is too old.

        It starts the tool if that is due, and waits up to `wait_s` for a new line.
        """
        try:
            if self._stream is None and self._now_ns() >= self._restart_ns:
                self._start()
            if self._stream:
                self._drain(self._stream, wait_s)
        except SourceError as error:
            self._give_up(str(error))
        is_current = self._now_ns() - self._heard_ns < _CURRENT_FOR_PERIODS * self._period_s * NS_PER_S
        return self._record if is_current else None

    def _start(self) -> None:
        config = f"{os.path.realpath('/proc/self')}/fd/{self._config}"
        self._stream = LineStream([self._path, "-c", config], self._host.environ)
        self._heard_ns = self._now_ns()
        self._drained_ns = self._heard_ns

    def _drain(self, stream: LineStream, wait_s: float) -> None:
        """Keeps the newest record in the pipe, and raises a SourceError if the tool has failed."""
        status = stream.status
        before_ns = self._drained_ns
        lines = stream.lines(wait_s)
        if stream.is_mid_line:  # with many models loaded, a record is larger than the pipe
            lines += stream.lines(_REST_OF_LINE_S)
        lines = [line for line in lines if line.startswith("{")]  # the rest is its log
        now_ns = self._now_ns()
        self._drained_ns = now_ns
        if status is not None:
            raise SourceError(
                f"neuron-monitor exited with {status}: {ToolOutput(status, '', stream.stderr).complaint()}"
            )
        if lines:
            try:
                self._record = parse_record(lines[-1])
            except UnknownLayout as error:
                raise SourceError(f"neuron-monitor printed an unknown layout ({error})") from None
            if self._record.device_count == 0:
                self._warn("neuron-monitor can use no device")
            self._heard_ns = now_ns
            self.printed_after_ns = before_ns
        elif now_ns - self._heard_ns > (timeouts.TOOL_S + self._period_s) * NS_PER_S:
            raise SourceError(f"neuron-monitor printed nothing for {timeouts.TOOL_S:g} s")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._host.warn(f"Neuron utilization is unknown: {_AWS_ID.sub('(id)', cause)}")

    def _give_up(self, cause: str) -> None:
        """Ends a run that has failed, and plans the next one after a pause that keeps doubling."""
        self._warn(f"{cause}; trying again")
        self._record = None
        is_stuck = False
        if self._stream:
            self._stream.close()
            is_stuck = self._stream.status is None  # in the driver, where another would only join it
            self._stream = None
        self._restart_ns = math.inf if is_stuck else self._now_ns() + self._pause_s * NS_PER_S
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def close(self) -> None:
        """Ends the tool, and drops its configuration."""
        if self._stream:
            self._stream.close()
        os.close(self._config)
