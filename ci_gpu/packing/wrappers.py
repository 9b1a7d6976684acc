"""Declares a hook wrapper in one way for every release of pytest."""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable, Generator, TypeVar, cast

import pytest

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Generator[None, Any, Any]])


def outer_wrapper(function: _Wrapper) -> _Wrapper:
    """Like `hookimpl(wrapper=True, tryfirst=True)`, which pytest 7 may lack."""
    if pytest.version_tuple[0] != 7:
        return pytest.hookimpl(wrapper=True, tryfirst=True)(function)

    @wraps(function)
    def old_style(*arguments: object) -> Generator[None, Any, None]:
        steps = function(*arguments)
        next(steps)
        outcome = yield
        try:
            if outcome.excinfo:
                steps.throw(outcome.excinfo[1])
            else:
                steps.send(outcome.get_result())
        except StopIteration as stop:
            outcome.force_result(stop.value)

    return cast(_Wrapper, pytest.hookimpl(hookwrapper=True, tryfirst=True)(old_style))
