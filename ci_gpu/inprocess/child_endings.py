"""Learns the exception that ends a child of `multiprocessing`, which catches and prints it by itself."""

from .imports import call_safely

TYPE_CHECKING = False  # Importing `typing` would take longer than `multiprocessing` itself.
if TYPE_CHECKING:
    from typing import Callable, Generator, Protocol

    class ChildProcess(Protocol):
        """The parts of `multiprocessing.Process` that the hook uses."""

        run: Callable[[], object]
        _bootstrap: Callable[..., object]
        _args: tuple[int, ...]


class ChildWatcher:
    """Watches `Process.run` in each child, whether it was forked, spawned or made by a fork server."""

    def __init__(
        self, on_start: "Callable[[ChildProcess], None]", on_error: "Callable[[BaseException], None]"
    ) -> None:
        """`on_start` gets the `Process`. Both functions are called in the child."""
        self._on_start = on_start
        self._on_error = on_error

    def install(self, process_class: "type[ChildProcess]") -> None:
        """Wraps the method of `BaseProcess` with which every child begins."""
        bootstrap = process_class._bootstrap

        def _bootstrap(process: "ChildProcess", *args: object, **kwargs: object) -> object:
            call_safely(self._on_start, process)
            call_safely(self._watch_run, process)
            return bootstrap(process, *args, **kwargs)

        process_class._bootstrap = _bootstrap

    def _watch_run(self, process: "ChildProcess") -> None:
        # A wrapper that raised the exception again would add itself to the traceback that the child prints.
        # A closed generator's `throw` raises without a frame, so `run` becomes `throw(outcome(process))`.
        closed: Generator[None, None, None] = (None for _ in ())
        closed.close()
        outcomes = map(self._outcome_of_run, [process], [process.run])
        process.run = map(closed.throw, outcomes).__next__

    def _outcome_of_run(self, process: "ChildProcess", run: "Callable[[], object]") -> BaseException:
        """Runs a child's work, and returns the exception with which the child is to end."""
        del process.run
        try:
            run()
        except BaseException as error:
            call_safely(self._report_error, error)
            return error.with_traceback(error.__traceback__.tb_next)  # type: ignore[union-attr]
        return SystemExit(0)

    def _report_error(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            self._on_error(error)
        elif error.code and error.__context__:  # as in `torch.multiprocessing.spawn`
            self._on_error(error.__context__)
