"""Whole models make their true allocations on the stand-in runtime."""

from pathlib import Path

from tests.pytest_plugin.suite import run_pytest


def test_models_graphs_and_streams_run_on_it(program, stand_in):
    stand_in.add_gpus(2)
    done = run_pytest(program, "--noconftest", Path(__file__).with_name("stand_in_checks.py"))
    assert "21 passed" in done.stdout
