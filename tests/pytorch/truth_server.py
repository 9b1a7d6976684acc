"""The process behind `Truth`. It imports the frameworks once, and forks for each run before CUDA starts.

Requests and answers are lines of JSON on stdin and stdout. pytest's output goes to the file that is named.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys

import pytest
import torch
from transformers import BertModel, GPT2Model, LlamaModel, ViTModel  # noqa: F401 - each loads on first use


def read_counter(name):
    """One of the allocator's counters, all of which are 0 until CUDA starts."""
    return torch.cuda.memory_stats().get(name, 0)


class Meter:
    """A pytest plugin that measures each test."""

    def __init__(self):
        self.test_ids = []
        self.measurements = {}

    def pytest_collection_finish(self, session):
        self.test_ids = [item.nodeid for item in session.items]

    @pytest.fixture(autouse=True)
    def _measure(self, request):
        """As a plugin's fixture, it is set up after all shared ones and before the test's own."""
        gc.collect()
        before_bytes = read_counter("requested_bytes.all.current")
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        yield
        request.node.funcargs.clear()  # pytest keeps the values of fixtures until all are torn down
        gc.collect()
        after_bytes = read_counter("requested_bytes.all.current")
        self.measurements[request.node.nodeid] = {
            "own_bytes": read_counter("requested_bytes.all.peak") - max(before_bytes, after_bytes),
            "peaks": {
                "live_bytes": read_counter("allocated_bytes.all.peak"),
                "reserved_bytes": read_counter("reserved_bytes.all.peak"),
            },
        }


def start_cublas():
    """Has the main thread and that of autograd make their workspaces."""
    layer = torch.nn.Linear(8, 8, device="cuda")
    layer(torch.ones(8, 8, device="cuda")).square().sum().backward()


def answer(log_path, pytest_args, variables, starts_cublas):
    """Runs pytest in this process, and prints what was measured."""
    os.environ.update({name: str(value) for name, value in variables.items()})
    if starts_cublas:
        start_cublas()
    meter = Meter()
    with open(log_path, "w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        exit_status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *pytest_args], [meter])
    print(json.dumps({"exit_status": exit_status, **vars(meter)}), flush=True)


def serve(log_path):
    """Answers each request from a new process, until stdin ends or such a process dies."""
    gc.freeze()  # or else each collection in a child would copy the whole heap
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(
            target=answer, args=[log_path], kwargs=json.loads(line)
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"pytest's process ended with {child.exitcode}")


if __name__ == "__main__":
    serve(sys.argv[1])
