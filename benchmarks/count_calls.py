"""Runs Python code as `python -c` or `python -m` would, and counts its calls of Python functions.

The count is kept in the file $CALL_COUNTS/PID, as one 64-bit number. Child Pythons are counted too.
"""

import mmap
import os
import runpy
import sys
import threading


def count_calls_in(folder: str) -> None:
    with open(os.path.join(folder, str(os.getpid())), "w+b") as file:
        file.truncate(8)
        count = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def on_event(_frame: object, event: str, _argument: object) -> None:
        if event == "call":
            count[0] += 1

    threading.setprofile(on_event)
    sys.setprofile(on_event)


def main() -> None:
    folder = os.environ["CALL_COUNTS"]
    sys.executable = os.path.join(folder, "python")  # a script that runs this file
    option = "-c" if "-c" in sys.argv else "-m"
    target, *arguments = sys.argv[sys.argv.index(option) + 1 :]
    sys.argv = [option, *arguments]
    count_calls_in(folder)
    if option == "-c":
        exec(target, {})
    else:
        runpy.run_module(target, run_name="__main__")


if __name__ == "__main__":
    main()
