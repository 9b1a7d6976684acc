"""The totals that are carried from one run to the next."""

from collections.abc import Mapping

from ci_gpu.analysis.devices.all_devices import AllDevices
from ci_gpu.analysis.devices.incidents import FaultLog, GapLog
from ci_gpu.analysis.hangs.rests import AllStalls
from ci_gpu.analysis.host.track import HostTrack
from ci_gpu.analysis.idle.periods import IdlePeriods
from ci_gpu.analysis.replay.progress import Progress
from ci_gpu.analysis.replay.run_log import RunLog
from ci_gpu.analysis.test_memory.ended_tests import TalliedTests
from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.report.types import PhaseReport

MAX_WARNINGS = 100


class Tally:
    """All totals so far, grouped by topic. `build_report.py` turns them into the Report."""

    def __init__(
        self,
        *,
        timelines: bool,
        tests: bool,
        series: bool,
        plain_tests: int,
        left_out: Mapping[str, frozenset[str]],
    ) -> None:
        self.runs = RunLog()
        self.devices = AllDevices(left_out, timelines=timelines, series=series)
        self.gaps = GapLog()
        self.faults = FaultLog()
        self.host = HostTrack(series=series)
        self.idle = IdlePeriods(for_charts=series)
        self.stalls = AllStalls()
        self.phases: list[PhaseReport] = []  # in the order in which they ended
        self.tests = TalliedTests(keeps_all=tests, plain_up_to=plain_tests)
        self.python_processes = PythonProcesses()  # with Report times
        self.progress = Progress()
        self.warnings: dict[str, None] = {}  # a set that keeps its order
        self.has_failed_command = False
        self.wants_tests = False  # whether the job has `--tests`
        self.has_seen_test = False

    def add_warning(self, message: str) -> None:
        """Records a warning, ignoring duplicates."""
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings[message] = None
