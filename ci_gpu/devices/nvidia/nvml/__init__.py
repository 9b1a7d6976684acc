"""Reads GPUs through NVML and its binding, nvidia-ml-py.

The way in is `source.NvmlSource`. Only that module can be imported without loading the binding.
"""
