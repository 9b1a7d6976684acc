import pytest

from tests.ci.launcher.checkout import Index, copy_checkout, fill_cache
from tests.ci.podman import podman

__all__ = ["podman"]
ONE_TEST = """
import os, sys, time
from ci_gpu.model.records import Sample
from ci_gpu.recording.reader import open_recording
from tests.support.nvidia import GIB, Nvidia

def count():
    return sum(isinstance(e.record, Sample) for e in open_recording(os.environ["CI_GPU_DIR"])[-1].entries())

Nvidia.attach().gpus[0].hold(int(sys.argv[1]) * GIB)
enough = count() + 15
while count() < enough:
    time.sleep(0.05)
"""


@pytest.fixture
def index():
    index = Index()
    yield index
    index.close()


@pytest.fixture(scope="session")
def installed_checkout(tmp_path_factory):
    """A copy of the project, and a cache that its launcher has filled from the real locks."""
    checkout = copy_checkout(tmp_path_factory.mktemp("installed") / "a checkout")
    return checkout, fill_cache(checkout)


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
    program.env["CI_GPU_INTERVAL"] = "0.05"
    (program.cwd / "one.py").write_text(ONE_TEST)
    return lambda size_gib, name="test_attention": f"ci-gpu test --name {name} -- python one.py {size_gib}"
