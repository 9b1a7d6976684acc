"""The entry point of the installed `ci-gpu` command.

It is outside the package because the job's PYTHONPATH may contain an unrelated module named `ci_gpu`, as
vLLM's does.
"""

import os
import sys


def main() -> None:
    """Imports the `ci_gpu` package that is beside this file, and runs its command line."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from ci_gpu import __main__

    del sys.path[0]
    __main__.main()
