"""ci-gpu's credentials go only to its own endpoint, and OpenTelemetry's switches hold for theirs."""

import subprocess

import pytest

from ci_gpu.export.options import find_destinations, wire_options
from ci_gpu.settings.declarations import Settings
from tests.api.test_api import python
from tests.ci.github.runner import Runner
from tests.export.rig import SECRET
from tests.pytest_plugin.suite import PYTEST, write_tests
from tests.support.recordings import Recording

URL = "http://collector:4318"


@pytest.fixture
def job(simulated, receiver):
    """A job with all of ci-gpu's credentials, whose agent names a collector."""
    simulated.env |= {
        "CI_GPU_ENDPOINT": "",
        "CI_GPU_HEADERS": f"x-api-key={SECRET}",
        "CI_GPU_TOKEN_COMMAND": f"touch {simulated.folder}/asked; echo {SECRET}",
        "CI_GPU_METRICS": "1",
        "CI_GPU_HOST_METRICS": "0",
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-agent=theirs",
    }
    return simulated


def send(job, command):
    if command == "record":
        return python(job, "with ci_gpu.record() as run: more_samples(run)")
    if command == "flush":
        Recording().samples([0] * 3).end().write(job.recording)
    if command != "run":
        return job.run(command)
    done = job.run("run", "--", "sleep", "0.3")
    if job.report()["delivery"]["unsent"]:  # on a busy machine, the last attempt can run out of time
        job.run("flush")
    return done


@pytest.mark.parametrize("command", ["run", "flush", "doctor", "record"])
def test_without_its_own_endpoint_no_credential_is_sent(job, receiver, command):
    done = send(job, command)
    assert {request.headers.get("x-agent") for request in receiver.requests} == {"theirs"}
    assert SECRET not in str([request.headers for request in receiver.requests])
    assert not (job.folder / "asked").exists()
    if command != "run":  # tests/command/test_no_effect.py has what the samplers say
        said = " ".join((done.stdout + done.stderr).split())
        assert "CI_GPU_HEADERS is not used" in said
        assert "CI_GPU_TOKEN_COMMAND is not used" in said


@pytest.mark.parametrize("command", ["run", "flush", "doctor", "record"])
def test_its_own_endpoint_gets_its_credentials_and_no_others(job, receiver, command):
    job.env["CI_GPU_ENDPOINT"] = receiver.url
    done = send(job, command)
    sent = {tuple(map(r.headers.get, ("x-api-key", "authorization", "x-agent"))) for r in receiver.requests}
    assert sent == {(SECRET, f"Bearer {SECRET}", None)}
    assert "not used" not in done.stdout + done.stderr


def test_the_action_says_what_it_withholds(job):
    runner = Runner(job)
    main = runner.main()
    runner.post(main)
    assert (main.status, "CI_GPU_HEADERS is not used" in main.log) == (0, True)


def test_so_does_pytests_option(job):
    write_tests(job, "def test_it(): pass")
    done = subprocess.run([*PYTEST, "--ci-gpu"], env=job.env, cwd=job.cwd, capture_output=True, text=True)
    assert (done.returncode, "CI_GPU_HEADERS is not used" in done.stdout + done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("switches", "own_endpoint", "signals"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, None, ["metrics"]),
        ({"OTEL_METRICS_EXPORTER": " None "}, None, ["traces"]),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}, None, []),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_METRICS_EXPORTER": ""}, None, ["traces", "metrics"]),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}, URL, ["traces", "metrics"]),
    ],
)
def test_an_exporter_of_none_turns_off_only_opentelemetrys_endpoint(switches, own_endpoint, signals):
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": URL, **switches}
    found = find_destinations(Settings(endpoint=own_endpoint), environ, pytest.fail, metrics=True)
    assert [endpoint.signal for endpoint in found.endpoints] == signals


def test_metrics_that_are_asked_for_and_turned_off_get_a_warning():
    warnings = []
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": URL, "OTEL_METRICS_EXPORTER": "none"}
    assert not wire_options(Settings(metrics=True), environ, warnings.append).metrics
    assert warnings == ["no metrics are sent, as OTEL_METRICS_EXPORTER is none"]
