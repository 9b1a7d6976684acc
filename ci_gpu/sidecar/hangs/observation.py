"""Looks at the job's processes several times, to tell whether they stand still."""

import time
from collections import Counter

from ci_gpu.model.records import StacksOutcome
from ci_gpu.model.stacks import WhyNoStack
from ci_gpu.model.units import KIB, NS_PER_S
from ci_gpu.report.places import working_thread
from ci_gpu.sidecar.hangs.members import Member
from ci_gpu.sidecar.hangs.stack_reader import StackReader, Threads
from ci_gpu.sidecar.hangs.threads import read_thread
from ci_gpu.system import procfs

# Shares of one core. A process that uses the first may be running Python code at any moment. One that uses
# the second does more than poll, and one that uses the third spins.
_ACTIVE_CORES = 0.01
_WORKING_CORES = 0.05
_SPINNING_CORES = 0.25
_TRANSFER_BYTES_PER_S = 16 * KIB  # reading or writing at this rate is work, as in a download
_LEAST_TRANSFER_S = 1
_STRAY_LOOKS = 1  # a process that polls may be caught between two waits this often


def _transferred_bytes(member: Member) -> int | None:
    """What a process has read and written, with the children that it has waited for."""
    text = procfs.read_page(f"/proc/{member.stat.pid}/io")
    written_bytes = procfs.number(text, b"wchar:")
    if not member.hooked and not member.is_below_python:
        return written_bytes  # a monitor such as `top`, or a shell that polls, reads much even in a hang
    read_bytes = procfs.number(text, b"rchar:")
    return None if read_bytes is None or written_bytes is None else read_bytes + written_bytes


class ObservedProcess:
    """What the looks have shown of one process."""

    def __init__(self, member: Member, reader: StackReader | None, *, is_new: bool) -> None:
        self.member = member
        self.reader = reader  # None without the hook
        self.waits_on: str | None = None  # the kernel function in which the main thread was last seen asleep
        self.own_cpu_ns = 0  # since the observation began, as is the next
        self.reaped_cpu_ns = 0
        self._began_s = time.monotonic()
        self._first_cpu_ns = 0 if is_new else procfs.cpu_ns(member.stat.pid)
        self._first_reaped_ns = 0 if is_new else member.stat.reaped_ns
        self._first_bytes = self._own_transfer_bytes()
        self._dumps: Counter[Threads] = Counter()
        self._latest: Threads = ()
        self._looks = 0
        self._attempts = 0  # the looks at which the process should have given its stacks
        self._running_looks = 0

    @property
    def threads(self) -> Threads:
        """The stacks that were seen most often. Empty if the process did not answer most looks."""
        if self._dumps.total() * 2 <= self._attempts:
            return ()
        return self._dumps.most_common(1)[0][0]

    @property
    def why_no_stack(self) -> WhyNoStack | None:
        """Why a process with the hook has given no stacks, if that is known."""
        return self.reader.why_no_stack if self.reader and not self.threads else None

    @property
    def cores(self) -> float:
        """The process's own use of the CPU."""
        return self.own_cpu_ns / NS_PER_S / (time.monotonic() - self._began_s)

    @property
    def is_spinning(self) -> bool:
        """Whether the process keeps using the CPU, or on a crowded host keeps asking for it."""
        is_mostly_runnable = self._running_looks > 1 and self._running_looks * 2 > self._looks
        return is_mostly_runnable or self.cores >= _SPINNING_CORES

    @property
    def is_astray(self) -> bool:
        """Whether the latest look found the process away from its usual place."""
        return bool(self.threads) and self._latest != self.threads

    @property
    def is_restless(self) -> bool:
        """Whether any thread has been away from its usual place more often than one that polls."""
        return self._dumps.total() - max(self._dumps.values(), default=0) > _STRAY_LOOKS

    @property
    def has_only_background_activity(self) -> bool:
        """Whether the main thread waits at one place of the job, while other threads do little or nothing.

        Such threads may send heartbeats beside a hang, or slowly make what the main thread waits for.
        """
        if self.cores >= _WORKING_CORES or len({threads[0] for threads in self._dumps}) != 1:
            return False
        return all(working_thread(threads) == threads[0] for threads in self._dumps)

    def update(self, member: Member) -> None:
        """Reads the process's state, before any signal disturbs it."""
        pid = member.stat.pid
        self.member = member
        main = read_thread(pid, pid)
        if main and (main.waits_on or main.state == "R"):
            self.waits_on = main.waits_on
        self._looks += 1
        self._running_looks += member.stat.state == b"R"
        self.reaped_cpu_ns = member.stat.reaped_ns - self._first_reaped_ns
        cpu_ns = procfs.cpu_ns(pid)
        if cpu_ns is not None and self._first_cpu_ns is not None:
            self.own_cpu_ns = cpu_ns - self._first_cpu_ns

    def take_stacks(self, *, is_device_loaded: bool, is_gentle: bool) -> None:
        """Reads and counts the stacks of one look."""
        if self.reader is None:
            return
        follows_up = self.cores >= _WORKING_CORES or (is_device_loaded and self.member.holds_device)
        dumps = self.reader.read_answer(follows_up=follows_up)
        if not dumps and not is_gentle:
            dumps = self.reader.dump_at_once()
        if dumps or not (is_gentle or self.reader.is_spared):
            self._attempts += 1
        self._dumps.update(dumps)
        if dumps:
            self._latest = dumps[-1]

    def has_moved(self) -> bool:
        """Whether the process has shown that it is at work."""
        if self._is_transferring():
            return True
        if self.reader is None or not self._dumps:
            return False
        if self.reader.has_returned:
            return True
        return self.is_restless and not self.has_only_background_activity

    def _is_transferring(self) -> bool:
        now_bytes = self._own_transfer_bytes()
        if now_bytes is None or self._first_bytes is None:
            return False
        duration_s = max(time.monotonic() - self._began_s, _LEAST_TRANSFER_S)
        return now_bytes - self._first_bytes >= _TRANSFER_BYTES_PER_S * duration_s

    def _own_transfer_bytes(self) -> int | None:
        """All that the process has read and written, apart from its stacks."""
        total_bytes = _transferred_bytes(self.member)
        if total_bytes is None or self.reader is None:
            return total_bytes
        return total_bytes - self.reader.answered_bytes


class Observation:
    """A series of looks at the job. `readers` is kept from one observation to the next."""

    def __init__(
        self, members: list[Member], readers: dict[tuple[int, int], StackReader], inbox: str
    ) -> None:
        self._began_s = time.monotonic()
        self._inbox = inbox
        self._readers = readers
        self._hooked_keys = _hooked_keys(members)
        for key in readers.keys() - self._hooked_keys:
            del readers[key]
        self._observed = {member.key: self._observe(member, is_new=False) for member in members}
        self._members = members

    @property
    def processes(self) -> list[ObservedProcess]:
        """The processes that were alive at the latest look, the youngest first."""
        return [self._observed[member.key] for member in self._members]

    def look(self, members: list[Member], *, is_device_loaded: bool, is_gentle: bool) -> None:
        """Takes each process's state and, where that is safe, its stacks.

        With `is_gentle`, only the main threads of busy processes are asked.
        """
        self._members = members
        for member in members:
            if member.key not in self._observed:
                self._observed[member.key] = self._observe(member, is_new=True)
            self._observed[member.key].update(member)
        if _hooked_keys(members) != self._hooked_keys:
            return  # the job is at work, and a process that has just started may be about to exec
        for process in self.processes:
            if process.reader:
                process.reader.ask(
                    is_active=process.cores >= _ACTIVE_CORES,
                    is_device_loaded=is_device_loaded,
                    is_gentle=is_gentle,
                )
        for process in self.processes:
            process.take_stacks(is_device_loaded=is_device_loaded, is_gentle=is_gentle)

    def has_moved(self) -> bool:
        """Whether a Python process has started or ended, or has shown that it is at work."""
        if _hooked_keys(self._members) != self._hooked_keys:
            return True
        return any(process.has_moved() for process in self.processes)

    def has_stray_process(self) -> bool:
        """Whether the latest look found a process away from its usual place."""
        return any(process.is_astray for process in self.processes)

    def has_unseen_work(self) -> bool:
        """Whether background threads have moved, or processes that gave no stacks have used the CPU."""
        if any(process.is_restless or process.is_astray for process in self.processes):
            return True
        silent = [process for process in self._observed.values() if not process.threads]
        if any(process.is_spinning for process in silent):
            return True
        cpu_ns = sum(process.own_cpu_ns for process in silent)
        cpu_ns += sum(process.reaped_cpu_ns for process in self._observed.values())
        return cpu_ns / NS_PER_S >= _WORKING_CORES * (time.monotonic() - self._began_s)

    def outcome(self, *, is_device_loaded: bool) -> StacksOutcome:
        """What the looks prove."""
        strays = [process for process in self.processes if process.is_astray]
        if self.has_moved() or not all(process.has_only_background_activity for process in strays):
            return "moving"
        if self.has_unseen_work() or not any(process.threads for process in self.processes):
            return "unknown"
        if is_device_loaded and any(map(_may_feed_a_device, self.processes)):
            return "unknown"
        return "still"

    def _observe(self, member: Member, *, is_new: bool) -> ObservedProcess:
        if member.hooked and member.key not in self._readers:
            self._readers[member.key] = StackReader(member.stat, self._inbox)
        reader = self._readers.get(member.key)
        if reader:
            reader.has_returned = False
        return ObservedProcess(member, reader, is_new=is_new)


def _hooked_keys(members: list[Member]) -> set[tuple[int, int]]:
    return {member.key for member in members if member.hooked}


def _may_feed_a_device(process: ObservedProcess) -> bool:
    """Whether a device's load may be the work of a process that gave no stack."""
    if not process.member.holds_device or process.threads:
        return False
    return process.member.stat.state in (b"R", b"S")
