"""The start-up hook, which `sitecustomize.py` starts in each Python process of the job.

It must cost next to nothing. So this module, and each module that it imports at its top, imports only what
Python has loaded before `sitecustomize` or has built in. That rules out `typing` and `__future__`, and is why
their annotations are quoted. Every process pays for each of their functions, and far more for each class. So
whatever can wait is imported on demand: `libraries.py`, `mishaps.py` and `ranks.py`.

A job can notice an entry in `sys.path` and in `sys.meta_path`, and wrappers around a few functions, such as
`os._exit` and `signal.signal`. In a test's subprocess, the functions that send to a socket or a queue are
wrapped too.
"""

import os
import posix
import sys

from .constants import (
    GROUP_VARIABLE,
    INBOX_VARIABLE,
    LAUNCHER_VARIABLES,
    NO_TESTS_VARIABLE,
    OFF_WORDS,
    PYTHON_HOOK_VARIABLE,
    TEST_PROCESS_VARIABLE,
)
from .endings import watch_children, watch_end
from .imports import ImportWatcher, call_safely
from .mailbox import Mailbox, identity_of, read_variable, system
from .stack_dump import answer_requests_for_stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType

    from .framework_events import FrameworkEvents
    from .ranks import Place

# A process that has imported one of these may hang inside C code, and gets unknown descriptors from its GPU.
_GPU_FRAMEWORKS = (
    "torch.cuda",
    "jax",
    "tensorflow",
    "paddle",
    "mxnet",
    "cupy",
    "rmm",
    "numba.cuda",
    "pycuda.driver",
    "cuda.bindings",
    "warp",
    "triton",
    "tensorrt",
    "onnxruntime",
    "llama_cpp",
)


def start(pytest_plugin: str) -> None:
    """Starts the parts that the job's variables ask for. `pytest_plugin` is the name of that module."""
    inbox = read_variable(INBOX_VARIABLE)

    def on_runner(module: "ModuleType") -> None:
        from .libraries import attach_to_runner

        attach_to_runner(module, inbox, pytest_plugin)

    measures_tests = bool(inbox) and not read_variable(NO_TESTS_VARIABLE)
    imports = ImportWatcher()
    if measures_tests or read_variable(GROUP_VARIABLE):
        imports.after_import("_pytest.config", on_runner)
    if measures_tests:
        imports.after_import("unittest", on_runner)
    is_turned_off = read_variable(PYTHON_HOOK_VARIABLE).strip().lower() in OFF_WORDS
    if inbox and not is_turned_off:
        ProcessReporter(inbox, imports).install()


class ProcessReporter:
    """Reports one process: what it is, its memory in a test, and the exception that ends it."""

    def __init__(self, inbox: str, imports: ImportWatcher) -> None:
        self.mailbox = Mailbox(inbox)
        self.imports = imports
        self.frameworks: FrameworkEvents | None = None
        self._may_be_rank = False  # a launcher's variable has been seen
        self._last_failed_pid: int | None = None  # the child that was collected last, if it failed
        self._parent: str | None = None
        self._sent_place: Place | None = None

    def install(self) -> None:
        """Reports the process now, and arranges for the later reports."""
        call_safely(answer_requests_for_stacks, self.mailbox)
        call_safely(self._begin)
        os.register_at_fork(after_in_child=lambda: call_safely(self._begin))
        watch_end(self.imports, self._on_traceback, self._on_exit)
        call_safely(watch_children, self._on_end_of_child)
        on_library = self._on_library
        for name in ("multiprocessing.process", *_GPU_FRAMEWORKS):
            self.imports.after_import(name, on_library)

    def introduce(self, members: str = "") -> None:
        """Sends a `PythonProcess` record with any more JSON members, unless the last record still holds."""
        place = self._place()
        if place == self._sent_place and not members:
            return
        self._sent_place = place
        rank, world_size = place
        members += f',"parent":"{self._parent or ""}"'
        if test_process := self.test_process():
            members += f',"test_process":"{test_process}"'
        if rank is not None:
            members += f',"rank":{rank:d}'
        if world_size is not None:
            members += f',"world_size":{world_size:d}'
        self.mailbox.post("python_process", self.mailbox.identity(), members)

    def test_process(self) -> "str | None":
        """The identity of the process above this one that runs tests, if there is one."""
        identity = read_variable(TEST_PROCESS_VARIABLE)
        is_valid = identity.replace(":", "").isdecimal()
        return identity if is_valid and identity != self.mailbox.identity() else None

    def on_error(self, error: "BaseException | None") -> None:
        """Reports the exception that ends the process, unless it is one such as KeyboardInterrupt."""
        from .mishaps import report_error

        if isinstance(error, Exception):
            self.introduce()
            report_error(self.mailbox, error)

    def _begin(self) -> None:
        """Reports a new process, whether it was started or forked."""
        self._parent = identity_of(system.getppid())
        self._sent_place = None
        self._last_failed_pid = None
        if self.frameworks:
            self.frameworks.memory = None  # it was the parent's
        self.introduce()

    def _place(self) -> "Place":
        """The process's rank and the number of ranks. Most processes are spared the import of `ranks.py`."""
        self._may_be_rank |= not posix.environ.keys().isdisjoint(LAUNCHER_VARIABLES)
        if not self._may_be_rank and self.frameworks is None:
            return None, None
        from .ranks import current_place

        return current_place()

    def _on_library(self, module: "ModuleType") -> None:
        from .libraries import attach_reporter

        attach_reporter(module, self)

    def _on_traceback(self) -> None:
        from .mishaps import take_uncaught_error

        self.on_error(take_uncaught_error())

    def _on_end_of_child(self, exit_code: int, caller: "FrameType") -> None:
        self._last_failed_pid = None
        if exit_code:
            from .mishaps import note_failed_child

            self._last_failed_pid = note_failed_child(self.mailbox, exit_code, caller)

    def _on_exit(self) -> None:
        if self.frameworks and self.frameworks.memory:
            self.frameworks.memory.before_exit()
        members = ""
        if self._last_failed_pid:
            members = f',"last_failed_pid":{self._last_failed_pid}'
            if "tox.run" in sys.modules:  # the module of its command
                members += ',"is_tox":true'
        self.introduce(members)
