"""The values of the job's secret variables reach no recording, report, baseline, log or span."""

import json
import os
import subprocess
import sys

import pytest

from ci_gpu.ci.identity import identify_job
from ci_gpu.inprocess.redaction import Redactor
from tests.ci.jobs import BUILDKITE, GITHUB, GITLAB
from tests.pytest_plugin.suite import LEAN, PYTEST, write_tests
from tests.support.program import ROOT

SECRET = "s3cr3t-value"
RANDOM = "Zq7xK2mV9pLw4RtY8uNc3BhD"


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "hf_token", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "OPENAI_KEY", "PGPASSWORD"),
        *("GH_PAT", "SENTRY_DSN", "INPUT_HF-TOKEN", "DB_PASS", "HF_TOKEN_READ", "DEPLOY_CREDS_PSW"),
        *("GITHUB_PAT_RO", "DB_PASS_RO", "DB_PW", "MYSQL_PWD", "OPENAI_KEY_CI", "ANTHROPIC_KEY_2"),
        *("KEY_OPENAI", "PAT_RO", "MODEL_KEY", "privateKey"),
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
        ("MODEL_KEY", "llama-7b"),
        ("MODEL_KEY", "meta-llama/Llama-3.1-8B-Instruct"),
        ("PW_BROWSER", "chromium"),
        ("PASS_RATE", "0.9500"),
        ("AUTH_MODE", "kerberos"),
        ("GIT_CONFIG_KEY_0", "safe.directory"),
        ("GITHUB_REF_NAME", "sk-learn-upgrade-to-the-next-release"),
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
        ({"A_TOKEN": "abcdef", "B_TOKEN": "abcdefgh"}, "abcdefgh"),
        ({"DATABASE": "postgres://ci:p%40ssword@db/x"}, "p@ssword"),
        ({"OPENAI": f"sk-proj-{RANDOM}"}, f"sk-proj-{RANDOM}"),
        ({"CLAUDE": f"sk-ant-api03-{RANDOM}"}, f"sk-ant-api03-{RANDOM}"),
        ({"REMOTE": f"https://{RANDOM}@git.example/a"}, RANDOM),
        ({"REMOTE": "https://madeup@git.example/a"}, "madeup"),
        ({"REMOTE": f"redis://{RANDOM}:@cache.example"}, RANDOM),
        ({"DATA": "https://data.example/a?v=123456&token=made%2Fup#top"}, "made/up"),
        ({"DATA": f"https://data.example/a?X-Amz-Signature={'3f' * 32}"}, "3f" * 32),
        ({"DATA": f"https://data.example/a?sig={RANDOM}"}, RANDOM),
        ({"A_URL": f"https://{RANDOM}@git.example/a", "B_TOKEN": RANDOM}, RANDOM),
        ({"HUB": "hf_" + "aB" * 17}, "hf_" + "aB" * 17),
        ({"BUILDKITE_REDACTED_VARS": "*_X, LICENCE*", "LICENCE_1": "abcdefgh"}, "abcdefgh"),
        ({"A_SECRET": "SECRET"}, "SECRET"),
    ],
)
def test_it_is_found_in_any_spelling_and_a_second_pass_changes_nothing(environ, text):
    redact = Redactor(environ).redact
    assert redact(text) == redact(redact(text)) == "${" + list(environ)[-1] + "}"


KEY_FILE = "first line of the key\nsecond line of the key\n"
ACCOUNT = json.dumps(
    {"type": "service_account", "client_id": 123456789, "private_key": KEY_FILE, RANDOM: ["abcdefgh"]},
    indent=1,
)


@pytest.mark.parametrize(
    ("environ", "text", "redacted"),
    [
        ({"A_TOKEN": KEY_FILE}, "second line of the key", "${A_TOKEN#3}"),
        ({"API_KEYS": f"{RANDOM},{RANDOM[::-1]}"}, f"{RANDOM} {RANDOM[::-1]}", "${API_KEYS#2} ${API_KEYS#3}"),
        ({"CI_GPU_HEADERS": "a=b,authorization=Bearer%20abcdefgh"}, "abcdefgh", "${CI_GPU_HEADERS#3}"),
        ({"URL": f"https://{RANDOM}:{SECRET}@a.example"}, f"{SECRET} {RANDOM}", "${URL} ${URL#2}"),
        ({"URL": "postgres://tester:abcdefgh@db/x?mode=verify"}, "tester verify", "tester verify"),
        ({"GCP_CREDENTIALS": ACCOUNT}, "123456789", "${GCP_CREDENTIALS.client_id}"),
        ({"GCP_CREDENTIALS": ACCOUNT}, "second line of the key", "${GCP_CREDENTIALS.private_key#3}"),
        ({"GCP_CREDENTIALS": ACCOUNT}, "service_account abcdefgh", "service_account ${GCP_CREDENTIALS.3.0}"),
        (
            {"APP": '{"db": {"host": "db-one", "password": "abcdef"}}'},
            "db-one abcdef",
            "db-one ${APP.db.password}",
        ),
        ({"EOS_TOKEN": "<|end|>", "CI_GPU_PUBLIC_VARS": "a, eos_*"}, "<|end|>", "<|end|>"),
        ({"HF_TOKEN": SECRET, "COPY": SECRET, "CI_GPU_PUBLIC_VARS": "COPY"}, SECRET, "${HF_TOKEN}"),
    ],
)
def test_the_parts_of_a_value_stay_apart_and_what_is_public_stays(environ, text, redacted):
    redact = Redactor(environ).redact
    assert redact(text) == redact(redact(text)) == redacted


@pytest.mark.parametrize(
    ("value", "test_id", "redacted"),
    [
        ("postgres", "postgres/test_postgres.py::test_postgres_up", None),
        ("postgres", "tests/test_01_postgres.py", None),
        ("testing", "testing/test_a.py::test_testing[testing]", "testing/test_a.py::test_testing[${DB_PW}]"),
        ("postgres", "a.py::Postgres::test_login_0_postgres", "a.py::Postgres::test_login_0_${DB_PW}"),
        ("hunter22", "a.py::test_login_hunter22", "a.py::test_login_${DB_PW}"),
        ("ab[cdef", "a.py::test_ab[cdef", "a.py::test_${DB_PW}"),
    ],
)
def test_an_ordinary_word_stays_in_the_names_that_the_source_gives(value, test_id, redacted):
    assert Redactor({"DB_PW": value}).redact_test_id(test_id) == (redacted or test_id)


def leg(matrix, **variables):
    return identify_job(GITHUB | {"CI_GPU_GITHUB_MATRIX": json.dumps(matrix)} | variables).key


@pytest.mark.parametrize(
    ("matrix", "variables", "values"),
    [
        ({"model": "llama-7b"}, {"MODEL_KEY": "llama-7b"}, "llama-7b"),
        ({"variant_key": "mixtral-8x7b"}, {"VARIANT_KEY": "mixtral-8x7b"}, "mixtral-8x7b"),
        ({"db": "postgres"}, {"DB_PASSWORD": "postgres"}, "postgres"),
        ({"pass": "backward", "token": "PROD_TOKEN", "n": 2}, {}, "backward, PROD_TOKEN, 2"),
        ({"gpu": "l4", "api_key": "made-up-key"}, {}, "l4, ${api_key}"),
        ({"gpu": "l4", "api_key": RANDOM}, {"A_TOKEN": RANDOM}, "l4, ${api_key}"),
        ({"db": {"password": "postgres", "pass": "hunter22"}}, {}, "${password}, ${pass}"),
        ({"gpu": "l4", "pin": 123456}, {"DB_PW": "123456"}, "l4, ${DB_PW}"),
        ({"eos_token": "<|end|>"}, {"CI_GPU_PUBLIC_VARS": "eos_token"}, "<|end|>"),
    ],
)
def test_a_legs_key_loses_only_its_secrets(matrix, variables, values):
    assert leg(matrix, **variables) == f"Tests/unit ({values})"


@pytest.mark.parametrize(("system", "variable"), [(BUILDKITE, "BUILDKITE_LABEL"), (GITLAB, "CI_JOB_NAME")])
def test_the_legs_of_other_systems_keep_their_keys_too(system, variable):
    named = system | {variable: "postgres: [llama-7b]"}
    secrets = {"VARIANT_KEY": "llama-7b", "POSTGRES_PASSWORD": "postgres"}
    assert identify_job(named | secrets).key == identify_job(named).key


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
        command = ("--name", secret, "--tests", "--", *PYTEST, *LEAN)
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


def test_a_password_that_is_a_word_renames_no_file_and_no_function(simulated):
    source = """
        import os, pytest

        @pytest.mark.parametrize("password", [os.environ["POSTGRES_PASSWORD"]])
        def test_postgres_login(password):
            pass
    """
    write_tests(simulated, source, "test_postgres.py")
    simulated.run("run", "--tests", "--", *PYTEST, *LEAN, POSTGRES_PASSWORD="postgres")
    [test] = simulated.report()["tests"]
    assert test["id"] == "test_postgres.py::test_postgres_login[${POSTGRES_PASSWORD}]"


def test_a_matrix_value_a_name_and_resource_attributes_lose_their_secrets(simulated, receiver):
    variables = {
        **GITHUB,
        "HF_TOKEN": SECRET,
        "CI_GPU_GITHUB_MATRIX": json.dumps({"gpu": "h100", "login": SECRET, "api_key": RANDOM}),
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
    assert RANDOM not in written
    assert simulated.report(simulated.recording)["job"]["key"].endswith("(h100, ${HF_TOKEN}, ${api_key})")
    assert {span.resource["team"] for span in receiver.spans()} == {"ml"}


@pytest.mark.parametrize(
    ("code", "is_loaded"),
    [
        ("Redactor({'HF_TOKEN': 'hf_aB3-aB3aB3'})", False),
        ("Redactor({'HF_TOKEN': 'aB3/aB3+aB3'})", True),
        ("from ci_gpu.inprocess.ids import Namer; Namer()", True),
    ],
    ids=["a command", "a secret that a URL escapes", "inside a job, before a test can mock it"],
)
def test_urllib_is_loaded_only_if_it_may_be_needed(code, is_loaded):
    program = f"from ci_gpu.inprocess.redaction import Redactor; {code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-Sc", program], cwd=ROOT, env={}, text=True).split()
    assert ("urllib.parse" in loaded) == is_loaded
