"""Learns the outcomes of unittest's tests from the calls to their result object."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, ContextManager, NamedTuple

# The methods of a result, and the word that pytest has for each outcome.
_OUTCOMES = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "failed",
    "addSubTest": "failed",  # if it comes with an error
    "addSkip": "skipped",
    "addExpectedFailure": "xfailed",
    "addUnexpectedSuccess": "failed",  # since it fails the run
}
_METHODS_WITH_ERRORS = ("addFailure", "addError", "addSubTest")  # their last argument is an `exc_info`


class ResultCall(NamedTuple):
    """One call to a result, such as `addFailure(test, exc_info)`."""

    test: object  # a test, or the stand-in for a class or module whose set-up or teardown went wrong
    outcome: str
    error: BaseException | None = None
    is_skipped_subtest: bool = False


class ResultWatch:
    """Passes on the outcomes that a result object is told.

    It wraps the object's own methods, because many result classes never call those of `TestResult`.
    """

    def __init__(
        self, result: object, on_call: Callable[[ResultCall], None], lock: ContextManager[Any]
    ) -> None:
        self.on_call = on_call  # whoever holds the lock may replace it
        self._lock = lock
        self._attributes = vars(result)
        names = [name for name in _OUTCOMES if hasattr(result, name)]
        # Methods that were set on the object itself, which the wrappers replace.
        self._overrides = {name: self._attributes[name] for name in names if name in self._attributes}
        self._wrappers = {name: self._wrap(name, getattr(result, name)) for name in names}
        self._attributes.update(self._wrappers)

    def stop(self) -> None:
        """Leaves the result as it was, so that its runner can pickle it or use it again."""
        for name in self._wrappers:
            self._attributes.pop(name, None)
        self._attributes.update(self._overrides)

    def _wrap(self, name: str, method: Callable[..., object]) -> Callable[..., object]:
        def wrapper(*args: object, **keywords: object) -> object:
            with suppress(Exception), self._lock:
                if call := _call_of(name, (*args, *keywords.values())):
                    self.on_call(call)
            return method(*args, **keywords)

        return wrapper


def _call_of(method_name: str, args: tuple[Any, ...]) -> ResultCall | None:
    """Describes a call to one of a result's methods. Returns None for a subtest that has passed."""
    test = args[0]
    if method_name == "addSkip" and hasattr(test, "test_case"):
        # A subtest was skipped. unittest then never calls addSuccess, so count its test as passed.
        return ResultCall(test.test_case, "passed", is_skipped_subtest=True)
    if method_name not in _METHODS_WITH_ERRORS:
        return ResultCall(test, _OUTCOMES[method_name])
    if args[-1] is None:
        return None
    _, error, _ = args[-1]
    return ResultCall(test, _OUTCOMES[method_name], error)
