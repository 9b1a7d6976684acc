"""Joins the slices of an idle period into stretches, each of which has one cause and one phase."""

from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.analysis.host.use import CpuTimes
from ci_gpu.analysis.idle.cause import transfer_bytes_per_s
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import IdleCause, IdleStretch

# A short break with a different cause, such as a link step between two compiles, does not end a stretch. Each
# break may last _MOST_BREAK_NS, and all breaks together may be _MOST_BREAKS_SHARE of the stretch.
_MOST_BREAK_NS = 3 * NS_PER_S
_MOST_BREAKS_SHARE = 0.25


class DeviceStates(NamedTuple):
    """Which devices are idle and which are unknown, by their UUIDs in the Report. The rest are busy."""

    idle_uuids: tuple[str, ...] = ()
    unknown_uuids: tuple[str, ...] = ()
    is_any_busy: bool = False


class IdleSlice:
    """A short piece of idle time: about a second, or one tick. Its host sample and cause are set later."""

    def __init__(self, start_ns: int, end_ns: int, phase: str | None, devices: DeviceStates) -> None:
        self.start_ns = start_ns
        self.end_ns = end_ns
        self.idle_ns = end_ns - start_ns  # less than its length if it spans a late tick
        self.phase = phase
        self.devices = devices
        self.host: HostSample | None = None
        self.cause: IdleCause = "unknown"


class _OpenStretch:
    """The stretch that is under way."""

    def __init__(self, first: IdleSlice) -> None:
        self.first = first
        self.breaks_ns = 0
        self._end_ns = first.end_ns
        self._sampled_ns = 0
        self._cpu_times = CpuTimes()
        self._transfer_sum = 0.0  # the sum of rate * duration
        self.add(first)

    def add(self, piece: IdleSlice) -> None:
        self._end_ns = piece.end_ns
        if piece.host is None or piece.cause in ("waiting", "unknown"):
            return
        self._sampled_ns += piece.host.duration_ns
        self._cpu_times.add(piece.host)
        bytes_per_s = transfer_bytes_per_s(piece.host, piece.cause)
        if bytes_per_s is not None:
            self._transfer_sum += bytes_per_s * piece.host.duration_ns

    def report(self) -> IdleStretch:
        process = self._cpu_times.busiest()
        sampled_ns = max(self._sampled_ns, 1)
        is_transfer = self.first.cause in ("disk", "network")
        return IdleStretch(
            start_ns=self.first.start_ns,
            duration_ns=self._end_ns - self.first.start_ns,
            cause=self.first.cause,
            process=process,
            phase=self.first.phase,
            cpu_cores=self._cpu_times.ns_by_name[process] / sampled_ns if process else None,
            bytes_per_s=round(self._transfer_sum / sampled_ns) if is_transfer else None,
        )


class StretchJoiner:
    """Joins consecutive slices into stretches, and passes each finished stretch to `keep`."""

    def __init__(self, keep: Callable[[IdleStretch], None]) -> None:
        self._keep = keep
        self._open: _OpenStretch | None = None
        # The slices with other causes since the open stretch was last extended.
        self._break: list[IdleSlice] = []

    def add(self, piece: IdleSlice) -> None:
        """Adds the next slice."""
        if self._open and piece.phase != self._open.first.phase:
            self.end_stretch()
        self._join(piece)

    def end_stretch(self) -> None:
        """Ends the open stretch. The slices of an unfinished break become stretches of their own."""
        while self._open:
            self._split(self._open)

    def _join(self, piece: IdleSlice) -> None:
        """Adds a slice to the open stretch or to a break in it, or begins a stretch with it."""
        stretch = self._open
        if stretch is None:
            self._open = _OpenStretch(piece)
        elif piece.cause == stretch.first.cause:
            self._resume(stretch, piece)
        else:
            self._break.append(piece)
            if piece.end_ns - self._break[0].start_ns > _MOST_BREAK_NS:
                self._split(stretch)

    def _resume(self, stretch: _OpenStretch, piece: IdleSlice) -> None:
        """Extends the stretch with a slice, or ends the stretch if breaks make up too much of it."""
        breaks_ns = stretch.breaks_ns
        if self._break:
            breaks_ns += piece.start_ns - self._break[0].start_ns
        if breaks_ns > (piece.end_ns - stretch.first.start_ns) * _MOST_BREAKS_SHARE:
            self._break.append(piece)
            self._split(stretch)
            return
        stretch.breaks_ns = breaks_ns
        stretch.add(piece)
        self._break = []

    def _split(self, stretch: _OpenStretch) -> None:
        """Ends the open stretch, and starts the next stretch from the slices of its unfinished break."""
        self._keep(stretch.report())
        pieces = self._break
        self._open = None
        self._break = []
        for piece in pieces:
            self._join(piece)
