"""Fills the launcher's cache: `install.py CACHE KEY [LOCK...]`. If it fails, it prints why.

    CACHE/KEY-<interpreter>/    a virtual environment with a copy of ci_gpu, and a link for each lock
    CACHE/<lock>-<digest>/      that lock's packages, shared by all versions of ci_gpu that pin the same

Each is built under another name and then renamed, and holds the count of its files. One from which a
cleaner has removed any is built again.
"""

import compileall
import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

from ci_gpu.model.errors import UserError  # noqa: E402
from ci_gpu.model.plain_text import plain  # noqa: E402
from ci_gpu.model.units import parse_duration_s  # noqa: E402
from ci_gpu.recording.locks import take_lock  # noqa: E402

LOCKS = {path.stem: path for path in sorted((CHECKOUT / "requirements").glob("*.txt"))}
DEFAULT_TIMEOUT_S = 120.0
FILE_COUNT = ".file-count"

# The job's choice of index, proxy and certificates holds. Its choice of what to install, and where, does not.
NOT_INHERITED = r"PYTHON\w*|VIRTUAL_ENV|(PIP|UV)_(PREFIX|ROOT|TARGET|PYTHON|OVERRIDE|NO_BINARY|EXCLUDE_NEWER)"
OVERRIDES = {
    "PIP_CONSTRAINT": os.devnull,
    "UV_CONSTRAINT": os.devnull,
    "PIP_USER": "0",
    "PIP_REQUIRE_VIRTUALENV": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "NO_COLOR": "1",
}


def install(cache: Path, key: str, locks: list[str], deadline: float) -> None:
    """Builds the environment and the packages of each lock, unless the cache has them whole."""
    cache.mkdir(parents=True, exist_ok=True)
    interpreter = digest(os.path.realpath(sys.executable), sysconfig.get_config_var("SOABI"))
    publish(cache / f"{key}-{interpreter}", partial(make_environment, deadline), deadline)
    for lock in locks:
        publish(cache / packages_name(lock), partial(install_packages, lock, deadline), deadline)


def digest(*parts: object) -> str:
    """A short hash, for a folder's name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def packages_name(lock: str) -> str:
    """The name of the folder for a lock's packages. It changes with the lock and with the platform."""
    return (
        f"{lock}-{digest(LOCKS[lock].read_bytes(), sysconfig.get_config_var('SOABI'), platform.libc_ver())}"
    )


def publish(target: Path, build: Callable[[Path], None], deadline: float) -> None:
    """Builds a folder and renames it into place. Of several jobs, one builds and the others wait."""
    if is_whole(target):
        return
    hidden = f".{target.name}."
    lock = take_lock(str(target.with_name(hidden + "lock")), timeout_s=deadline - time.monotonic())
    if lock is None:
        raise TimeoutError
    with open(lock):
        if is_whole(target):
            return
        for abandoned in target.parent.glob(hidden + "building-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=hidden + "building-", dir=target.parent) as scratch:
            build(Path(scratch, "result"))
            Path(scratch, "result", FILE_COUNT).write_text(f"{count_files(Path(scratch, 'result'))}\n")
            if target.exists():
                target.rename(Path(scratch, "damaged"))
            Path(scratch, "result").rename(target)


def count_files(folder: Path) -> int:
    """Counts a folder's files in the same way as the launcher's `is_whole`."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    kept = (file for file in files if file.suffix != ".pyc" and file.name != FILE_COUNT)
    return sum(not file.is_symlink() and file.stat().st_size > 0 for file in kept)


def is_whole(folder: Path) -> bool:
    """Whether a folder was built to its end, and no cleaner has removed a part of it."""
    try:
        if (folder / "pyvenv.cfg").exists() and not _has_its_links(folder):
            return False
        return int((folder / FILE_COUNT).read_text()) == count_files(folder)
    except (OSError, ValueError):
        return False


def _has_its_links(environment: Path) -> bool:
    python = environment / "bin/python"
    links = [python, *(environment / lock for lock in LOCKS)]
    return python.exists() and all(link.is_symlink() for link in links)


def make_environment(deadline: float, folder: Path) -> None:
    """Makes a virtual environment with a copy of ci-gpu, and links to the locks' packages."""
    # It links to python3.11 itself. A `python3` may be another version by the next job, or in its container.
    python = os.path.realpath(sys.executable)
    if warning := attempt([python, "-Im", "venv", "--without-pip", str(folder)], folder.parent, deadline):
        raise UserError(warning)
    site = next(folder.glob("lib/*/site-packages"))
    # A copy keeps its bytecode out of the checkout, and outlives a checkout that the job cleans.
    shutil.copytree(CHECKOUT / "ci_gpu", site / "ci_gpu", ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(site, quiet=2)
    for lock in LOCKS:
        (folder / lock).symlink_to(Path("..", packages_name(lock)))
    # Python passes over a link that leads nowhere yet.
    (site / "locks.pth").write_text("".join(os.path.relpath(folder / lock, site) + "\n" for lock in LOCKS))


def install_packages(lock: str, deadline: float, folder: Path) -> None:
    """Installs a lock's packages. It falls back from uv to pip, since only pip reads pip.conf."""
    options = ["--quiet", "--no-deps", "--require-hashes", "--only-binary", ":all:", "--target", str(folder)]
    warning = "found neither uv nor pip; install one, such as Debian's python3-pip"
    for installer in installers():
        shutil.rmtree(folder, ignore_errors=True)
        warning = attempt([*installer, *options, "--requirement", str(LOCKS[lock])], folder.parent, deadline)
        if not warning:
            return
    raise UserError(warning)


def installers() -> Iterator[list[str]]:
    """Yields the commands that can install packages here, the fastest first."""
    if uv := shutil.which("uv"):
        yield [os.path.abspath(uv), "pip", "install", "--python", sys.executable, "--no-cache", "--compile"]
    pip_install = ["install", "--no-input", "--no-cache-dir", "--retries", "1"]
    # pip runs from its wheel, which Python bundles and Debian keeps apart.
    homes = (Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"), Path("/usr/share/python-wheels"))
    if importlib.util.find_spec("pip"):
        yield [sys.executable, "-m", "pip", *pip_install]
    elif wheels := [wheel for home in homes for wheel in home.glob("pip-*.whl")]:
        yield [sys.executable, str(wheels[0] / "pip"), *pip_install]
    elif pip := shutil.which("pip3") or shutil.which("pip"):
        yield [os.path.abspath(pip), "--python", sys.executable, *pip_install]


def attempt(command: list[str], scratch: Path, deadline: float) -> str:
    """Runs a command, and returns what went wrong, or an empty text if it succeeded."""
    environ = {name: value for name, value in os.environ.items() if not re.fullmatch(NOT_INHERITED, name)}
    log = scratch / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=scratch,
            env=environ | OVERRIDES | {"TMPDIR": str(scratch)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(deadline - time.monotonic())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    complaints = " ".join(log.read_text(errors="replace").split())
    return "" if status == 0 else complaints or f"{command[0]} ended with status {status}"


def timeout_s() -> float:
    """How long the installation may take."""
    with contextlib.suppress(UserError):
        return parse_duration_s(os.environ.get("CI_GPU_INSTALL_TIMEOUT", ""))
    return DEFAULT_TIMEOUT_S


def main() -> None:
    """Installs what the arguments name, and prints why if that fails."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("stopped by a signal"))  # so that the clean-up runs
    cache, key, *locks = sys.argv[1:]
    try:
        install(Path(cache), key, locks, time.monotonic() + timeout_s())
    except (TimeoutError, subprocess.TimeoutExpired):
        print(f"not done after {timeout_s():g} s (CI_GPU_INSTALL_TIMEOUT)")
    except (UserError, OSError) as error:
        without_credentials = re.sub(r"://\S*@", "://", str(error))
        print(plain(without_credentials)[:600])


if __name__ == "__main__":
    main()
