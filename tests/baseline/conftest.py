import pytest

from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.comparing.compare import compare_with_baseline, compare_with_run
from ci_gpu.baseline.storage.file import Baseline
from tests.fleet.conftest import call, save  # noqa: F401


@pytest.fixture(params=["baseline", "plain", "compressed"])
def compare(request, monkeypatch):
    """Compares two reports, through a baseline, directly, and as runs with very many tests are compared."""
    if request.param == "compressed":
        monkeypatch.setattr("ci_gpu.baseline.many_tests.MOST_PLAIN_TESTS", 0)

    def compare(before, now):
        if request.param != "baseline":
            return compare_with_run([now], [before])
        baseline = Baseline("main")
        assert add(baseline, [Candidate.of("main", before)], pytest.fail) == 1
        return compare_with_baseline([now], baseline)

    return compare
