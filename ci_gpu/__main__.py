"""The entry point of `ci-gpu` and of `python -m ci_gpu`."""

import gc
import os
import sys


def main() -> None:
    """Runs the command line, and ends the process."""
    # Move the job's folders to the end of `sys.path`, so that the job's own json.py or protobuf does not
    # shadow the module that ci-gpu needs.
    try:
        python_path = os.environ.get("PYTHONPATH", "").split(":")
        job_folders = {"", os.getcwd(), *map(os.path.abspath, python_path)}
        sys.path.sort(key=lambda folder: folder in job_folders)
    except OSError:  # the working directory is gone
        pass
    gc.disable()  # until `collect_after_imports`
    from ci_gpu.cli.main import console

    console()


if __name__ == "__main__":
    main()
