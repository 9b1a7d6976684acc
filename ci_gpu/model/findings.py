"""The code and the level of each finding. `analysis/findings/` has the rule that makes it."""

from typing import Literal

Level = Literal["error", "warning", "advice"]

# The gravest first, which is also their order in a report.
FINDING_LEVELS: dict[str, Level] = {
    "hardware_fault": "error",
    "stall": "warning",
    "outside_mask": "warning",
    "gpu_tests_skipped": "warning",
    "near_oom": "warning",
    "host_near_oom": "warning",
    "dirty_start": "warning",
    "foreign_process": "warning",
    "throttled": "warning",
    "cpu_throttled": "warning",
    "node_maintenance": "warning",
    "memory_left_behind": "warning",
    "low_coverage": "warning",
    "unused_device": "advice",
    "mostly_idle": "advice",
    "input_bound": "advice",
    "preallocated": "advice",
    "fits_smaller": "advice",
}

# Those that are about the host and no device. On the page they lead to the host's chart.
HOST_FINDINGS = ("host_near_oom", "cpu_throttled")
