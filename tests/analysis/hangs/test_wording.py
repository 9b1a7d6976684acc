"""Which process and line a job's stacks name."""

import pytest

from ci_gpu.analysis.hangs.wording import diagnose
from ci_gpu.model.stacks import Frame
from ci_gpu.report.places import place_of, working_thread
from tests.analysis.hangs.stacks import ALL_REDUCE, LOAD_BATCH, TORCH, own, process, ranks

PYTHON = "/usr/lib/python3.11"
TEARDOWN = (Frame(f"{TORCH}/distributed/distributed_c10d.py", 4800, "barrier"), *own("ranks", 9))
LAUNCHER = process(
    1, (Frame(f"{TORCH}/distributed/run.py", 9, "main"), Frame("/venv/bin/torchrun", 8, "<module>"))
)
CASES = {
    "the few wait for the many": (
        diagnose([ranks(LOAD_BATCH, 1, 2, 3), ranks(ALL_REDUCE, 0), LAUNCHER]),
        "Rank 0 waits in all_reduce (train.py:41), and ranks 1, 2 and 3 never got there: they are in "
        "load_batch (data.py:88).",
        ("collective", (1, 2, 3)),
    ),
    "all are in one collective": (
        diagnose([ranks(ALL_REDUCE, 0, 1, is_spinning=True)]),
        "Ranks 0 and 1 wait in all_reduce (train.py:41).",
        ("collective", None),
    ),
    "one had failed": (
        diagnose([ranks(TEARDOWN, 0, has_failed=True), ranks(ALL_REDUCE, 1)]),
        "Rank 1 waits in all_reduce (train.py:41), and rank 0 never got there: it is in barrier (job.py:9). "
        "Rank 0 had already failed before the hang.",
        ("collective", (0,)),
    ),
    "one has died": (
        diagnose([ranks(ALL_REDUCE, 0, 2)], (1,)),
        "Ranks 0 and 2 wait in all_reduce (train.py:41), and rank 1 had exited.",
        ("collective", (1,)),
    ),
    "the others have finished": (
        diagnose([ranks(own("save"), 0)], (1,)),
        "Rank 0 waits in save (job.py:1), and rank 1 had exited.",
        ("deadlock", (0,)),
    ),
    "NCCL's ranks wait for their device": (
        diagnose([ranks(own("log_loss"), 0, 1, is_spinning=True), ranks(LOAD_BATCH, 2)], is_loaded=True),
        "Ranks 0 and 1 wait in log_loss (job.py:1), and rank 2 waits in load_batch (data.py:88).",
        ("collective", (2,)),
    ),
    "a tie blames nobody": (
        diagnose([ranks(own("a"), 0), ranks(own("b"), 1)]),
        "Rank 0 waits in a (job.py:1), and rank 1 waits in b (job.py:1).",
        ("deadlock", None),
    ),
    "a rank is stuck in the driver": (
        diagnose([ranks(ALL_REDUCE, 0), ranks((), 1, state="D", waits_on="os_acquire_mutex")]),
        "Rank 0 waits in all_reduce (train.py:41), and rank 1 never got there: it is in an uninterruptible "
        "wait (os_acquire_mutex).",
        ("collective", (1,)),
    ),
    "a launcher without a stack is left out once a rank is blamed": (
        diagnose(
            [ranks(ALL_REDUCE, 0), ranks(own("b"), 1), process(2, (), why_no_stack="wait_not_interrupted")]
        ),
        "Rank 0 waits in all_reduce (train.py:41), and rank 1 never got there: it is in b (job.py:1).",
        ("collective", (1,)),
    ),
    "a rank without a stack may be in the collective too": (
        diagnose(
            [ranks(ALL_REDUCE, 0), ranks((), 1, waits_on="do_poll", why_no_stack="wait_not_interrupted")]
        ),
        "Rank 0 waits in all_reduce (train.py:41), and rank 1 waits in the kernel's do_poll. "
        "Rank 1 gave no stack because a signal could have cut a wait short.",
        ("collective", None),
    ),
    "a child in native code is named beside its parent": (
        diagnose([process(7, (), why_no_stack="in_native_code"), process(2, own("main"))]),
        'Process 2 ("python") waits in main (job.py:1). '
        'Process 7 ("python") gave no stack from inside a call into native code.',
        ("deadlock", None),
    ),
    "a program that is not Python": (
        diagnose([process(7, (), name="llama", waits_on="futex_wait", holds_device=True), process(2, ())]),
        'Process 7 ("llama") waits in the kernel\'s futex_wait.',
        (None, None),
    ),
}


@pytest.mark.parametrize(("diagnosis", "text", "blame"), CASES.values(), ids=CASES)
def test_a_diagnosis(diagnosis, text, blame):
    assert diagnosis.text == f" {text}"
    assert (diagnosis.kind, diagnosis.ranks) == blame


@pytest.mark.parametrize(
    ("stack", "place"),
    [
        ((Frame(f"{PYTHON}/socket.py", 7, "recv"), *own("fetch", 3)), "fetch (job.py:3)"),
        ((Frame(f"{PYTHON}/functools.py", 7, "reduce"), *own("total")), "total (job.py:1)"),
        ((Frame(f"{TORCH}/distributed/distributed_c10d.py", 7, "recv"), *own("f")), "recv (job.py:1)"),
        ((*own("hook"), *ALL_REDUCE), "hook (job.py:1)"),
        ((Frame(f"{PYTHON}/queue.py", 7, "get"), Frame(f"{TORCH}/engine.py", 5, "run")), "run (engine.py:5)"),
        ((Frame("/opt/ci_gpu/api/run.py", 7, "wait"), *own("main")), "main (job.py:1)"),
        ((Frame("/tmp/x/ci_gpu_pytest/inprocess/hook.py", 7, "run"), *own("main")), "main (job.py:1)"),
    ],
)
def test_the_place_is_the_innermost_frame_of_the_jobs_own_code(stack, place):
    assert place_of(stack) == place


def test_a_main_thread_that_only_joins_gives_way_to_the_thread_that_works():
    joining = (Frame(f"{PYTHON}/threading.py", 1, "join"), *own("main"))
    assert working_thread((joining, own("work"), LAUNCHER.frames)) == own("work")
    assert working_thread((LOAD_BATCH, own("heartbeat"))) == LOAD_BATCH


def test_of_several_threads_none_is_taken_for_the_one_that_is_joined():
    joining = (Frame(f"{PYTHON}/threading.py", 1, "join"), *own("main"))
    serving = (Frame(f"{PYTHON}/socketserver.py", 1, "serve_forever"), *own("main"))
    assert working_thread((joining, own("work"), own("heartbeat"))) == joining
    assert working_thread((joining, own("work"), own("work"))) == own("work")
    assert working_thread((serving, own("heartbeat"), own("do_GET"))) == own("do_GET")
