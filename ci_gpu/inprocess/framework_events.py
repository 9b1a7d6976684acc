"""Follows what a process does with PyTorch or JAX. The start-up hook imports this once one is loaded."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Callable, Protocol

from . import ranks
from .imports import ImportWatcher, call_safely

if TYPE_CHECKING:
    from .child_endings import ChildProcess
    from .child_memory import ChildMemoryReporter


class _ProcessGroup(Protocol):
    """The part of `torch.distributed.ProcessGroup` that is read here."""

    def rank(self) -> int: ...

    def size(self) -> int: ...


class FrameworkEvents:
    """Learns the process's rank, and has its memory reported if a test has started the process."""

    def __init__(
        self,
        inbox: str,
        imports: ImportWatcher,
        find_test_process: Callable[[], str | None],
        on_new_rank: Callable[[], None],
    ) -> None:
        self._inbox = inbox
        self._imports = imports
        self._find_test_process = find_test_process
        self._on_new_rank = on_new_rank
        self.memory: ChildMemoryReporter | None = None

    def install(self) -> None:
        """Arranges to hear of each event."""
        self._imports.after_import("torch.distributed.distributed_c10d", self._watch_process_group)
        self._imports.after_import("torch.cuda", self._wait_for_gpu)
        self._imports.after_import("torch.xpu", self._wait_for_gpu)
        self._imports.after_import("jax", lambda _: self._watch_memory())

    def on_child_start(self, process: ChildProcess) -> None:
        """Takes the number of a child of `torch.multiprocessing.spawn` from its `Process`."""
        target = getattr(process, "_target", None)
        if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
            ranks.note_spawned(int(process._args[1]))
            self._on_new_rank()

    def _wait_for_gpu(self, backend: ModuleType) -> None:
        """Has PyTorch call back when the job starts this back end, here or in a forked child."""
        backend._lazy_call(lambda: call_safely(self._on_gpu_start))

    def _on_gpu_start(self) -> None:
        self._watch_memory()
        if self.memory:
            self.memory.announce()

    def _watch_memory(self) -> None:
        test_process = self._find_test_process()
        if test_process and self.memory is None:
            from .child_memory import ChildMemoryReporter

            self.memory = ChildMemoryReporter(self._inbox, test_process)
            self.memory.install(self._imports)

    def _watch_process_group(self, c10d: ModuleType) -> None:
        """Learns the rank that `init_process_group` is given, which need not be in any variable."""
        set_default_group = c10d._update_default_pg

        def _update_default_pg(pg: _ProcessGroup | None) -> None:
            set_default_group(pg)
            if pg is not None:
                call_safely(self._on_process_group, pg)

        vars(c10d)["_update_default_pg"] = _update_default_pg

    def _on_process_group(self, group: _ProcessGroup) -> None:
        ranks.note_process_group(int(group.rank()), int(group.size()))
        self._on_new_rank()
