"""Keeps `neuron-monitor` running, and holds its latest record until the record goes stale."""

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
_CURRENT_FOR_PERIODS = 2  # a record is stale after this many periods
_REST_OF_LINE_S = 0.05  # how long to wait for the rest of an incomplete line
_FIRST_PAUSE_S = 1
_LONGEST_PAUSE_S = 60


class MonitorProcess:
    """Runs `neuron-monitor`.

    If the tool exits or goes silent, it is restarted after a pause. The user is warned only once.
    """

    def __init__(self, path: str, host: Host) -> None:
        self.printed_after_ns = 0  # the latest record was printed after this time
        self._path = path
        self._host = host
        self._now_ns = host.clock.now_ns
        # A shorter period would print records faster than they are read, and fill the pipe.
        self._period_s = 1 if host.only_looks else max(1, int(host.interval_s))
        self._stream: LineStream | None = None
        self._record: MonitorRecord | None = None
        self._last_record_ns = 0  # when the latest record came
        self._drained_ns = 0  # when the pipe was last read
        self._restart_ns: float = 0  # when the tool may be started again
        self._pause_s = _FIRST_PAUSE_S
        self._has_warned = False
        metrics = [{"type": "neuroncore_counters"}, {"type": "memory_used"}]
        runtimes = [{"tag_filter": ".*", "metrics": metrics}]
        config = {"period": f"{self._period_s}s", "neuron_runtimes": runtimes, "system_metrics": []}
        # Use an in-memory file, so that nothing is left on disk even after SIGKILL.
        self._config = os.memfd_create("neuron-monitor.json")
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
            self._schedule_restart(str(error))
        is_current = self._now_ns() - self._last_record_ns < _CURRENT_FOR_PERIODS * self._period_s * NS_PER_S
        return self._record if is_current else None

    def _start(self) -> None:
        config = f"{os.path.realpath('/proc/self')}/fd/{self._config}"
        self._stream = LineStream([self._path, "-c", config], self._host.environ)
        self._last_record_ns = self._now_ns()
        self._drained_ns = self._last_record_ns

    def _drain(self, stream: LineStream, wait_s: float) -> None:
        """Keeps the newest record in the pipe, and raises a SourceError if the tool has failed."""
        status = stream.status
        before_ns = self._drained_ns
        lines = stream.lines(wait_s)
        if stream.is_mid_line:  # with many models loaded, a record is larger than the pipe
            lines += stream.lines(_REST_OF_LINE_S)
        lines = [line for line in lines if line.startswith("{")]  # the other lines are log messages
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
            self._last_record_ns = now_ns
            self.printed_after_ns = before_ns
        elif now_ns - self._last_record_ns > (timeouts.TOOL_S + self._period_s) * NS_PER_S:
            raise SourceError(f"neuron-monitor printed nothing for {timeouts.TOOL_S:g} s")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._host.warn(f"Neuron utilization is unknown: {_AWS_ID.sub('(id)', cause)}")

    def _schedule_restart(self, cause: str) -> None:
        """Stops a failed run, and schedules a restart with exponential backoff."""
        self._warn(f"{cause}; trying again")
        self._record = None
        is_stuck = False
        if self._stream:
            self._stream.close()
            is_stuck = self._stream.status is None  # stuck in the driver, where a new run would hang too
            self._stream = None
        self._restart_ns = math.inf if is_stuck else self._now_ns() + self._pause_s * NS_PER_S
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def close(self) -> None:
        """Stops the tool, and closes its configuration file."""
        if self._stream:
            self._stream.close()
        os.close(self._config)
