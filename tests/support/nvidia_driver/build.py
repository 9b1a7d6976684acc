"""Compiles the simulated driver once for each version of its sources."""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.nvidia_driver.layout import SOURCES, c_header

TARGETS = {
    "libnvidia-ml.so.1": ("-shared", "-Wl,-Bsymbolic,-soname,libnvidia-ml.so.1", "nvml.c"),
    "libcuda.so.1": ("-shared", "-Wl,-Bsymbolic,-soname,libcuda.so.1", "cuda.c"),
    "nvidia-smi": ("smi.c", "nvml.c"),
}


def build():
    """Returns the folder that holds the targets."""
    return _build_once("driver", _compile_driver)


def build_runtime(folder):
    """Puts the stand-in for libcudart into a driver's folder, and returns its path for LD_PRELOAD."""
    built = _build_once("runtime", _compile_runtime)
    return Path(shutil.copy(built / "runtime.so", folder))


def _build_once(part, compile_into):
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]")))
    digest = hashlib.sha256(sources + f"{c_header()}{TARGETS}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"simulated-nvidia-{part}-{os.getuid()}-{digest}")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            compile_into(folder)
            (folder / "built").touch()
    return folder


def _compile_driver(folder):
    (folder / "state.h").write_text(c_header())
    include = importlib.metadata.distribution("nvidia-nvml-dev-cu12").locate_file("nvidia/nvml_dev/include")
    compiler = ["cc", "-O1", "-Wall", "-fPIC", f"-I{folder}", f"-I{include}", "core.c"]
    for target, arguments in TARGETS.items():
        subprocess.run([*compiler, *arguments, "-o", folder / target], cwd=SOURCES, check=True)


def _compile_runtime(folder):
    """CUDA's headers come with PyTorch's wheels."""
    include = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/include")
    inputs = [*sorted(SOURCES.glob("runtime/*.c")), build() / "libcuda.so.1"]
    flags = ["-O1", "-Wall", "-fPIC", "-shared", f"-I{include}", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *inputs, *flags, "-o", folder / "runtime.so"], check=True)
