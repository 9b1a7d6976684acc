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
from .endings import EndWatcher
from .imports import ImportWatcher, StandardLibraryFirst, call_safely
from .mailbox import Mailbox, identity_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .child_memory import ChildMemoryReporter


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


class ProcessReporter:
    """Reports one process: what it is, its memory in a test, and the exception that ends it."""

    def __init__(self, inbox: str, imports: ImportWatcher) -> None:
        self._mailbox = Mailbox(inbox)
        self._imports = imports
        self._memory: ChildMemoryReporter | None = None
        self._parent: str | None = None
        self._sent_place: ranks.Place | None = None

    def install(self) -> None:
        """Reports the process now, and arranges for the later reports."""
        imports = self._imports
        self._begin()
        os.register_at_fork(after_in_child=lambda: call_safely(self._begin))
        EndWatcher(self._on_error, self._on_exit).install(imports)
        imports.after_import("multiprocessing.process", self._watch_children)
        imports.after_import("torch.distributed.distributed_c10d", self._watch_process_group)
        imports.after_import("torch.cuda", self._wait_for_gpu)
        imports.after_import("torch.xpu", self._wait_for_gpu)
        imports.after_import("jax", lambda _: self._watch_memory())

    def _begin(self) -> None:
        """Reports a new process, whether it was started or forked."""
        stack_dump.arm()
        self._parent = identity_of(os.getppid())
        self._sent_place = None
        self._memory = None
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

    def _wait_for_gpu(self, backend: "Any") -> None:
        """Has PyTorch call back when the job starts this back end, here or in a forked child."""
        backend._lazy_call(lambda: call_safely(self._on_gpu_start))

    def _on_gpu_start(self) -> None:
        self._watch_memory()
        if self._memory:
            self._memory.announce()

    def _watch_memory(self) -> None:
        test_process = self._test_process()
        if test_process and self._memory is None:
            from .child_memory import ChildMemoryReporter

            self._memory = ChildMemoryReporter(self._mailbox.inbox, test_process)
            self._memory.install(self._imports)

    def _watch_children(self, module: "Any") -> None:
        from .child_endings import ChildWatcher

        ChildWatcher(self._on_child_start, self._on_error).install(module.BaseProcess)

    def _on_child_start(self, process: "Any") -> None:
        target = getattr(process, "_target", None)
        if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
            ranks.note_spawned(int(process._args[1]))
            self._introduce()

    def _watch_process_group(self, c10d: "Any") -> None:
        """Learns the rank that `init_process_group` is given, which need not be in any variable."""
        set_default_group = c10d._update_default_pg

        def _update_default_pg(pg: "Any") -> None:
            set_default_group(pg)
            if pg is not None:
                call_safely(self._on_process_group, pg)

        c10d._update_default_pg = _update_default_pg

    def _on_process_group(self, group: "Any") -> None:
        ranks.note_process_group(int(group.rank()), int(group.size()))
        self._introduce()

    def _on_error(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # such as KeyboardInterrupt
            return
        self._introduce()
        with StandardLibraryFirst():
            from .last_error import send_last_error
        send_last_error(self._mailbox.inbox, error)

    def _on_exit(self) -> None:
        if self._memory:
            self._memory.before_exit()
        self._introduce()
