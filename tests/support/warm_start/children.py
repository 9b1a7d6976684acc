"""Stand-ins for the calls with which a command's copy starts other Pythons. They make those copies too."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading

from tests.support.warm_start.client import WarmProcess, is_warm_pytest
from tests.support.warm_start.copies import drop_what_exec_drops, run_python, serve, take_identity

_ABOVE_ALL_DESCRIPTORS = 200

_real_posix_spawn = os.posix_spawn
_real_execvpe = os.execvpe
_RealPopen = subprocess.Popen


def install():
    os.posix_spawn = _posix_spawn
    os.execvpe = _execvpe


def _posix_spawn(path, argv, env, **options):
    """Forks a sidecar or a probe. Any other program is spawned as usual."""
    is_ci_gpus_own = argv[1:4] == ["-I", "-S", "-c"] and argv[5].startswith("ci_gpu.")
    if not is_ci_gpus_own or _has_working_thread():
        return _real_posix_spawn(path, argv, env, **options)
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        os.read(reader, 1)  # until the copy has closed its end, which it does last
        os.close(reader)
        return pid
    try:
        fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, _ABOVE_ALL_DESCRIPTORS)
        _take_spawn_options(**options)
        take_identity(argv, env)
        drop_what_exec_drops()
        run_python(argv)
    finally:
        os._exit(127)


def _has_working_thread():
    """Whether another thread could hold a lock, which a fork would never get. The watchdog only waits."""
    others = set(threading.enumerate()) - {threading.main_thread()}
    return any("_watchdog" not in thread.name for thread in others)


def _take_spawn_options(file_actions, setsid, setsigmask, setsigdef):
    if setsid:
        os.setsid()
    for number in setsigdef:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, setsigmask)
    for kind, *arguments in file_actions:
        if kind == os.POSIX_SPAWN_OPEN:
            target, *opening = arguments
            os.dup2(os.open(*opening), target)
        else:
            assert kind == os.POSIX_SPAWN_DUP2
            os.dup2(*arguments)


def _execvpe(path, argv, env):
    """Turns this process into the job's pytest, if the test allows that."""
    if is_warm_pytest(argv, env):
        become_pytest(argv, env)
    _real_execvpe(path, argv, env)


def become_pytest(argv, env):
    """Runs pytest in this process, as if ci-gpu had never been imported, and exits."""
    os.posix_spawn = _real_posix_spawn
    os.execvpe = _real_execvpe
    take_identity(argv, env)
    drop_what_exec_drops()
    for name in list(sys.modules):
        if name.partition(".")[0] in ("ci_gpu", "tests"):
            del sys.modules[name]
    if any(argument.startswith("-n") for argument in argv):
        _start_server_of_workers()
    run_python(argv)


def _start_server_of_workers():
    """Keeps a copy of this process from before pytest has run in it, from which xdist's workers are made."""
    connection, servers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        connection.close()
        run_python(serve(servers_end))
    servers_end.close()

    class Popen(_RealPopen):
        def __new__(cls, command, *arguments, **options):
            if list(command[:3]) == [sys.executable, "-u", "-c"]:
                return WarmProcess(connection, command, **options)
            return _RealPopen(command, *arguments, **options)

    subprocess.Popen = Popen
