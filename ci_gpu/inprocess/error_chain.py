"""Lists the exceptions that have led to an exception."""

from __future__ import annotations

from typing import Iterator

_MAX_GROUP_MEMBERS = 20  # the most errors that are taken from one exception group
_MAX_CHAINED_ERRORS = 40  # the search stops once it has queued this many errors
# When an `except` block raises one of these, that is a bug in the handler. The new error does not wrap the
# error that was caught, so its context is ignored.
_PROGRAMMING_ERRORS = (ArithmeticError, AttributeError, ImportError, LookupError, TypeError)


def chain_of(error: BaseException, *, sees_past_fallbacks: bool = False) -> Iterator[BaseException]:
    """Yields the error, its causes, and the members of any exception group among them.

    A failed assertion is skipped, and so are its causes, because the test may have provoked such an error on
    purpose in order to check it.
    """
    queue = [error]
    for current in queue:
        if len(queue) >= _MAX_CHAINED_ERRORS:
            return
        if isinstance(current, AssertionError):
            continue
        if isinstance(current, Exception):  # This skips `pytest.fail`, whose text the test wrote.
            yield current
        members = getattr(current, "exceptions", ())
        if isinstance(members, tuple):
            queue += members[:_MAX_GROUP_MEMBERS]
        if (cause := _cause(current, sees_past_fallbacks)) is not None:
            queue.append(cause)


def _cause(error: BaseException, sees_past_fallbacks: bool) -> BaseException | None:
    """Returns the error that led to this error, or None if there is none."""
    if error.__cause__ is not None:
        return error.__cause__
    if error.__suppress_context__ or isinstance(error, _PROGRAMMING_ERRORS):
        return None
    if _is_from_fallback(error) and not sees_past_fallbacks:
        return None
    return error.__context__


def _is_from_fallback(error: BaseException) -> bool:
    """Whether a handler caught the error's context and went on to other work, which raised the error.

    A handler that only wraps what it caught raises the new error itself, or calls `pytest.fail`.
    """
    if not isinstance(error, Exception):
        return False
    caught_at = getattr(error.__context__, "__traceback__", None)
    if caught_at is None:
        return False
    traceback = error.__traceback__
    while traceback and traceback.tb_frame is not caught_at.tb_frame:
        traceback = traceback.tb_next
    if traceback is None or traceback.tb_next is None:
        return False
    return traceback.tb_next.tb_frame.f_code.co_name not in ("__exit__", "__aexit__")
