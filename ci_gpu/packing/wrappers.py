"""Declares a hook wrapper in one way for every release of pytest."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, Generator, TypeVar, cast

import pytest

if TYPE_CHECKING:
    from pluggy import Result

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Generator[None, Any, object]])


def outer_wrapper(function: _Wrapper) -> _Wrapper:
    """Marks a generator as the outermost wrapper of its hook: `hookimpl(wrapper=True, tryfirst=True)`.

    pytest 7 may come with a pluggy that has only the older `hookwrapper=True`.
    """
    if pytest.version_tuple[0] != 7:
        return pytest.hookimpl(wrapper=True, tryfirst=True)(function)
    return cast(_Wrapper, pytest.hookimpl(hookwrapper=True, tryfirst=True)(_in_old_style(function)))


def _in_old_style(function: _Wrapper) -> Callable[..., Generator[None, Result[object], None]]:
    """Adapts a wrapper that is sent the hook's result to a pluggy that sends an outcome object."""

    @wraps(function)
    def old_style(*arguments: object) -> Generator[None, Result[object], None]:
        steps = function(*arguments)
        next(steps)
        outcome = yield
        hook_error = outcome.excinfo[1] if outcome.excinfo else None
        try:
            if hook_error is None:
                steps.send(outcome.get_result())
            else:
                steps.throw(hook_error)
        except StopIteration as stop:
            outcome.force_result(stop.value)
        except BaseException as error:
            # The outcome already holds the hook's own error. Raising that error here too would skip the outer
            # wrappers, so raise only a new error.
            if error is not hook_error:
                raise

    # pluggy chooses the arguments by the signature, and its old releases do not follow `wraps`.
    vars(old_style)["__signature__"] = inspect.signature(function)
    return old_style
