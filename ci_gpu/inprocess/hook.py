"""The start-up hook, which `sitecustomize.py` starts in each Python process of the job.

It must cost next to nothing. So this module, and each module that it imports at its top, imports only what
Python has loaded before `sitecustomize` or has built in. That rules out `typing` and `__future__`, and is why
their annotations are quoted. The rest is imported once there is something to report.
"""

import os
import sys

from . import ranks, stack_dump
from .constants import (
    GROUP_VARIABLE,
    INBOX_VARIABLE,
    NO_TESTS_VARIABLE,
    OFF_WORDS,
    PYTHON_HOOK_VARIABLE,
    TEST_PROCESS_VARIABLE,
)
from .endings import EndWatcher, watch_crashes_of_children
from .imports import ImportWatcher, StandardLibraryFirst, call_safely
from .mailbox import Mailbox, identity_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .framework_events import FrameworkEvents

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
    inbox = os.environ.get(INBOX_VARIABLE, "")
    measures_tests = bool(inbox) and not os.environ.get(NO_TESTS_VARIABLE)
    imports = ImportWatcher()
    if measures_tests or os.environ.get(GROUP_VARIABLE):
        imports.after_import("_pytest.config", lambda module: _add_to_pytest(module, pytest_plugin))
    if measures_tests:
        imports.after_import("unittest", lambda _: _add_to_unittest(inbox))
    is_turned_off = os.environ.get(PYTHON_HOOK_VARIABLE, "").strip().lower() in OFF_WORDS
    if inbox and not is_turned_off:
        ProcessReporter(inbox, imports).install()


def _add_to_pytest(module: "Any", plugin_name: str) -> None:
    """Registers the plugin right after pytest's own, whatever the job's options and variables say."""
    __import__(plugin_name)
    plugin = sys.modules[plugin_name]
    make_config = module.get_config

    def get_config(*args: object, **kwargs: object) -> "Any":
        config = make_config(*args, **kwargs)
        call_safely(config.pluginmanager.register, plugin, plugin_name)
        return config

    module.get_config = get_config


def _add_to_unittest(inbox: str) -> None:
    from .unittest_adapter import install

    install(inbox)


def _hold_stack_file(_framework: object) -> None:
    from .stack_file import hold_for_framework

    hold_for_framework()


class ProcessReporter:
    """Reports one process: what it is, its memory in a test, and the exception that ends it."""

    def __init__(self, inbox: str, imports: ImportWatcher) -> None:
        self._mailbox = Mailbox(inbox)
        self._imports = imports
        self._frameworks: FrameworkEvents | None = None
        self._parent: str | None = None
        self._sent_place: ranks.Place | None = None

    def install(self) -> None:
        """Reports the process now, and arranges for the later reports."""
        imports = self._imports
        call_safely(stack_dump.install, self._mailbox)
        call_safely(self._begin)
        os.register_at_fork(after_in_child=lambda: call_safely(self._begin))
        EndWatcher(self._on_error, self._on_exit).install(imports)
        call_safely(watch_crashes_of_children, self._on_crash_of_child)
        imports.after_import("multiprocessing.process", self._watch_children)
        imports.after_import("torch.cuda", self._watch_frameworks)
        imports.after_import("jax", self._watch_frameworks)
        for name in _GPU_FRAMEWORKS:
            imports.after_import(name, _hold_stack_file)

    def _begin(self) -> None:
        """Reports a new process, whether it was started or forked."""
        self._parent = identity_of(os.getppid())
        self._sent_place = None
        if self._frameworks:
            self._frameworks.memory = None  # it was the parent's
        self._introduce()

    def _introduce(self) -> None:
        """Sends a `PythonProcess` record, unless the last one still holds."""
        place = ranks.current_place()
        if place == self._sent_place:
            return
        self._sent_place = place
        rank, world_size = place
        members = f',"parent":"{self._parent or ""}"'
        if test_process := self._test_process():
            members += f',"test_process":"{test_process}"'
        if rank is not None:
            members += f',"rank":{rank:d}'
        if world_size is not None:
            members += f',"world_size":{world_size:d}'
        self._mailbox.post("python_process", self._mailbox.identity(), members)

    def _test_process(self) -> "str | None":
        """The identity of the process above this one that runs tests, if there is one."""
        identity = os.environ.get(TEST_PROCESS_VARIABLE, "")
        is_valid = identity.replace(":", "").isdecimal()
        return identity if is_valid and identity != self._mailbox.identity() else None

    def _watch_frameworks(self, _module: object) -> None:
        from .framework_events import FrameworkEvents

        if self._frameworks is None:
            inbox = self._mailbox.inbox
            self._frameworks = FrameworkEvents(inbox, self._imports, self._test_process, self._introduce)
            self._frameworks.install()

    def _watch_children(self, module: "Any") -> None:
        from .child_endings import ChildWatcher

        ChildWatcher(self._on_child_start, self._on_error).install(module.BaseProcess)

    def _on_child_start(self, process: "Any") -> None:
        if self._frameworks:
            self._frameworks.on_child_start(process)

    def _on_error(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # such as KeyboardInterrupt
            return
        self._introduce()
        with StandardLibraryFirst():
            from .last_error import send_last_error
        send_last_error(self._mailbox.inbox, error)

    def _on_crash_of_child(self, pid: int, number: int) -> None:
        members = f',"name":"","failure":"signal","seen_in":"exit","signal":{number:d},"child_pid":{pid:d}'
        self._mailbox.post("failure", self._mailbox.identity(), members)

    def _on_exit(self) -> None:
        if self._frameworks and self._frameworks.memory:
            self._frameworks.memory.before_exit()
        self._introduce()
