"""Asks a server for a copy of itself."""

import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.support.warm_start.kernel import MAX_MESSAGE_BYTES

_ROOT = str(Path(__file__).resolve().parents[3])
_SERVER_VARIABLES = {"LANG": "C.UTF-8"}
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ")  # by Python or by the C library
_STREAMS = ("stdin", "stdout", "stderr")


def can_start_warm(env, options):
    """Whether a copy would behave as a new Python does, given these variables and options of Popen."""
    read_at_start = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
    read_at_start.pop("LD_LIBRARY_PATH", None)  # a copy searches it by itself
    if read_at_start.get("PYTHONPATH") == _ROOT:  # which is on every path already
        del read_at_start["PYTHONPATH"]
    return (
        read_at_start == _SERVER_VARIABLES
        and options.keys() <= {*_STREAMS, "cwd", "text", "errors", "start_new_session"}
        and all(options[stream] in (subprocess.PIPE, subprocess.DEVNULL) for stream in _STREAMS)
        and command_server() is not None
    )


def is_warm_pytest(argv, env):
    """Whether a command is this Python's pytest, in a test that lets that be a copy."""
    return "WARM_PYTEST" in env and list(argv[:3]) == [sys.executable, "-m", "pytest"]


@cache
def command_server():
    """The connection to this process's server, which ends with it. None if the kernel cannot make copies."""
    connection, servers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with servers_end:
        command = [sys.executable, "-m", "tests.support.warm_start.server"]
        as_stdin = (os.POSIX_SPAWN_DUP2, servers_end.fileno(), 0)
        os.posix_spawn(sys.executable, command, _SERVER_VARIABLES, file_actions=[as_stdin])
    answer = connection.recv(MAX_MESSAGE_BYTES)
    assert answer, "the server of warm starts has failed: see its stderr"
    return connection if answer == b"ready" else None


class WarmProcess(subprocess.Popen):
    """A Python that the server at the other end of a connection has made."""

    def __init__(self, server, command, **options):
        self._server = server
        self._leads_session = options.get("start_new_session", False)
        super().__init__(command, **options)

    def _execute_child(self, args, _path, _preexec, _close, _passed, cwd, env, _info, _flags, _shell, *rest):
        """Replaces the one step of Popen that makes the process."""
        pipe_ends = rest[:6]
        stdin, _, _, stdout, _, stderr = pipe_ends
        streams = [own if end == -1 else end for own, end in enumerate((stdin, stdout, stderr))]
        request = {"argv": args, "env": env or dict(os.environ), "cwd": os.path.abspath(cwd or ".")}
        request["leads_session"] = self._leads_session
        socket.send_fds(self._server, [json.dumps(request).encode()], streams)
        self.pid = int(self._server.recv(MAX_MESSAGE_BYTES))
        self._child_created = True
        self._close_pipe_fds(*pipe_ends)
