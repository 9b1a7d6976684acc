"""What /proc says about a process. Read directly, as psutil would add a tenth to the sidecar's memory."""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

NS_PER_TICK = 1_000_000_000 // os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_PROCESS_CPU_CLOCK = 2


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that ci-gpu uses."""

    pid: int
    name: str
    ended: bool
    parent_pid: int
    group_id: int
    session_id: int
    is_bare_fork: bool
    start_ticks: int  # since boot; with the pid, it tells a process from a later one with the same number
    state: bytes  # of its main thread
    page_faults: int
    reaped_ns: int  # the CPU time of the children that it has waited for
    resident_pages: int


def read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read()
    except OSError:
        return None


def read(pid: int | str, file: str) -> bytes | None:
    return read_file(f"/proc/{pid}/{file}")


def read_page(path: str) -> bytes:
    """The start of a file, in half the time of `read_file`. Empty if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def number(text: bytes, key: bytes) -> int | None:
    """The one that follows `key` at the start of a line."""
    start = 0 if text.startswith(key) else text.find(b"\n" + key) + 1 or len(text)
    words = text[start + len(key) : start + len(key) + 40].split(None, 1)
    return int(words[0]) if words and words[0].isdigit() else None


def stat(pid: int) -> Stat | None:
    head, found, tail = read_page(f"/proc/{pid}/stat").rpartition(b") ")
    if not found:
        return None
    fields = tail.split(None, 22)
    return Stat(
        pid,
        head.partition(b"(")[2].decode(errors="replace"),
        # A main thread that left before the others also shows as a zombie.
        fields[0] in (b"Z", b"X") and int(fields[17]) <= 1,
        int(fields[1]),
        int(fields[2]),
        int(fields[3]),
        bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        int(fields[19]),
        fields[0],
        int(fields[7]),
        (int(fields[13]) + int(fields[14])) * NS_PER_TICK,
        int(fields[21]),
    )


def cpu_ns(pid: int) -> int | None:
    """Of all its threads, by the clock that clock_getcpuclockid(3) names. None for a thread's id."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _PROCESS_CPU_CLOCK)
    except OSError:
        return None


def environ(pid: int) -> dict[bytes, bytes]:
    """It can hang on a process that is stuck, and it has secrets."""
    return dict(entry.partition(b"=")[::2] for entry in (read(pid, "environ") or b"").split(b"\0"))


def network_namespace(pid: int) -> int | None:
    """A number that processes share if they are in the same one. Unlike ns/net, anyone may read it."""
    try:
        return os.stat(f"/proc/{pid}/net/dev").st_ino
    except OSError:
        return None


def status_field(pid: int, key: str) -> list[str]:
    for line in (read(pid, "status") or b"").decode(errors="replace").split("\n"):
        if line.startswith(key + ":"):
            return line.split()[1:]
    return []


def identity(process: Stat) -> str:
    """`<pid in its own namespace>:<start ticks>`: the same from inside its container and from the host."""
    own_pid = (status_field(process.pid, "NSpid") or [str(process.pid)])[-1]
    return f"{own_pid}:{process.start_ticks}"


def ancestry(pid: int) -> Iterator[Stat]:
    """The process, then each ancestor that can be seen."""
    seen = set()
    while pid > 0 and pid not in seen and (process := stat(pid)):
        seen.add(pid)
        yield process
        pid = process.parent_pid


def group_is_alive(group_id: int) -> bool:
    """Zombies do not count: in some containers nothing ever reaps them."""
    try:
        os.killpg(group_id, 0)
        processes = (stat(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    except OSError:
        return False
    return any(process and process.group_id == group_id and not process.ended for process in processes)


def in_host_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
    except OSError:
        return False


def shows_own_pid_namespace() -> bool:
    """Otherwise its pids are not those that system calls take."""
    own = read_page("/proc/self/stat")
    return own.partition(b" ")[0] == b"%d" % os.getpid()


def program_name(pid: int) -> str | None:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return None
