"""Makes copies of this process, and turns a copy into the Python that a command line would have started."""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading

from tests.support.warm_start import kernel

_INSTALLED_PATH = sys.path[1:]
_real_dlopen = ctypes._dlopen


def serve(connection):
    """Makes a copy for each request, until the client is gone. Returns only in a copy, with its `argv`."""
    while True:
        request, streams, _, _ = socket.recv_fds(connection, kernel.MAX_MESSAGE_BYTES, 3)
        if not request:
            os._exit(0)
        if kernel.fork_sibling() == 0:
            return _answer(connection, streams, **json.loads(request))
        for descriptor in streams:
            os.close(descriptor)


def _answer(connection, streams, argv, env, cwd, leads_session):
    """Does what Popen does in a new process. Like Popen, the client waits until that is done."""
    with connection:
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
            os.close(descriptor)
        os.chdir(cwd)
        if leads_session:
            os.setsid()
        take_identity(argv, env)
        connection.send(b"%d" % os.getpid())
    return argv


def take_identity(argv, env):
    """Gives this process a command line and variables, as `exec` would."""
    env = dict(env)  # it may be os.environ
    kernel.show_in_proc(argv, env)
    os.environ.clear()
    os.environ.update(env)


def drop_what_exec_drops():
    """Drops the handlers of signals, and closes the descriptors that are not inheritable, lowest first."""
    gc.freeze()  # or a collection could close a descriptor whose number has been used again
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            if not os.get_inheritable(descriptor):
                os.close(descriptor)


def run_python(argv):
    """Runs a command line of the form `python FLAGS -c CODE ...` or `python -m MODULE ...`, and exits."""
    status = 0
    try:
        _start_as_python_does(is_isolated="-I" in argv[:2])
        if argv[1] == "-m":
            sys.argv = argv[2:]
            runpy.run_module(argv[2], run_name="__main__", alter_sys=True)
        else:
            code, *arguments = argv[argv.index("-c") + 1 :]
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    finally:
        _exit_as_python_does(status)


def _start_as_python_does(is_isolated):
    atexit._clear()
    gc.enable()
    ctypes._dlopen = _dlopen_on_own_path
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdin = sys.__stdin__ = os.fdopen(0, errors="surrogateescape", closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", errors="surrogateescape", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if is_isolated:
        return
    jobs_folders = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    sys.path[:] = dict.fromkeys([*jobs_folders, *_INSTALLED_PATH])
    sys.modules.pop("sitecustomize", None)
    with contextlib.suppress(ImportError):
        import sitecustomize  # noqa: F401
    sys.path.insert(0, os.getcwd())


def _dlopen_on_own_path(name, mode):
    """Searches this process's LD_LIBRARY_PATH. The loader has read only the server's, which is empty."""
    if name and "/" not in name:
        for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
            if os.path.exists(f"{folder}/{name}"):
                return _real_dlopen(f"{folder}/{name}", mode)
    return _real_dlopen(name, mode)


def _exit_as_python_does(status):
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0 if status is None else status)
