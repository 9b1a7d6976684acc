"""Leaves what `ci-gpu run` would leave for its caller, without a sampler.

`python -m tests.gates.made_up_run RECORDING` copies that recording to this process's own directory.
"""

import os
import shutil
import sys

from ci_gpu.sidecar.location import default_root, local_directory
from ci_gpu.sidecar.own_recordings import note_caller

if __name__ == "__main__":
    directory = local_directory(default_root(os.environ), os.getpid())
    shutil.copytree(sys.argv[1], directory)
    note_caller(directory)
