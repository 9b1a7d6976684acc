"""Recognizes exceptions by the table of known errors. It returns a kind and numbers, but never a text."""

from __future__ import annotations

import re
from contextlib import suppress
from opcode import opmap
from subprocess import CalledProcessError
from typing import Callable

from .error_chain import chain_of
from .error_evidence import evidence_for
from .failed_children import failed_children, survived_pids
from .known_errors import (
    BROKEN_TRANSFER,
    DOWNLOAD_FUNCTION,
    DOWNLOAD_URL,
    Fields,
    fields_of,
    locate,
    precedence,
)
from .mailbox import read_bytes
from .other_processes import has_child, is_about_other_process, is_check_of_process, unnoticed_failure
from .printed_errors import find_errors
from .quotations import is_quotation, is_worded_like_framework, speaks_of_expectation
from .symptoms import SYMPTOMS, from_exit_status

_MAX_TEXT_CHARACTERS = 200_000  # only the end of a longer text is searched

# The patterns are compiled at import time, since a test may mock `re`.
_DOWNLOAD_URL = re.compile(DOWNLOAD_URL)
_DOWNLOAD_FUNCTION = re.compile(DOWNLOAD_FUNCTION)
_BROKEN_TRANSFER = re.compile(BROKEN_TRANSFER)
# vLLM's engine and CUDA kernels print the real cause of these errors.
_HAS_PRINTED_CAUSE = re.compile("Engine core initialization failed|CUBLAS_STATUS_ALLOC_FAILED")
_FAILED_GPU_CALL = re.compile("(?:CUDA|HIP|cuDNN) error: ")  # A faulty kernel may have printed why.
_NCCL_ERROR = re.compile("NCCL error|unhandled cuda error")  # Its cause is on a later line.
_LIBRARY_FILE = re.compile(r"/(?:site|dist)-packages/|/lib/python3[\d.]*/")
_RAISE_OPCODE = opmap["RAISE_VARARGS"]


def describe_error(error: BaseException, output: Callable[[], str] = str) -> Fields:
    """The fields of the `Failure` record for any error. `output` returns what the failed test printed."""
    fields = recognize(error, output) or _crash_of_server(error) or {"failure": "unrecognized"}
    if _blames_other_process(error):
        fields["is_about_other_process"] = True
    is_check = _is_check(error)
    if is_check and unnoticed_failure() is None:
        fields["is_check_of_process"] = True
        if failed_children and failed_children[-1].is_command:
            fields["checked_pid"] = failed_children[-1].pid
    fields["survived_pids"] = survived_pids(is_check=is_check)
    return fields


def _is_check(error: BaseException) -> bool:
    return any(map(is_check_of_process, [error, *chain_of(error)]))


def _blames_other_process(error: BaseException) -> bool:
    return unnoticed_failure() is not None or any(map(is_about_other_process, [error, *chain_of(error)]))


def _crash_of_server(error: BaseException) -> Fields | None:
    """For a lost connection, the crash of a child process that nobody has waited for yet."""
    if not any(isinstance(chained, (ConnectionError, EOFError)) for chained in chain_of(error)):
        return None
    exit_code = unnoticed_failure()
    if exit_code is None or exit_code > 0:
        return None
    return {"failure": "signal", "signal": -exit_code, "is_guess": True}


def recognize(
    error: BaseException, output: Callable[[], str] = str, *, includes_doubtful: bool = False
) -> Fields | None:
    """The fields of the `Failure` record for a known error, or None for any other error.

    The result has `rank` only if the error is that of another rank, such as a child of `mp.spawn`. With
    `includes_doubtful`, an error counts too if it was caught and the work done in its place has failed, or if
    the exception only quotes it.
    """
    errors = list(chain_of(error, sees_past_fallbacks=includes_doubtful))
    candidates = [fields for chained in errors for fields in _recognize_one(chained)]
    if includes_doubtful:
        candidates += [fields for chained in errors for fields in _mentioned(chained)]
    if any(_HAS_PRINTED_CAUSE.search(_text(chained)) for chained in errors):
        candidates += _printed(error, output)
    elif all(fields["failure"] in SYMPTOMS for fields in candidates):
        candidates += _printed_causes(error, output, is_symptom=bool(candidates))
    if not candidates:
        return None
    fields = min(candidates, key=precedence)
    fields.pop("may_be_caught", None)  # the error did end in a failure
    return {**fields, **evidence_for(fields["failure"], getattr(error, "filename", None))}


def _printed(error: BaseException, output: Callable[[], str]) -> list[Fields]:
    return find_errors(output()[-_MAX_TEXT_CHARACTERS:], has_victim=_blames_other_process(error))


def _printed_causes(error: BaseException, output: Callable[[], str], *, is_symptom: bool) -> list[Fields]:
    """The errors in a test's output that its exception can be the effect of.

    The output does not say which process has printed an error. So it counts only if that can have been a
    process which the test has not gone past.
    """
    if not is_symptom and any(_FAILED_GPU_CALL.match(str(chained)) for chained in chain_of(error)):
        return _certain(_printed(error, output))
    if not is_symptom and not _blames_other_process(error):
        return []
    is_check = _is_check(error)
    has_survived = bool(survived_pids(is_check=is_check))
    if (is_check or is_symptom) and not has_survived:
        return _certain(_printed(error, output))
    may_have_server = has_child() or bool(failed_children)
    if unnoticed_failure() or (may_have_server and not has_survived):
        return [{**fields, "is_guess": True} for fields in _certain(_printed(error, output))]
    return []


def _certain(printed: list[Fields]) -> list[Fields]:
    return [fields for fields in printed if "may_be_caught" not in fields]


def _mentioned(error: BaseException) -> list[Fields]:
    """The known error whose words an exception has, whether or not it stands for that error."""
    text = _output_of(error) if isinstance(error, CalledProcessError) else _text(error)
    located = locate(text)
    return [fields_of(located[0], text)] if located and not _was_pinning(error) else []


def _recognize_one(error: BaseException) -> list[Fields]:
    """The known errors that one exception stands for, leaving aside its causes."""
    if isinstance(error, CalledProcessError):
        status = from_exit_status(error.returncode) or {"failure": "child_failed"}
        return [*_certain(find_errors(_output_of(error), has_failed=True)), status]
    if fields := _failed_download(error):
        return _with_rank_of_child([fields], error)
    if errors := _in_message(error):
        return _with_rank_of_child(errors, error)
    return [{"failure": "host_out_of_memory"}] if isinstance(error, MemoryError) else []


def _in_message(error: BaseException) -> list[Fields]:
    """The known errors that an exception's message reports, and does not merely speak of."""
    text = _text(error)
    first_line, _, later_lines = text.partition("\n")
    if later_lines and speaks_of_expectation(first_line) and not locate(first_line):
        return []
    is_jobs_own = _is_raised_by_job(error)
    # Such a text quotes another process's traceback or summary, with its source code and assertions.
    if "Traceback (most recent call last)" in text or "Root Cause (first observed" in text:
        is_passed_on_whole = str(error).lstrip().startswith("Traceback")
        is_report = not is_jobs_own or is_passed_on_whole or is_about_other_process(error)
        message = text.partition(": ")[2] if not locate(first_line) else text
        return _certain(find_errors(message, is_report=is_report)) if is_report else []
    located = locate(text)
    if located is None:
        return []
    kind, position = located
    line_start = text.rfind("\n", 0, position) + 1
    line = text[line_start:].partition("\n")[0]
    if is_quotation(line, position - line_start):
        return []
    if is_jobs_own and not is_worded_like_framework(line, position - line_start):
        return []
    if is_jobs_own and line_start and not _passes_on_output(error, first_line, later_lines):
        return []
    if "error: out of memory" in text and _was_pinning(error):
        kind = "host_out_of_memory"
    return [fields_of(kind, text)]


def _passes_on_output(error: BaseException, first_line: str, later_lines: str) -> bool:
    """Whether a message reports a failure, and goes on with output that ends on a known error."""
    if locate(first_line) or _NCCL_ERROR.search(first_line):
        return True
    return is_about_other_process(error) and bool(_certain(find_errors(later_lines, has_failed=True)))


def _is_raised_by_job(error: BaseException) -> bool:
    """Whether a `raise` outside any installed library made the error, so that its words are the job's own."""
    traceback = error.__traceback__
    if traceback is None:
        return False
    while traceback.tb_next:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    return code.co_code[traceback.tb_lasti] == _RAISE_OPCODE and not _LIBRARY_FILE.search(code.co_filename)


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
    is_broken = _BROKEN_TRANSFER.search(_text(error)) is not None
    if not is_refused and (not is_broken or isinstance(error, (LookupError, ValueError))):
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
