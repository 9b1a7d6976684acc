"""Asking a real process for its stacks gives them, or else leaves the process exactly as it was."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from ci_gpu.inprocess import stack_dump
from ci_gpu.model.records import PythonProcess
from ci_gpu.recording.locks import wait_until
from ci_gpu.sidecar.hangs.channel import Channel
from ci_gpu.sidecar.hangs.members import Member
from ci_gpu.sidecar.hangs.observation import Observation
from ci_gpu.sidecar.hangs.output import WriteWatch
from ci_gpu.sidecar.hangs.stack_reader import StackReader
from ci_gpu.sidecar.hangs.threads import (
    Thread,
    may_run_python,
    parked_thread,
    read_thread,
    read_threads,
    thread_to_ask,
)
from ci_gpu.system import procfs
from tests.support.waiting import TIMEOUT_S, wait_for

PRELUDE = f"""\
import os, signal, sys, threading, time
sys.path.append({str(Path(stack_dump.__file__).parents[1])!r})
from inprocess import mailbox, stack_dump, stack_file
stack_dump.answer_requests_for_stacks(mailbox.Mailbox(os.getcwd()))
if "holds" in sys.argv: stack_file.hold_for_framework()
if "native" in sys.argv: import ctypes; libc = ctypes.CDLL(None)
def ready(): print("ready", flush=True)
def wait(): ready(); sys.stdin.read()
"""
SIGNALS = (stack_dump.BETWEEN_BYTECODES, stack_dump.AT_ONCE)
INBOX = "."


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a process with the handlers, and waits until it is ready and, unless it is to run, asleep.

    With `holds`, it holds the file for AT_ONCE. With `native`, it has loaded code that is not Python's own.
    """
    monkeypatch.chdir(tmp_path)
    started = []
    # Like the sidecar, this process needs a sleeping thread to learn whether the kernel names waits.
    is_over = threading.Event()
    sleeper = threading.Thread(target=is_over.wait)
    sleeper.start()
    wchan = Path(f"/proc/self/task/{sleeper.native_id}/wchan")
    if not wait_until(lambda: wchan.exists() and "futex" in wchan.read_text(), 10):
        is_over.set()
        pytest.skip("this kernel does not say what a thread waits for")

    def start(source, *, runs=False, holds=True, native=True, wrapper=()):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        kinds = ["holds" if holds else "", "native" if native else ""]
        job = subprocess.Popen([*wrapper, sys.executable, "-S", "job.py", *kinds], text=True, **pipes)
        started.append(job)
        assert job.stdout.readline() == "ready\n"
        if not runs:
            wait_for(lambda: all(thread.waits_on for thread in read_threads(job.pid)))
        return job

    yield start
    is_over.set()
    for job in started:
        job.kill()
        job.communicate()


@pytest.fixture
def _no_ptrace(monkeypatch):
    """A thread's call and its stack cannot be read, as on a host with Yama."""
    read_page = procfs.read_page
    monkeypatch.setattr(
        procfs, "read_page", lambda path: b"" if path.endswith("/syscall") else read_page(path)
    )


def need_ptrace(job):
    if not procfs.read(job.pid, "syscall"):
        pytest.skip("this kernel does not say in which call a thread waits")


def reader_of(pid):
    return StackReader(procfs.stat(pid), INBOX)


def send(process, number):
    return Channel(process, INBOX).signal(read_thread(process.pid, process.pid), number)


def look(reader, *, is_active=False):
    reader.ask(is_active=is_active, is_device_loaded=False)
    return reader.read_answer(follows_up=is_active) or reader.dump_at_once()


def functions(pid, *, is_active=False):
    """The innermost function of each thread, the main thread's first."""
    reader = reader_of(pid)
    threads, *_ = wait_for(lambda: look(reader, is_active=is_active))
    return [stack[0].function for stack in threads]


def finish(job):
    output, _ = job.communicate("", timeout=TIMEOUT_S)
    return job.returncode, output


@pytest.mark.parametrize("holds", [True, False])
def test_every_thread_of_a_sleeping_process_answers(start, holds):
    job = start(
        """
        def größe(): time.sleep(600)
        threading.Thread(target=größe, daemon=True).start()
        wait()
        """,
        holds=holds,
        native=False,
    )
    assert functions(job.pid) == ["wait", "größe"]
    assert not list(Path(INBOX).glob("stacks-*"))
    assert finish(job) == (0, "")


@pytest.mark.parametrize(
    ("call", "runs"),
    [
        ("ctypes.PyDLL(None).getchar()", False),
        ("sum(__import__('itertools').repeat(0))", True),
        ("time.sleep(600)", False),
    ],
    ids=["asleep with the GIL", "spinning with the GIL", "in Python's sleep"],
)
def test_a_process_answers_from_inside_a_call_into_c(start, call, runs):
    job = start(f"def stuck(): ready(); {call}\nstuck()", runs=runs, native="ctypes" in call)
    wait_for(lambda: functions(job.pid, is_active=runs) == ["stuck"])


def test_a_process_that_runs_python_gets_only_the_signal_that_cannot_crash_it(start, monkeypatch):
    """faulthandler's own handler crashes this loop after a few hundred signals."""
    job = start(
        """
        class Step:
            def __call__(self, depth): return depth and self(depth - 1)
        ready()
        while True: Step()(20)
        """,
        runs=True,
    )
    sent = []
    kill = os.kill
    monkeypatch.setattr(os, "kill", lambda pid, number: (sent.append(number), kill(pid, number)))
    reader = reader_of(job.pid)
    dumps = [dump for _ in range(15) for dump in look(reader, is_active=True)]
    assert set(sent) == {stack_dump.BETWEEN_BYTECODES}
    assert len(set(dumps)) > 1
    assert {frame.function for (stack,) in dumps for frame in stack} <= {"<module>", "__call__", "ready"}


def test_a_job_at_work_shows_it_before_its_idle_helper_gets_any_signal(start, monkeypatch):
    helper = start("wait()", holds=False, native=False)
    worker = start("def step(): len(str(0))\nready()\nwhile True: step(); len(str(1))", runs=True)
    signalled = set()
    kill = os.kill
    monkeypatch.setattr(os, "kill", lambda pid, number: (signalled.add(pid), kill(pid, number)))

    def members():
        return [Member(procfs.stat(job.pid), PythonProcess(0, str(job.pid))) for job in (helper, worker)]

    observation = Observation(members(), {}, INBOX)
    wait_for(
        lambda: observation.look(members(), is_device_loaded=True, is_gentle=True) or observation.has_moved()
    )
    assert signalled == {worker.pid}
    assert observation.outcome(is_device_loaded=True) == "moving"


def test_a_long_call_that_returns_is_progress(start):
    job = start(
        """
        lock = ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0); libc.pthread_spin_lock(lock)
        threading.Thread(target=lambda: (os.read(0, 1), libc.pthread_spin_unlock(lock))).start()
        ready(); libc.pthread_spin_lock(lock); time.sleep(600)
        """,
        runs=True,
    )
    reader = reader_of(job.pid)
    wait_for(lambda: look(reader, is_active=True) and reader.is_in_one_call)
    assert not reader.has_returned
    print(file=job.stdin, flush=True)
    wait_for(lambda: look(reader) and reader.has_returned)


UNPREPARED = {
    "after exec": "os.execvp('sh', ['sh', '-c', 'echo ready; read line; :'])",
    "after exec, with the file left open": (
        "os.set_inheritable(200, True); os.execvp('sh', ['sh', '-c', 'echo ready; read line; :'])"
    ),
    "with a handler of its own": "signal.signal(53, lambda *_: print('handled')); wait()",
    "with its own use of faulthandler": "__import__('faulthandler').register(53); wait()",
    "with handlers for all signals": (
        "for number in range(34, 65): signal.signal(number, lambda *_: sys.exit(3))\nwait()"
    ),
    "with handlers from C code": "for number in range(34, 65): libc.signal(number, libc.abort)\nwait()",
    "with handlers that C code has reset": "for number in range(34, 65): libc.signal(number, None)\nwait()",
    "with the signals blocked": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, range(34, 65)); wait(); print(*signal.sigpending(), end='')"
    ),
}
WITHOUT_THE_FILE = {
    "with a handler of its own": "signal.signal(55, lambda *_: print('handled')); wait()",
    "with its own use of faulthandler": "__import__('faulthandler').register(55); wait()",
    "with the file closed": "os.closerange(3, 1024); wait()",
    "with the descriptor reused": "os.dup2(1, 200); wait()",
}


@pytest.mark.parametrize("source", UNPREPARED.values(), ids=UNPREPARED)
def test_a_process_that_is_no_longer_prepared_gets_no_signal(start, source):
    job = start(source)
    assert not any(send(procfs.stat(job.pid), number) for number in SIGNALS)
    assert finish(job) == (0, "")


@pytest.mark.parametrize("source", WITHOUT_THE_FILE.values(), ids=WITHOUT_THE_FILE)
def test_a_process_that_has_lost_the_held_file_answers_only_between_bytecodes(start, source):
    job = start(source, native=False)
    assert not send(procfs.stat(job.pid), stack_dump.AT_ONCE)
    assert functions(job.pid) == ["wait"]
    assert finish(job) == (0, "")


def test_an_answer_that_nobody_awaits_is_written_nowhere(start):
    job = start("os.kill(os.getpid(), stack_dump.BETWEEN_BYTECODES); wait()")
    assert finish(job) == (0, "")
    assert os.listdir(INBOX) == ["job.py"]


def test_a_process_holds_no_descriptor_after_it_has_answered(start):
    job = start("wait()", holds=False, native=False)
    assert functions(job.pid) == ["wait"]
    wait_for(lambda: sorted(os.listdir(f"/proc/{job.pid}/fd")) == ["0", "1", "2"])


def test_without_the_held_file_a_call_into_c_gives_no_stack(start):
    job = start("ready(); sum(__import__('itertools').repeat(0))", runs=True, holds=False)
    reader = reader_of(job.pid)
    wait_for(lambda: not look(reader, is_active=True) and reader.why_no_stack == "in_native_code")
    assert job.poll() is None


def test_a_process_with_a_reused_pid_gets_no_signal(start):
    process = procfs.stat(start("wait()").pid)
    assert not send(process._replace(start_ticks=process.start_ticks - 1), stack_dump.AT_ONCE)
    assert send(process, stack_dump.AT_ONCE)


def test_a_stopped_process_gets_no_signal(start):
    job = start("wait()")
    job.send_signal(signal.SIGSTOP)
    wait_for(lambda: procfs.stat(job.pid).state == b"T")
    assert not send(procfs.stat(job.pid), stack_dump.AT_ONCE)


@pytest.mark.parametrize(
    ("fork", "child_answers"), [("os.fork", True), ("ctypes.PyDLL(None).fork", False)], ids=["Python", "C"]
)
def test_a_forked_child_answers_at_once_only_in_a_file_of_its_own(start, fork, child_answers):
    job = start(
        f"""
        def child(): ready(); print(os.getpid(), flush=True); os.read(0, 1)
        def parent(): os.wait()
        parent() if {fork}() else child()
        """
    )
    pid = int(job.stdout.readline())
    wait_for(lambda: read_thread(pid, pid).activity == "restarted")
    dumps = reader_of(pid).dump_at_once()
    assert [stack[0].function for (stack,) in dumps] == (["child"] if child_answers else [])
    assert functions(job.pid) == ["parent"]
    assert finish(job) == (0, "")


def test_a_forked_worker_is_not_at_the_line_that_started_it(start):
    job = start(
        """
        import multiprocessing
        def work(): ready(); print(os.getpid(), flush=True); os.read(0, 1)
        worker = multiprocessing.get_context("fork").Process(target=lambda: work())
        worker.start()
        """
    )
    reader = reader_of(int(job.stdout.readline()))
    ((stack,), *_) = wait_for(lambda: look(reader))
    assert [frame.function for frame in stack] == ["work", "<lambda>", "run", "_bootstrap"]
    assert finish(job) == (0, "")


WRITER = """
    def write_each_line():
        for line in sys.stdin: print(line, end="", flush=True)
"""
IN_A_THREAD = "threading.Thread(target=write_each_line, daemon=True).start(); ready(); time.sleep(600)"
IN_THE_MAIN_THREAD = "ready(); write_each_line()"
HOOKED = {"hooked": PythonProcess(0, "1:1")}


def echo(job, text):
    """Has the job write a line, and waits until the kernel has counted it."""

    def written_bytes():
        return procfs.number(procfs.read_page(f"/proc/{job.pid}/io"), b"wchar:")

    if written_bytes() is None:
        pytest.skip("this kernel does not count what a process writes")
    wanted_bytes = written_bytes() + len(text) + 1
    print(text, file=job.stdin, flush=True)
    job.stdout.readline()
    wait_for(lambda: written_bytes() >= wanted_bytes)


@pytest.mark.parametrize(
    ("source", "fields", "counts"),
    [
        (IN_THE_MAIN_THREAD, HOOKED, True),
        (IN_A_THREAD, HOOKED, False),
        (IN_A_THREAD, {"is_below_python": True}, True),
        (IN_THE_MAIN_THREAD, {"holds_device": True}, True),
        (IN_THE_MAIN_THREAD, {}, False),
    ],
    ids=["steps", "a heartbeat", "a command's log", "steps without the hook", "a shell's monitor"],
)
@pytest.mark.parametrize("holds", [True, False])
def test_which_output_may_be_progress(start, holds, source, fields, counts):
    job = start(f"{WRITER}    {source}", holds=holds, native=False)
    member = Member(procfs.stat(job.pid), **fields)
    readers = {member.key: reader_of(job.pid)} if member.hooked else {}
    output = WriteWatch(readers, memory_ns=20)
    echo(job, "an old line")
    output.read([member], now_ns=1, still_since_ns=0)
    if member.hooked:
        wait_for(lambda: look(readers[member.key]))
    output.read([member], now_ns=2, still_since_ns=0)
    assert not output.has_written_lately()  # its stacks are no output
    echo(job, "step 1")
    output.read([member], now_ns=3, still_since_ns=0)
    assert output.has_written_lately() == counts
    output.read([member], now_ns=24, still_since_ns=0)
    assert not output.has_written_lately()
    echo(job, "step 2")
    output.read([member], now_ns=26, still_since_ns=25)
    assert not output.has_written_lately()


def test_a_download_by_a_program_without_the_hook_is_work(start):
    job = start(f"{WRITER}    {IN_THE_MAIN_THREAD}")
    observation = Observation([Member(procfs.stat(job.pid))], {}, INBOX)
    echo(job, "a line of a log")
    assert not observation.has_moved()
    echo(job, "x" * (4 << 20))
    assert observation.has_moved()


def test_a_process_in_another_pid_namespace_answers(start):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")
    job = start("assert os.getpid() == 1; wait()", wrapper=unshare)
    (inner,) = [pid for pid in procfs.all_pids() if (stat := procfs.stat(pid)) and stat.parent_pid == job.pid]
    wait_for(lambda: functions(inner) == ["wait"])
    assert finish(job) == (0, "")


def test_a_read_in_c_code_goes_on(start):
    job = start("ready(); print(libc.read(0, ctypes.create_string_buffer(1), 1))")
    assert functions(job.pid, is_active=True) == ["<module>"]
    assert finish(job) == (0, "0\n")


@pytest.mark.parametrize("call", ["libc.sleep(600)", "libc.pause()", "libc.poll(None, 0, -1)"])
def test_a_wait_that_a_signal_would_end_is_spared_if_another_thread_can_answer(start, call):
    job = start(
        f"threading.Thread(target=threading.Event().wait, daemon=True).start()\nready(); {call}; os._exit(1)"
    )
    assert functions(job.pid) == ["<module>", "wait"]
    assert functions(job.pid) == ["<module>", "wait"]


C_WAITS = ["libc.sleep(600)", "libc.poll(None, 0, -1)", "libc.select(0, 0, 0, 0, 0)", "signal.pause()"]
C_READ = "libc.read(0, ctypes.create_string_buffer(1), 1)"


@pytest.mark.parametrize("has_ptrace", [True, False])
@pytest.mark.parametrize(("call", "holds"), [*((call, True) for call in C_WAITS), (C_READ, False)])
def test_a_lone_thread_whose_wait_a_signal_would_end_gives_no_stack(start, request, call, holds, has_ptrace):
    if not has_ptrace:
        request.getfixturevalue("_no_ptrace")
    job = start(f"ready(); {call}", holds=holds)
    reader = reader_of(job.pid)
    assert look(reader, is_active=True) == []
    assert reader.why_no_stack == "wait_not_interrupted"
    assert job.poll() is None


@pytest.mark.parametrize("call", ["time.sleep(600)", "__import__('select').select([0], [], [])", "input()"])
def test_a_wait_of_pythons_own_is_interrupted_beside_native_code(start, call):
    job = start(f"ready(); {call}", holds=False)
    need_ptrace(job)
    assert functions(job.pid) == ["<module>"]


@pytest.mark.usefixtures("_no_ptrace")
@pytest.mark.parametrize("holds", [True, False])
def test_a_wait_whose_caller_is_unknown_is_not_interrupted(start, holds):
    reader = reader_of(start("ready(); time.sleep(600)", holds=holds).pid)
    assert look(reader) == []
    assert reader.why_no_stack == "wait_not_interrupted"


@pytest.mark.parametrize("holds", [True, False])
def test_a_poll_in_c_code_goes_on_beside_a_thread_that_spins(start, holds):
    job = start(
        """
        lock = ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0); libc.pthread_spin_lock(lock)
        threading.Thread(target=libc.pthread_spin_lock, args=[lock], daemon=True).start()
        ready(); print(libc.poll(ctypes.byref(ctypes.c_int64(1 << 32)), 1, -1))  # until stdin ends
        """,
        runs=True,
        holds=holds,
    )
    wait_for(lambda: read_thread(job.pid, job.pid).activity == "interruptible")
    reader = reader_of(job.pid)
    wait_for(lambda: bool(look(reader, is_active=True)) == holds and reader.is_in_one_call)
    assert finish(job) == (0, "1\n")


def test_the_held_file_leaves_the_lowest_descriptors_free_and_no_file_behind(start):
    job = start("wait(); print(os.open(os.devnull, os.O_RDONLY))")
    assert os.readlink(f"/proc/{job.pid}/fd/200").endswith(" (deleted)")
    assert finish(job) == (0, "3\n")


def threads(*activities):
    """An activity with a "!" is a wait that may be interrupted."""
    return [
        Thread(tid, "S", None, activity.rstrip("!"), may_interrupt=activity.endswith("!"))
        for tid, activity in enumerate(activities)
    ]


@pytest.mark.parametrize(
    ("activities", "is_loaded", "is_busy", "asked_tid", "parked_tid"),
    [
        (["interruptible"], True, False, None, None),
        (["interruptible!"], True, False, 0, 0),
        (["restarted"], False, False, None, 0),
        (["restarted!"], False, False, 0, 0),
        (["interruptible", "lock"], False, False, 1, 1),
        (["interruptible!", "lock"], False, False, 0, 1),
        (["interruptible", "interruptible"], False, False, None, None),
        (["lock", "interruptible"], True, True, 0, 0),
        (["lock", "running"], False, True, 0, None),
        (["restarted", "running"], True, True, 1, None),
        (["untouchable!"], True, False, None, None),
    ],
)
def test_the_choice_of_thread(activities, is_loaded, is_busy, asked_tid, parked_tid):
    seen = threads(*activities)
    assert may_run_python(seen, is_active=False, is_device_loaded=is_loaded) == is_busy
    assert thread_to_ask(seen) == (None if asked_tid is None else seen[asked_tid])
    assert parked_thread(seen) == (None if parked_tid is None else seen[parked_tid])
