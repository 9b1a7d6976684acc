"""Saves the vendors' tool output and sysfs files from this machine, so that a bug can be reproduced.

The way in is `write_capture`.
"""

from ci_gpu.devices.capture.writer import write_capture

__all__ = ["write_capture"]
