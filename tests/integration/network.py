"""A network namespace with only a loopback device. Its programs reach nothing else, nor are reached."""

import contextlib
import ctypes
import os
import subprocess

import psutil
import pytest

from tests.support.program import need_program
from tests.support.waiting import wait_for


class PrivateNetwork:
    def __init__(self):
        if os.geteuid() != 0:
            pytest.skip("a network namespace needs root")
        ip = need_program("ip")
        # With 127.0.0.1 alone, getaddrinfo tells Slurm that the machine has no IPv4.
        script = f"{ip} link set lo up && {ip} address add 127.0.0.2/8 dev lo && echo up && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen([need_program("unshare"), "--net", "sh", "-c", script], **pipes)
        assert self._holder.stdout.readline() == b"up\n"
        self.path = f"/proc/{self._holder.pid}/ns/net"
        self._name = os.readlink(self.path)
        assert self._name != os.readlink("/proc/self/ns/net")
        self.prefix = [need_program("nsenter"), f"--net={self.path}"]  # runs a command in the namespace

    @contextlib.contextmanager
    def entered(self):
        """Sockets that this thread makes meanwhile belong to the namespace."""
        set_namespace = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(self.path) as private:
            assert set_namespace(private.fileno(), 0) == 0
            try:
                yield
            finally:
                assert set_namespace(own.fileno(), 0) == 0

    def processes(self):
        """All that were started in the namespace and still run, daemons included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_inside = os.readlink(f"/proc/{process.pid}/ns/net") == self._name
                if is_inside and process.pid not in (self._holder.pid, os.getpid()):
                    found.append(process)
        return found

    def close(self):
        def has_killed_all():
            processes = self.processes()
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not processes

        wait_for(has_killed_all, "the end of the namespace's processes")
        self._holder.communicate()
