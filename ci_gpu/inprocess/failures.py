"""Recognizes exceptions by the table of known errors. It returns a kind and numbers, but never a text."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from subprocess import CalledProcessError
from typing import Callable, Iterator

from .endings import CRASH_SIGNALS
from .error_evidence import evidence_for
from .known_errors import BROKEN_TRANSFER, DOWNLOAD_FUNCTION, DOWNLOAD_URL, Fields, match, precedence
from .mailbox import read_bytes
from .printed_errors import find_errors
from .real import calls
from .symptoms import SYMPTOMS, from_exit_status

_MAX_TEXT_CHARACTERS = 200_000  # only the end of a longer text is searched
_MAX_GROUP_MEMBERS = 20  # the most errors that are taken from one exception group
_MAX_CHAINED_ERRORS = 40  # the search stops once it has queued this many errors
# When an `except` block raises one of these, that is a bug in the handler. The new error does not wrap the
# error that was caught, so its context is ignored.
_PROGRAMMING_ERRORS = (ArithmeticError, AttributeError, ImportError, LookupError, TypeError)

# The patterns are compiled at import time, since a test may mock `re`.
_DOWNLOAD_URL = re.compile(DOWNLOAD_URL)
_DOWNLOAD_FUNCTION = re.compile(DOWNLOAD_FUNCTION)
_BROKEN_TRANSFER = re.compile(BROKEN_TRANSFER)
# vLLM's engine and CUDA kernels print the real cause of these errors.
_HAS_PRINTED_CAUSE = re.compile("Engine core initialization failed|CUBLAS_STATUS_ALLOC_FAILED")


def describe_error(error: BaseException, output: Callable[[], str] = str) -> Fields:
    """The fields of the `Failure` record for any error. `output` returns what the failed test printed."""
    return recognize(error, output) or _crash_of_server(error) or {"failure": "unrecognized"}


def _crash_of_server(error: BaseException) -> Fields | None:
    """For a lost connection, the crash of a child process that nobody has waited for yet."""
    if not any(isinstance(chained, (ConnectionError, EOFError)) for chained in _chain(error)):
        return None
    with suppress(OSError):
        # WNOWAIT leaves the child's status for the job to collect.
        child = calls.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if child and child.si_code != os.CLD_EXITED and child.si_status in CRASH_SIGNALS:
            return {"failure": "signal", "signal": child.si_status}
    return None


def recognize(
    error: BaseException, output: Callable[[], str] = str, *, sees_past_fallbacks: bool = False
) -> Fields | None:
    """The fields of the `Failure` record for a known error, or None for any other error.

    The result has `rank` only if the error is that of another rank, such as a child of `mp.spawn`. With
    `sees_past_fallbacks`, an error that was caught counts too if the work done in its place has failed.
    """
    errors = list(_chain(error, sees_past_fallbacks=sees_past_fallbacks))
    candidates = [fields for chained in errors for fields in _recognize_one(chained)]
    has_printed_cause = any(_HAS_PRINTED_CAUSE.search(_text(chained)) for chained in errors)
    if has_printed_cause or all(fields["failure"] in SYMPTOMS for fields in candidates):
        printed = find_errors(output()[-_MAX_TEXT_CHARACTERS:])
        candidates += [fields for fields in printed if has_printed_cause or "may_be_caught" not in fields]
    if not candidates:
        return None
    fields = min(candidates, key=precedence)
    fields.pop("may_be_caught", None)  # the error did end in a failure
    return {**fields, **evidence_for(fields["failure"], getattr(error, "filename", None))}


def _recognize_one(error: BaseException) -> list[Fields]:
    """The known errors that one exception stands for, leaving aside its causes."""
    if isinstance(error, CalledProcessError):
        status = from_exit_status(error.returncode) or {"failure": "child_failed"}
        return [*find_errors(_output_of(error)), status]
    text = _text(error)
    # Such a text quotes another process's traceback or summary, with its source code and assertions.
    if "Traceback (most recent call last)" in text or "Root Cause (first observed" in text:
        return _with_rank_of_child(find_errors(text), error)
    if fields := _failed_download(error) or match(text):
        if "error: out of memory" in text and _was_pinning(error):
            fields["failure"] = "host_out_of_memory"
        return _with_rank_of_child([fields], error)
    return [{"failure": "host_out_of_memory"}] if isinstance(error, MemoryError) else []


def _with_rank_of_child(errors: list[Fields], error: BaseException) -> list[Fields]:
    """Adds the rank that an exception of `torch.multiprocessing` names."""
    rank = getattr(error, "error_index", None)
    return [{**fields, "rank": rank} for fields in errors] if isinstance(rank, int) else errors


def _failed_download(error: BaseException) -> Fields | None:
    """Recognizes the errors of urllib, requests and httpx, whose texts may lack the address."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, OSError):
        status = getattr(error, "code", status)
    is_refused = isinstance(status, int) and status >= 400
    if not is_refused and not _BROKEN_TRANSFER.search(_text(error)):
        return None
    if not _was_downloading(error):
        return None
    return {"failure": "download", "http_status": status} if is_refused else {"failure": "download"}


def _was_downloading(error: BaseException) -> bool:
    request = vars(error).get("request")  # httpx's property of that name may raise
    url = getattr(request, "url", "") if request else getattr(error, "url", "")
    if _DOWNLOAD_URL.match(str(url)):
        return True
    traceback = error.__traceback__
    while traceback:
        if _DOWNLOAD_FUNCTION.fullmatch(traceback.tb_frame.f_code.co_name):
            return True
        traceback = traceback.tb_next
    return False


def _chain(error: BaseException, *, sees_past_fallbacks: bool = False) -> Iterator[BaseException]:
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


def _text(error: BaseException) -> str:
    """An error's class and the end of its message."""
    return f"{type(error).__name__}: {str(error)[-_MAX_TEXT_CHARACTERS:]}"


def _output_of(error: CalledProcessError) -> str:
    """The end of what a failed subprocess printed."""
    output = (error.stderr or error.output or "")[-_MAX_TEXT_CHARACTERS:]
    return output.decode(errors="replace") if isinstance(output, bytes) else output


def _was_pinning(error: BaseException) -> bool:
    """Whether the error came from allocating pinned memory.

    Pinned memory is host memory, although the message reads like a device's out-of-memory error.
    """
    return "pin_memory" in _innermost_code(error) or "pin memory" in str(error)


def _innermost_code(error: BaseException) -> str:
    """Returns the name of the function that raised the error, and the source line that raised it."""
    traceback = error.__traceback__
    if traceback is None:
        return ""
    while traceback.tb_next:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    with suppress(OSError, IndexError):
        line = read_bytes(code.co_filename).splitlines()[traceback.tb_lineno - 1]
        return f"{code.co_name} {line!r}"
    return code.co_name
