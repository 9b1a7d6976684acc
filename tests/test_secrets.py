"""The values of the job's secret variables reach no recording, report, baseline, log or span."""

import json
import os

import pytest

from ci_gpu.inprocess.redaction import Redactor
from tests.ci.jobs import GITHUB
from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "hf_token", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "OPENAI_KEY", "PGPASSWORD"),
        *("GH_PAT", "SENTRY_DSN", "INPUT_HF-TOKEN", "DB_PASS", "HF_TOKEN_READ", "DEPLOY_CREDS_PSW"),
    ],
)
def test_a_secret_becomes_its_variables_name(name):
    assert Redactor({name: SECRET + "\n"}).redact(f"test[{SECRET}-1]") == f"test[${{{name}}}-1]"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "whatever"),
        ("MAX_TOKENS", "1000000"),
        ("HF_TOKEN_PATH", "/home/ci/token"),
        ("BUILDKITE_STEP_KEY", "unit-tests"),
        ("SSH_AUTH_SOCK", "/tmp/agent"),
        ("GIT_AUTHOR_NAME", "the build"),
        ("PWD", "/src/tests"),
        ("USE_TOKEN", "false"),
        ("HF_TOKEN", ""),
    ],
)
def test_other_variables_change_nothing(name, value):
    assert Redactor({name: value}).redact(f"test[{value}]") == f"test[{value}]"


@pytest.mark.parametrize(
    ("environ", "text"),
    [
        ({"A_TOKEN": "pä\\ssword"}, "p\\xe4\\\\ssword"),  # in a test's id
        ({"A_TOKEN": 'pä"ssword'}, 'p\\u00e4\\"ssword'),  # in JSON
        ({"A_TOKEN": "pass/word+="}, "pass%2Fword%2B%3D"),
        ({"A_TOKEN": "first line of the key\nsecond line of the key"}, "second line of the key"),
        ({"A_TOKEN": "abcdef", "B_TOKEN": "abcdefgh"}, "abcdefgh"),
        ({"DATABASE": "postgres://ci:p%40ssword@db/x"}, "p@ssword"),
        ({"CI_GPU_HEADERS": "a=b,authorization=Bearer%20abcdefgh"}, "abcdefgh"),
        ({"HUB": "hf_" + "aB" * 17}, "hf_" + "aB" * 17),
        ({"BUILDKITE_REDACTED_VARS": "*_X, LICENCE*", "LICENCE_1": "abcdefgh"}, "abcdefgh"),
        ({"A_SECRET": "SECRET"}, "SECRET"),
    ],
)
def test_it_is_found_in_any_spelling_and_a_second_pass_changes_nothing(environ, text):
    redact = Redactor(environ).redact
    assert redact(text) == redact(redact(text)) == "${" + list(environ)[-1] + "}"


def all_that_was_written(program, receiver, *outputs):
    files = [path.read_bytes().decode(errors="replace") for path in program.recording.rglob("*.jsonl")]
    formats = ("text", "json", "markdown", "html", "csv")
    reports = [program.run("report", program.recording, "--format", name).stdout for name in formats]
    return "\n".join([*files, *reports, *outputs, repr(receiver.spans())])


def test_a_steps_secrets_are_taken_out_by_its_own_processes(simulated, receiver):
    source = """
        import os, pytest
        token = os.environ.pop("HF_TOKEN")
        os.environ["LOADED_PASSWORD"] = loaded = token[::-1]

        @pytest.mark.parametrize("secret", [token, loaded, "x" * 1980 + token])
        def test_it(secret):
            if secret == token:
                raise RuntimeError("CUDA error: out of memory")
    """
    write_tests(simulated, source)
    simulated.run("start", "--pid", os.getpid(), "--endpoint", receiver.url, "--test-spans")
    for secret in (SECRET, "the next " + SECRET.upper()):
        simulated.run("mark", f"log in with {secret}", HF_TOKEN=secret)
        simulated.run("test", "--name", f"fetch {secret}", "true", HF_TOKEN=secret)
        command = ("--name", secret, "--tests", "--", *PYTEST, *QUIET)
        simulated.run("run", *command, HF_TOKEN=secret, status=1)
    log = simulated.run("stop", "--exit-status", 1).stderr
    written = all_that_was_written(simulated, receiver, log).lower()
    assert SECRET[:6] not in written
    assert SECRET[::-1] not in written
    ids = [test["id"] for test in simulated.report()["tests"]]
    assert ids[:3] == [
        "fetch ${HF_TOKEN}",
        "test_it.py::test_it[${HF_TOKEN}]",
        "test_it.py::test_it[${LOADED_PASSWORD}]",
    ]
    assert ids[:4] == ids[4:]
    assert "${hf_token}" in repr(receiver.spans()).lower()


def test_a_matrix_value_a_name_and_resource_attributes_lose_their_secrets(simulated, receiver):
    variables = {
        **GITHUB,
        "HF_TOKEN": SECRET,
        "CI_GPU_GITHUB_MATRIX": json.dumps({"gpu": "h100", "token": SECRET}),
        "GITHUB_REF_NAME": f"try-{SECRET}",
        "OTEL_RESOURCE_ATTRIBUTES": f"team=ml,login=as%20{SECRET},api.key=another-{SECRET[::-1]}",
        "OTEL_SERVICE_NAME": SECRET,
        "CI_GPU_ENDPOINT": receiver.url,
    }
    log = simulated.run("run", "true", **variables).stderr
    doctor = simulated.run("doctor", "--job-name", SECRET, **variables).stdout
    written = all_that_was_written(simulated, receiver, log, doctor)
    assert SECRET not in written
    assert SECRET[::-1] not in written
    assert simulated.report(simulated.recording)["job"]["key"].endswith("(h100, ${HF_TOKEN})")
    assert {span.resource["team"] for span in receiver.spans()} == {"ml"}
