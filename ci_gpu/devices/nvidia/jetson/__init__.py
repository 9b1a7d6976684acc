"""The GPU of a Jetson, of which NVML knows little or nothing. The way in is `sources.py`."""
