"""Reads GPUs through nvidia-smi, on hosts where NVML cannot be used. The way in is `source.SmiSource`."""
