"""Steps of a CI job that run at the same time, in the report and at the gates."""

import json

import pytest

from ci_gpu.model.units import GIB, NS_PER_S
from tests.support.recordings import Recording, summarize

LIMITS = ("--max-memory-growth", "10%", "--max-time-growth", "10%")


def job(*parts):
    """Each part is the running steps, their seconds, and the memory in GiB."""
    run = Recording().samples([0])
    for steps, duration_s, memory_gib in parts:
        run.mark(run.now_s - 0.1, "step", steps)
        run.samples([50] * duration_s, memory_gib=memory_gib)
    return run


def phases(run):
    found = summarize(run.end().records).phases
    return [(phase.name, round(phase.duration_ns / NS_PER_S), phase.shared_by) for phase in found]


def test_neither_step_gets_the_others_figures():
    run = job(("big", 5, 40), ("big + small", 10, 42), ("small", 5, 2))
    peaks = {phase.name: phase.memory_peak_bytes / GIB for phase in summarize(run.end().records).phases}
    assert peaks == {"big": 40, "big + small": 42, "small": 2}


def test_a_named_phase_says_when_it_has_shared_its_time():
    run = job(("a", 5, 1), ("a + b", 10, 1), ("a", 5, 1)).phase(2.9, "train")
    assert phases(run) == [
        ("a", 2, None),
        ("train", 3, None),
        ("train (a + b)", 10, ("a", "b", "train")),
        ("train", 5, None),
    ]


def test_a_phase_whose_own_name_has_a_plus_sign_is_not_shared():
    assert phases(Recording().phase(0, "build + test").samples([50] * 5)) == [("build + test", 5, None)]


def check(program, before, now, status):
    """Checks one job against the JSON report of another, and returns what was said."""
    before.end().write(program.folder / "before")
    earlier = program.folder / "before.json"
    earlier.write_text(json.dumps(program.report(program.folder / "before")))
    baseline = program.folder / "baseline.json"
    program.run("baseline", "add", baseline, earlier)
    now.end().write(program.recording)
    return program.run("check", "--baseline", baseline, *LIMITS, status=status).stderr


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([("big + small", 5, 42), ("big", 25, 40)], id="the other step got faster"),
        pytest.param([("big + small", 25, 42), ("small", 5, 2)], id="the other step ends last"),
        pytest.param([("big", 5, 40), ("big + small", 25, 42)], id="the other step starts later"),
    ],
)
def test_how_steps_happen_to_overlap_trips_no_gate(program, parts):
    before = job(("small", 2, 1), ("big + small", 20, 42), ("big", 8, 30))
    check(program, before, job(*parts), status=0)


def test_a_step_that_ran_alone_is_still_checked(program):
    before = job(("a + b", 10, 42), ("alone", 10, 2))
    now = job(("a + b", 10, 42), ("alone", 10, 20))
    assert 'memory of phase "alone" grew' in check(program, before, now, status=1)


def test_the_job_is_still_checked(program):
    said = check(program, job(("a + b", 10, 20)), job(("a + b", 10, 40)), status=1)
    assert "memory of the job grew" in said
