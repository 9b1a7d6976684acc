"""Reads a Jetson's GPU, for which NVML has little or no support. The way in is `sources.py`."""
