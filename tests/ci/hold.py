"""A job's command: `hold.py GIB SAMPLES` holds memory on the first simulated GPU for so many samples.

It starts often, so it imports neither pytest nor the reader of recordings.
"""

import os
import sys
import time
from pathlib import Path

from tests.support.nvidia import GIB, Nvidia


def hold(size_gib, sample_count):
    """The shell command that runs this file."""
    return f"python -m tests.ci.hold {size_gib} {sample_count}"


def count_samples():
    segments = Path(os.environ["CI_GPU_DIR"]).glob("run-*.jsonl")
    return sum(segment.read_bytes().count(b'"sample"') for segment in segments)


def main():
    size_gib, sample_count = map(int, sys.argv[1:])
    Nvidia.attach().gpus[0].hold(size_gib * GIB)
    enough = count_samples() + sample_count
    while count_samples() < enough:
        time.sleep(0.05)


if __name__ == "__main__":
    main()
