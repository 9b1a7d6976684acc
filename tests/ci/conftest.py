import fcntl
import os
import shutil

import pytest

from tests.ci.hold import hold
from tests.ci.launcher.checkout import Index, copy_checkout, fill_cache
from tests.ci.podman import podman

__all__ = ["podman"]


@pytest.fixture
def index():
    index = Index()
    yield index
    index.close()


@pytest.fixture(scope="session")
def installed_checkout(tmp_path_factory):
    """A copy of the project, and a cache that its launcher has filled from the real locks.

    All xdist workers share them, since filling the cache takes seconds of CPU.
    """
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    folder = shared / "installed"
    checkout = folder / "a checkout"
    with open(shared / "installed.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)  # another worker may have failed halfway
            folder.mkdir()
            fill_cache(copy_checkout(checkout))
            (folder / "ready").touch()
    return checkout, folder / "cache"


@pytest.fixture
def launched(simulated, installed_checkout):
    """The checkout, for a program that has no ci-gpu on PATH and so must use the launcher."""
    checkout, cache = installed_checkout
    simulated.env |= {"PATH": f"{simulated.bin}:/usr/bin:/bin", "CI_GPU_CACHE_DIR": str(cache)}
    return checkout


@pytest.fixture
def job(program, nvidia):
    """The command of a job whose one test needs so many GiB."""
    nvidia.add_gpu()
    program.env |= {"CI_GPU_INTERVAL": "0.05", "CI_GPU_HOST_METRICS": "0"}
    return lambda size_gib, name="test_attention": f"ci-gpu test --name {name} -- {hold(size_gib, 15)}"
