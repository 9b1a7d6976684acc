"""The installed `ci-gpu` command. On the job's PYTHONPATH `ci_gpu` may be another module, as in vLLM."""

import os
import sys


def main() -> None:
    """Imports the `ci_gpu` package that is beside this file, and runs its command line."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from ci_gpu import __main__

    del sys.path[0]
    __main__.main()
