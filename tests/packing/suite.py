"""Runs a suite under `--pack`, and says what its tests did."""

import json
import sys
import textwrap
from contextlib import closing, contextmanager
from typing import NamedTuple
from xml.etree import ElementTree

from tests.packing import job
from tests.pytest_plugin.suite import QUICK_EXIT
from tests.support.nvidia import MIB, Nvidia
from tests.support.program import ROOT, Program, need_program

HEAD = """import os, pytest, signal, subprocess, sys, time
from tests.packing.job import *
def needs(size_gib): return pytest.mark.ci_gpu(need=f"{size_gib}GiB")
"""
PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    QUICK_EXIT,
    "-q",
    "--strict-markers",
    "-p",
    "no:cacheprovider",
    "-p",
    "xdist.plugin",
    "--tb=line",  # a whole traceback costs more than the test that failed
    "-p",
    "no:unraisableexception",  # it collects garbage as each process ends, which is a tenth of its time
)

CROWD = """
@needs(31)
def test_crowd(): crowd()
"""  # beside it, a test that calls `outgrow` is refused memory


class Results(NamedTuple):
    """What a job's owner sees of a pytest run."""

    status: int
    outcomes: dict  # by each test's name: JUnit's words for what went wrong or was skipped
    counts: dict  # JUnit's
    last_line: str  # pytest's, without the time
    coverage: dict | None  # the lines that ran, by file


def pytest_of(release):
    """The command for one of the pytests that `scripts/install-programs` installs, or with None this one."""
    return (need_program(release), *PYTEST[3:]) if release else PYTEST


@contextmanager
def program_with_gpu(tmp_path_factory):
    """What the fixtures `program` and `gpu` set up, for a run that several tests share."""
    with closing(Program(tmp_path_factory.mktemp("suite"))) as program:
        nvidia = Nvidia(program.folder / "nvidia")
        nvidia.install(program.env)
        nvidia.set(context_bytes=520 * MIB)
        nvidia.add_gpu()
        try:
            yield program
        finally:
            nvidia.release()


def write(program, source, name="test_it.py"):
    # Loading every plugin that is installed would double each worker's time.
    program.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": f"{ROOT}"}
    program.env["CI_GPU_HOST_METRICS"] = "0"  # packing reads none of them
    program.env["WARM_PYTEST"] = "1"  # as the fixture `warm_pytest` does
    (program.cwd / name).write_text(HEAD + textwrap.dedent(source))


def start(program, *args, flags=("--pack",), command=PYTEST, **options):
    return program.start("run", *flags, "--", *command, *args, **options)


def pack(program, *args, status=0, **options):
    done = program.finish(start(program, *args, **options), None)
    assert status in (None, done.returncode), done.stdout + done.stderr
    assert "INTERNALERROR" not in done.stdout, done.stdout
    assert not events(program, "timeout"), "a second attempt has hidden that something never happened"
    return done


def plain_results(program, *args, command=PYTEST):
    """Runs the suite without ci-gpu, and then forgets its events."""
    pytest = program.start_alone(*command, "-o", "markers=ci_gpu", "--junitxml=junit.xml", *args)
    done = program.finish(pytest, status=None)
    (program.folder / "events").unlink(missing_ok=True)
    return _results(program, done)


def packed_results(program, *args, **options):
    return _results(program, pack(program, "--junitxml=junit.xml", *args, status=None, **options))


def _results(program, done):
    junit_file = program.cwd / "junit.xml"
    assert junit_file.exists(), done.stdout + done.stderr
    suite = ElementTree.parse(junit_file).find("testsuite")
    junit_file.unlink()
    outcomes = {}
    for case in suite.iter("testcase"):
        words = [each.get("type") or each.tag for each in case if each.tag != "properties"]
        outcomes[case.get("name")] = sorted(outcomes.get(case.get("name"), []) + words)
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    last_line = done.stdout.strip().splitlines()[-1].rpartition(" in ")[0]
    return Results(done.returncode, outcomes, counts, last_line, _take_coverage(program))


def _take_coverage(program):
    path = program.cwd / "coverage.json"
    if not path.exists():
        return None
    files = json.loads(path.read_text())["files"]
    path.unlink()
    return {name: file["executed_lines"] for name, file in files.items()}


def events(program, kind=None):
    return [each for each in job.events(program.folder) if kind in (None, each["event"])]


def starts(program):
    return [each["test"] for each in events(program, "start")]


def company(program):
    """For each test's last attempt, the tests that ran during it."""
    running, met = {}, {}
    for each in events(program):
        if each["event"] == "start":
            met[each["test"]] = set(running.values())
            for other in running.values():
                met[other].add(each["test"])
            running[each["pid"]] = each["test"]
        elif each["event"] == "end":
            running.pop(each["pid"], None)
    return met


def summary(done):
    return " ".join(done.stderr.split())


def learn(program, *reports):
    """Makes a baseline of them, and returns the flags that pack by it."""
    paths = [program.cwd / f"main-{number}.json" for number in range(len(reports))]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(json.dumps(report))
    program.run("baseline", "add", "--strict", "baseline.json", *paths)
    return "--pack", "--baseline", "baseline.json"
