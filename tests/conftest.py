import gc
import signal

import pytest

from tests.devices.stand_ins.machine import Machine
from tests.support.nvidia import Nvidia
from tests.support.order import waiting_tests_first
from tests.support.program import Program

# They have commands of their own: `scripts/test --torch` and `scripts/test --integration`.
collect_ignore = ["pytorch", "integration"]
COLD_OPTIONS = ("--cold-starts", "--long", "--torch", "--integration")


@pytest.fixture(scope="session", autouse=True)
def _children_heed_signals():
    """A shell's `&` and `nohup` ignore these signals. Jobs would inherit that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def program(tmp_path):
    program = Program(tmp_path)
    yield program
    program.close()


@pytest.fixture
def cold(program):
    """Makes each of the program's processes a new Python, for a test of starts, imports or memory."""
    program.starts_warm = False


@pytest.fixture
def warm_pytest(program):
    """Lets the job's pytest be a copy too, for a test that is not about how the plugin gets into it."""
    program.env["WARM_PYTEST"] = "1"


@pytest.fixture
def simulated(program):
    """The program on its built-in simulated devices."""
    program.env["CI_GPU_SOURCE"] = "simulated"
    return program


@pytest.fixture
def nvidia(program):
    """The simulated NVIDIA driver, as yet with no GPU, in the program's environment."""
    nvidia = Nvidia(program.folder / "nvidia")
    nvidia.install(program.env)
    yield nvidia
    nvidia.release()


@pytest.fixture
def receiver():
    """An OTLP/HTTP receiver at `receiver.url`."""
    from tests.support.receiver import Receiver

    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def machine(program, monkeypatch, tmp_path_factory):
    machine = Machine(program, monkeypatch, tmp_path_factory.getbasetemp() / "libraries")
    yield machine
    machine.close()


def pytest_configure(config):
    Program.starts_warm = not any(map(config.getoption, COLD_OPTIONS))
    gc.set_threshold(50_000)  # by default, the collector takes an eighth of a worker's start


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if worker := getattr(config, "workerinput", None):
        items[:] = waiting_tests_first(items, worker["workercount"])


def pytest_collection_finish():
    gc.freeze()  # each later collection of garbage would go through all modules and tests again


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="every fault, a week's soak, more packed suites")
    parser.addoption("--torch", action="store_true", help="run tests/pytorch, which need PyTorch")
    parser.addoption("--real-gpu", action="store_true", help="run those on this host's first GPU")
    parser.addoption("--integration", action="store_true", help="run tests/integration, on real programs")
    parser.addoption("--cold-starts", action="store_true", help="start a new Python for every command")
    parser.addoption("--seed", type=int, default=1, help="chooses the faults, and the packed suites")
