"""Times what the start-up hook adds to the start of Python. Exits 1 if that is over its budget.

    python -m benchmarks.python_hook [--rounds N] [--writable] [PYTHON ...]

Starts with and without the hook take turns, and the median difference in CPU time counts. The
hook's folders are mounted as `docker-args` does, which needs `unshare`: the code is read-only, and the first
start of any version of Python but ci-gpu's own writes its bytecode. `--writable` needs no mounts.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ci_gpu.pytest_plugin.inject import container_arguments
from ci_gpu.settings.declarations import Settings

BUDGET_MS = 2
AS_IN_CONTAINER = """
mount --bind -o ro "$0/plugin" "$0/plugin" &&
mount --bind "$0/private/bytecode" "$0/plugin/__pycache__" &&
exec "$@"
"""


def start_ms(python: str, environ: dict[str, str]) -> float:
    pid = os.posix_spawnp(python, [python, "-c", ""], environ)
    _, status, usage = os.wait4(pid, 0)
    if status:
        sys.exit(f"{python} failed")
    return (usage.ru_utime + usage.ru_stime) * 1000


def measure(python: str, rounds: int, folder: str) -> int:
    plain = {"PATH": os.environ["PATH"], "PYTHONDONTWRITEBYTECODE": "1"}  # as many images have it
    hooked = plain | {"PYTHONPATH": f"{folder}/plugin", "CI_GPU_INBOX": f"{folder}/private/inbox"}
    start_ms(python, plain)  # to fill the system's caches
    first_ms = start_ms(python, hooked)
    pairs_ms = [(start_ms(python, plain), start_ms(python, hooked)) for _ in range(rounds)]
    reported = Path(hooked["CI_GPU_INBOX"], "messages").read_text().count('"python_process"')
    if reported != rounds + 1:
        sys.exit(f"{reported} of {rounds + 1} processes reported themselves")
    without_ms = statistics.median(plain_ms for plain_ms, _ in pairs_ms)
    each_ms = statistics.median(hooked_ms - plain_ms for plain_ms, hooked_ms in pairs_ms)
    print(f"{python}: {each_ms:.2f} ms a start (budget {BUDGET_MS}), on top of Python's {without_ms:.0f}")
    print(f"  the first start, which may write the hook's bytecode, took {first_ms:.0f} ms in all")
    return int(each_ms >= BUDGET_MS)


def measure_in_new_copy(python: str, rounds: int, *, is_writable: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        container_arguments(folder, {}, "", Settings())
        if is_writable:
            return measure(python, rounds, folder)
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        inner = [
            sys.executable,
            "-m",
            "benchmarks.python_hook",
            f"--rounds={rounds}",
            f"--in={folder}",
            python,
        ]
        return subprocess.call(["unshare", "--mount", *user, "sh", "-c", AS_IN_CONTAINER, folder, *inner])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1000)  # on a shared machine, 200 vary by 1 ms
    parser.add_argument("--writable", action="store_true")
    parser.add_argument("--in", dest="folder", help=argparse.SUPPRESS)
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    args = parser.parse_args()
    if args.folder:
        return measure(args.pythons[0], args.rounds, args.folder)
    statuses = [
        measure_in_new_copy(python, args.rounds, is_writable=args.writable) for python in args.pythons
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
