"""Saves what the vendors' tools and sysfs give on this machine, so that a bug report can be replayed.

The way in is `write_capture`.
"""

from ci_gpu.devices.capture.writer import write_capture

__all__ = ["write_capture"]
