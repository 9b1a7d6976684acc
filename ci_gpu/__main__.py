"""The entry point of `ci-gpu` and of `python -m ci_gpu`."""

import os
import sys


def main() -> None:
    """Runs the command line, and ends the process."""
    # The job's folders go last, so that a json.py or a protobuf of its own does not replace ours.
    try:
        python_path = os.environ.get("PYTHONPATH", "").split(":")
        jobs_folders = {"", os.getcwd(), *map(os.path.abspath, python_path)}
        sys.path.sort(key=lambda folder: folder in jobs_folders)
    except OSError:  # the working directory is gone
        pass
    from ci_gpu.cli.main import console

    console()


if __name__ == "__main__":
    main()
