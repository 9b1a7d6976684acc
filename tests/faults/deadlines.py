"""Starts a real sidecar with shorter deadlines, so that a test need not wait for the true ones."""

import os


def watch_with_deadlines(program, deadlines_s, **variables):
    """Like `program.watch`. `deadlines_s` is by the names in `timeouts`, and does not reach the probes."""
    source = f"""
import runpy
from ci_gpu.settings import timeouts
assert {set(deadlines_s)!r} <= vars(timeouts).keys()
vars(timeouts).update({deadlines_s!r})
runpy.run_module("ci_gpu", run_name="__main__")
"""
    return program.start_python("-c", source, os.getpid(), **variables)
