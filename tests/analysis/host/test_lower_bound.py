"""RAM that is summed over processes is a lower bound, and nothing takes it for the whole."""

import pytest

from ci_gpu.cli.main import main
from ci_gpu.model.units import GIB
from tests.analysis.findings.test_findings import FULL_HOST, hosted


def record(tmp_path, host, *, is_lower_bound):
    hosted([50] * 5, host | {"memory_is_lower_bound": is_lower_bound}).write(tmp_path / "job")
    return str(tmp_path / "job")


@pytest.mark.parametrize("is_lower_bound", [True, False])
@pytest.mark.parametrize(
    ("report_format", "words"),
    [
        ("text", "The job held at least "),
        ("markdown", "peak at least "),
        ("html", "Host memory, at least"),
        ("json", '"memory_is_lower_bound":true'),
    ],
)
def test_each_format_says_so(tmp_path, capfd, report_format, words, is_lower_bound):
    recording = record(tmp_path, FULL_HOST, is_lower_bound=is_lower_bound)
    assert main(["report", recording, "--format", report_format], {}) == 0
    assert (words in capfd.readouterr().out.replace('": ', '":')) == is_lower_bound


@pytest.mark.parametrize(
    ("host", "is_lower_bound", "status"),
    [
        (FULL_HOST, True, 1),
        (FULL_HOST | {"memory_bytes": 4 * GIB}, True, 3),
        (FULL_HOST | {"memory_bytes": 4 * GIB}, False, 0),
        ({}, True, 0),
    ],
    ids=["it is enough", "it may be the job's", "it is a neighbour's", "there is no shortage"],
)
def test_a_shortage_is_not_put_down_to_others_on_a_lower_bound(tmp_path, host, is_lower_bound, status):
    recording = record(tmp_path, host, is_lower_bound=is_lower_bound)
    assert main(["check", recording, "--fail-on", "host_near_oom"], {}) == status
