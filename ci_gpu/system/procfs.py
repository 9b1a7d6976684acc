"""Reads process information from /proc. psutil is avoided: it would add 10% to the sidecar's memory."""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

NS_PER_TICK = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC
_PROCESS_CPU_CLOCK = 2  # the kernel's CPUCLOCK_SCHED
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_PAGE_BYTES = 4096
_MAX_NUMBER_CHARACTERS = 40  # The most text that `number` examines after a key, including spaces.

# Positions in /proc/PID/stat, counted from the first field after the name.
_STATE = 0
_PARENT_PID = 1
_GROUP_ID = 2
_SESSION_ID = 3
_FLAGS = 6
_MINOR_FAULTS = 7
_CHILDREN_USER_TICKS = 13
_CHILDREN_SYSTEM_TICKS = 14
_THREADS = 17
_START_TICKS = 19
_RESIDENT_PAGES = 21
_EXIT_CODE = 49


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that ci-gpu uses."""

    pid: int
    name: str
    ended: bool  # it is a zombie
    parent_pid: int
    group_id: int
    session_id: int
    is_bare_fork: bool  # it has not called exec since it was forked
    # The start time in clock ticks since boot. It distinguishes processes that have had the same pid.
    start_ticks: int
    state: bytes  # the state of its main thread, such as b"R" or b"D"
    page_faults: int
    reaped_ns: int  # the CPU time of the children that it has waited for
    resident_pages: int

    @property
    def key(self) -> tuple[int, int]:
        """Tells the process from a later one with the same pid."""
        return self.pid, self.start_ticks


def read_file(path: str) -> bytes | None:
    """Returns a whole file, or None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read()
    except OSError:
        return None


def read(pid: int | str, file: str) -> bytes | None:
    """Returns the whole of /proc/PID/FILE, or None if it cannot be read."""
    return read_file(f"/proc/{pid}/{file}")


def read_or_empty(pid: int | str, file: str) -> bytes:
    """Returns the whole of /proc/PID/FILE, or no bytes if it cannot be read."""
    return read(pid, file) or b""


def read_page(path: str) -> bytes:
    """Returns a file's first 4 KiB, or no bytes if it cannot be read. It is twice as fast as `read_file`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _PAGE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def number(text: bytes, key: bytes) -> int | None:
    """Returns the whole number that follows `key` at the start of a line, or None if there is none."""
    if text.startswith(key):
        start = len(key)
    elif (newline := text.find(b"\n" + key)) >= 0:
        start = newline + 1 + len(key)
    else:
        return None
    words = text[start : start + _MAX_NUMBER_CHARACTERS].split(None, 1)
    if words and words[0].isdigit():
        return int(words[0])
    return None


def stat(pid: int) -> Stat | None:
    """Reads /proc/PID/stat. Returns None if the process is gone or hidden."""
    return parse_stat(pid, read_page(f"/proc/{pid}/stat"))


def parse_stat(pid: int, text: bytes) -> Stat | None:
    """Parses the text of /proc/PID/stat. Returns None if the text is empty."""
    # The name is in parentheses, and may itself have spaces and parentheses.
    head, found, tail = text.rpartition(b") ")
    if not found:
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    fields = tail.split(None, _RESIDENT_PAGES + 1)
    # A main thread that exits before the other threads also shows as a zombie, so check the thread count.
    has_ended = fields[_STATE] in (b"Z", b"X") and int(fields[_THREADS]) <= 1
    reaped_ticks = int(fields[_CHILDREN_USER_TICKS]) + int(fields[_CHILDREN_SYSTEM_TICKS])
    return Stat(
        pid,
        name,
        has_ended,
        int(fields[_PARENT_PID]),
        int(fields[_GROUP_ID]),
        int(fields[_SESSION_ID]),
        bool(int(fields[_FLAGS]) & _FORKED_WITHOUT_EXEC),
        int(fields[_START_TICKS]),
        fields[_STATE],
        int(fields[_MINOR_FAULTS]),
        reaped_ticks * NS_PER_TICK,
        int(fields[_RESIDENT_PAGES]),
    )


def running_stat(pid: int) -> Stat | None:
    """Reads /proc/PID/stat of a process that is running. Returns None for a zombie too."""
    process = stat(pid)
    return None if process is None or process.ended else process


def fatal_signal(pid: int) -> int | None:
    """Returns the signal that has killed a process, from the moment it begins to exit until it is reaped."""
    fields = read_or_empty(pid, "stat").rpartition(b") ")[2].split()
    if len(fields) <= _EXIT_CODE:
        return None
    wait_status = int(fields[_EXIT_CODE])
    return os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None


def cpu_ns(pid: int) -> int | None:
    """Returns the CPU time of all of a process's threads. None if it is gone, or `pid` is a thread's id."""
    try:
        return time.clock_gettime_ns(cpu_clock(pid))
    except OSError:
        return None


def cpu_clock(pid: int) -> int:
    """Returns the id of a process's CPU clock, as clock_getcpuclockid(3) would."""
    return ~pid << 3 | _PROCESS_CPU_CLOCK


def environ(pid: int) -> dict[bytes, bytes]:
    """Returns the variables that a process was started with.

    They may hold secrets, and the read can hang on a process that is stuck.
    """
    entries = (entry.partition(b"=") for entry in read_or_empty(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in entries}


def network_namespace(pid: int) -> int | None:
    """Returns the id of a process's network namespace. It uses net/dev, which unlike ns/net is public."""
    try:
        return os.stat(f"/proc/{pid}/net/dev").st_ino
    except OSError:
        return None


def status_field(pid: int, key: str) -> list[str]:
    """Returns the words after `key` in /proc/PID/status, or an empty list if there is no such line."""
    for line in read_or_empty(pid, "status").decode(errors="replace").split("\n"):
        if line.startswith(key + ":"):
            return line.split()[1:]
    return []


def identity(process: Stat) -> str:
    """Returns a name for a process that is the same inside its container and on the host.

    It is `<pid in its own namespace>:<start ticks>`.
    """
    pids = status_field(process.pid, "NSpid")
    innermost_pid = pids[-1] if pids else process.pid
    return f"{innermost_pid}:{process.start_ticks}"


def ancestry(pid: int) -> Iterator[Stat]:
    """Yields a process, then its parent, and so on as far as they can be seen."""
    seen = set()  # a reused pid could make a loop
    while pid > 0 and pid not in seen:
        process = stat(pid)
        if process is None:
            return
        seen.add(pid)
        yield process
        pid = process.parent_pid


def all_pids() -> set[int]:
    """Lists the processes that can be seen. Raises OSError without /proc."""
    return set(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def running_processes() -> list[Stat]:
    """Lists the running processes that can be seen, the oldest first. Without /proc there are none."""
    try:
        pids = all_pids()
    except OSError:
        return []
    return sorted(filter(None, map(running_stat, pids)), key=age_order)


def age_order(process: Stat) -> tuple[int, int]:
    """The sort key that puts older processes first, and so parents before their children."""
    return process.start_ticks, process.pid


def group_is_alive(group_id: int) -> bool:
    """Whether a process group has a running member. Zombies do not count: some containers never reap them."""
    try:
        os.killpg(group_id, 0)
        pids = all_pids()
    except OSError:
        return False
    processes = filter(None, map(running_stat, pids))
    return any(process.group_id == group_id for process in processes)


def in_host_pid_namespace() -> bool:
    """Whether this process sees the host's pids, and not a container's."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


def shows_own_pid_namespace() -> bool:
    """Whether /proc belongs to this process's PID namespace, so that its pids are valid in system calls."""
    own_pid, _, _ = read_page("/proc/self/stat").partition(b" ")
    return own_pid == b"%d" % os.getpid()


def program_name(pid: int) -> str | None:
    """Returns the file name of a process's executable, or None if it cannot be read."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return None
