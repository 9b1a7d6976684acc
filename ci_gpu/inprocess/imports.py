"""Calls a function once the job has imported a module, so that ci-gpu never has to import it."""

import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than the whole start-up hook.
if TYPE_CHECKING:
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Callable, Sequence

    _Callback = Callable[[ModuleType], None]


class ImportWatcher:
    """An entry of `sys.meta_path` that finds nothing itself, but learns when a module's code has run."""

    def __init__(self) -> None:
        self._callbacks: dict[str, list[_Callback]] = {}
        self._being_found: set[str] = set()
        sys.meta_path.insert(0, self)

    def after_import(self, name: str, callback: "_Callback") -> None:
        """Calls `callback` with the module after each import of it, and now if it is loaded already.

        An exception in the callback is dropped.
        """
        self._callbacks.setdefault(name, []).append(callback)
        if name in sys.modules:
            call_safely(callback, sys.modules[name])

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """For a watched module, returns what the other finders find, with a loader that reports back."""
        if name not in self._callbacks or name in self._being_found:
            return None
        self._being_found.add(name)  # Another finder may likewise ask all the others.
        try:
            spec = _first_spec(name, path, target)
        finally:
            self._being_found.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ReportingLoader(spec, self._callbacks[name])  # type: ignore[assignment]
        return spec

    def invalidate_caches(self) -> None:
        """Does nothing. Some programs call this method on every finder."""


class _ReportingLoader:
    """Stands in for a module's loader until the module runs, and then calls the callbacks."""

    def __init__(self, spec: "ModuleSpec", callbacks: "list[_Callback]") -> None:
        self._spec = spec
        self._loader: Loader = spec.loader  # type: ignore[assignment]
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in tuple(self._callbacks):  # One that is added meanwhile is called as it is added.
            call_safely(callback, module)


def call_safely(function: "Callable[..., object]", *args: object) -> None:
    """Calls a function of ci-gpu from inside the job, which must never see its exception."""
    try:
        function(*args)
    except Exception:
        return


def _first_spec(name: str, path: "Sequence[str] | None", target: "ModuleType | None") -> "ModuleSpec | None":
    for finder in list(sys.meta_path):
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None
