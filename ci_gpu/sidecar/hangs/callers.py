"""Tells whether a thread's system call was made by Python itself, which repeats a call that a signal cuts.

Any other native code may take the call's EINTR for a failure, or a shortened sleep for a whole one.
"""

import os
import re

from ci_gpu.system import procfs

# The interpreter, its own extensions, the C library, and the libraries of the standard ones that never wait.
# `ctypes` is left out, since it calls any function of the C library.
_PYTHONS_OWN_CODE = re.compile(
    rb"""/(lib)?python[^/]*$
    | /lib-dynload/(?!_ctypes)[^/]*$
    | /(ld|lib(c|m|dl|rt|util|pthread|z|bz2|lzma|expat|uuid|ssl|crypto))[-.][^/]*$
    | \[v(dso|syscall)\]$""",
    re.VERBOSE,
)
# The C library's frames for a wait take less than half of this, so the caller's address lies within it.
_STACK_TOP_BYTES = 512


def is_called_by_python(pid: int, tid: int) -> bool:
    """Whether a sleeping thread's call is known to be Python's own.

    It is if the process has no other native code, or if no address in such code is near the top of the
    thread's stack. The stack can be read only where ptrace would be allowed.
    """
    maps = procfs.read(pid, "maps")
    if not maps:
        return False
    other_code = _other_code(maps)
    if not other_code:
        return True
    words = _top_of_stack(pid, tid)
    if words is None:
        return False
    return not any(word in addresses for word in words for addresses in other_code)


def _other_code(maps: bytes) -> list[range]:
    """The addresses of all code that is not Python's own."""
    other_code = []
    for line in maps.splitlines():
        addresses, permissions, _ = line.split(b" ", 2)
        if b"x" in permissions and not _PYTHONS_OWN_CODE.search(line):
            start, end = addresses.split(b"-")
            other_code.append(range(int(start, 16), int(end, 16)))
    return other_code


def _top_of_stack(pid: int, tid: int) -> list[int] | None:
    """The newest words of a sleeping thread's stack. None if the thread runs, or if ptrace is refused."""
    call = procfs.read_page(f"/proc/{pid}/task/{tid}/syscall").split()
    try:
        stack_pointer = int(call[-2], 16)
        memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        try:
            top = os.pread(memory, _STACK_TOP_BYTES, stack_pointer)
        finally:
            os.close(memory)
    except (IndexError, ValueError, OverflowError, OSError):
        return None
    return memoryview(top).cast("Q").tolist() if len(top) == _STACK_TOP_BYTES else None
