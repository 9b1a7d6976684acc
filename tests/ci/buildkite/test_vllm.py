import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from ci_gpu.model.records import Mark
from tests.ci.jobs import BUILDKITE
from tests.pytest_plugin.suite import run_pytest, write_tests
from tests.support.program import ROOT
from tests.support.waiting import wait_for

TRACE, SPAN = "ab" * 16, "cd" * 8


class _Exchange(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(b'{"token": "oidc"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def exchange(simulated):
    """Buildkite's agent API, as far as OIDC tokens go."""
    with HTTPServer(("127.0.0.1", 0), _Exchange) as server:
        server.requests, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        simulated.env |= BUILDKITE | {"BUILDKITE_AGENT_ACCESS_TOKEN": "agent-secret"}
        simulated.env["BUILDKITE_AGENT_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}/v3"
        yield server
        server.shutdown()


def start_as_their_shell_does(program, **variables):
    """From their folder, which is also on PYTHONPATH, with no home to write to."""
    folder = program.cwd
    shutil.copy(ROOT / "integrations/vllm/ci_gpu.py", folder)
    env = program.env | {"CI_INFRA_TRACE_ID": TRACE, "CI_INFRA_COMMAND_SPAN_ID": SPAN, "HOME": "/dev/null"}
    env |= {"CI_INFRA_OTEL_SPOOL_DIR": str(program.folder / "spool"), "PYTHONPATH": str(folder)} | variables
    command = [sys.executable, folder / "ci_gpu.py", str(os.getpid())]
    return subprocess.Popen(
        command, env=env, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def spooled(program):
    files = (program.folder / "spool").glob("spans-*.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_with_no_token_the_spans_go_to_the_spool(simulated):
    began_ns = time.time_ns()
    sampler = start_as_their_shell_does(simulated)
    simulated.wait_for_samples()
    assert simulated.stop(sampler).stdout == ""
    (span,) = [span for span in spooled(simulated) if span["name"] == "ci.gpu.samples"]
    assert (span["trace_id"], span["parent_span_id"]) == (TRACE, SPAN)
    assert began_ns < span["events"][0]["time_ns"] <= span["events"][-1]["time_ns"] < time.time_ns()


def test_live_upload_goes_where_their_module_says(simulated, exchange, receiver):
    (simulated.cwd / "ci_otel.py").write_text(
        f"ENDPOINT, AUDIENCE = '{receiver.url}/api/otel/v1/traces', 'them'"
    )
    sampler = start_as_their_shell_does(
        simulated, CI_GPU_BATCH_INTERVAL="0.3", CI_GPU_HEADERS="a=other-secret"
    )
    wait_for(receiver.events, "a batch")
    simulated.stop(sampler)
    assert exchange.requests[0] == (
        "/v3/jobs/job-1/oidc/tokens",
        "Token agent-secret",
        {"audience": "them", "lifetime": 300},
    )
    request = receiver.requests[0]
    assert (request.path, request.headers["authorization"]) == ("/api/otel/v1/traces", "Bearer oidc")
    assert request.spans[0].resource["buildkite.build.number"] == 42
    assert "-secret" not in repr(receiver.requests)
    assert sorted(path.name for path in simulated.cwd.iterdir()) == ["ci_gpu.py", "ci_otel.py"]


def test_a_refused_exchange_loses_nothing(simulated, exchange, receiver):
    exchange.status = 403
    refused = simulated.run("buildkite-token", "--audience=them", status=1)
    assert refused.stderr == "ci-gpu: Buildkite gave no OIDC token (HTTP 403)\n"
    sampler = start_as_their_shell_does(
        simulated, CI_INFRA_OTEL_ENDPOINT=receiver.url, CI_INFRA_OTEL_AUDIENCE="them"
    )
    simulated.wait_for_samples()
    simulated.stop(sampler)
    assert not receiver.requests
    assert any(span["name"] == "ci.gpu.samples" for span in spooled(simulated))


def test_without_ci_gpu_it_says_so_and_ends(simulated):
    done = simulated.finish(start_as_their_shell_does(simulated, PATH=str(simulated.bin)))
    assert done.stderr == "ci-gpu: not on PATH; nothing is sampled\n"


def test_a_silent_receiver_is_not_waited_for_once_the_batch_is_spooled(simulated, exchange, receiver):
    receiver.always = "silent"
    sampler = start_as_their_shell_does(
        simulated, CI_INFRA_OTEL_ENDPOINT=receiver.url, CI_INFRA_OTEL_AUDIENCE="vllm"
    )
    simulated.wait_for_samples(2)
    assert simulated.stop(sampler).stderr == ""  # running out of time gets a line
    assert "ci.gpu.sample" in next((simulated.folder / "spool").iterdir()).read_text()
    (simulated.cwd / "ci_gpu.py").unlink()  # or `python -m ci_gpu` would be that file
    assert simulated.report()["delivery"]["unsent"] == 0


@pytest.mark.parametrize("options", [(), ("--ci-gpu",)])
def test_pytest_runs_with_their_file_on_its_path(simulated, options):
    shutil.copy(ROOT / "integrations/vllm/ci_gpu.py", simulated.cwd)
    write_tests(simulated, "import ci_gpu\n\ndef test_it():\n    assert ci_gpu.find_program")
    run_pytest(simulated, *options, PYTHONPATH=str(simulated.cwd))
    assert [mark.kind for mark in simulated.records(Mark)][1:] == ["test_start", "test_end"] * len(options)


def test_the_installed_command_runs_with_their_file_on_its_path(simulated):
    command = [Path(sys.executable).with_name("ci-gpu"), "run", "--", "echo", "ran"]
    env = simulated.env | {"PYTHONPATH": str(ROOT / "integrations/vllm")}
    assert subprocess.run(command, env=env, capture_output=True, text=True).stdout == "ran\n"
