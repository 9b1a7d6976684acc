"""The two system calls that make a copy of the server look like a process that the test has started."""

import ctypes
import os
import signal
import struct
import sys

MAX_MESSAGE_BYTES = 1 << 18

_SYS_CLONE = {"x86_64": 56, "aarch64": 220}
_CLONE_PARENT = 0x8000
_PR_SET_MM = 35
_PR_SET_MM_MAP = 14

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.sbrk.restype = ctypes.c_void_p
_libc.malloc.restype = ctypes.c_void_p


def can_make_copies():
    """Whether this machine has both calls. Sandboxes such as gVisor do not."""
    try:
        show_in_proc(sys.orig_argv, os.environ)
    except OSError:
        return False
    return os.uname().machine in _SYS_CLONE


def fork_sibling():
    """As `os.fork`, but the new process is a child of this one's parent."""
    flags = _CLONE_PARENT | signal.SIGCHLD
    ctypes.pythonapi.PyOS_BeforeFork()
    pid = _call(_libc.syscall, _SYS_CLONE[os.uname().machine], flags, 0, 0, 0, 0)
    if pid:
        ctypes.pythonapi.PyOS_AfterFork_Parent()
    else:
        ctypes.pythonapi.PyOS_AfterFork_Child()
    return pid


def show_in_proc(argv, env):
    """Sets this process's /proc/PID/cmdline and /proc/PID/environ."""
    with open("/proc/self/stat") as stat:
        fields = dict(enumerate(stat.read().rpartition(") ")[2].split(), 3))  # numbered as in proc(5)
    code = (int(fields[26]), int(fields[27]))
    data = (int(fields[45]), int(fields[46]))
    heap = (int(fields[47]), _libc.sbrk(0))
    stack = int(fields[28])
    arguments = _store(argv)
    variables = _store(f"{name}={value}" for name, value in env.items())
    unchanged = (0, 0, -1)  # the auxiliary vector, its size, and the executable
    memory_map = struct.pack("12QIi", *code, *data, *heap, stack, *arguments, *variables, *unchanged)
    buffer = ctypes.create_string_buffer(memory_map)
    _call(_libc.prctl, _PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(buffer), len(memory_map), 0)


def _store(texts):
    """Puts C strings into memory that is never freed, and returns where they begin and end."""
    content = b"".join(os.fsencode(text) + b"\0" for text in texts)
    address = _libc.malloc(len(content))
    ctypes.memmove(address, content, len(content))
    return address, address + len(content)


def _call(function, *numbers):
    result = function(*map(ctypes.c_ulong, numbers))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
