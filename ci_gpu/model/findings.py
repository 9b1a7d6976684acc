"""The code and severity level of each finding.

The rules that produce findings are in `analysis/findings/`.
"""

from typing import Literal

Level = Literal["error", "warning", "advice"]

# Ordered from most to least severe. Reports list findings in this order.
FINDING_LEVELS: dict[str, Level] = {
    "hardware_fault": "error",
    "stall": "warning",
    "outside_mask": "warning",
    "gpu_tests_skipped": "warning",
    "no_tests_seen": "warning",
    "near_oom": "warning",
    "host_near_oom": "warning",
    "near_timeout": "warning",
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

# The findings about the host rather than a device. In the HTML report they link to the host's chart.
HOST_FINDINGS = ("host_near_oom", "cpu_throttled")
