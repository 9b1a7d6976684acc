import pytest

from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.comparing.compare import compare_with_baseline, compare_with_run
from ci_gpu.baseline.storage.file import Baseline
from tests.fleet.conftest import call, save  # noqa: F401


@pytest.fixture(params=["baseline", "plain"])
def compare(request):
    """Compares two reports, once through a baseline and once directly."""

    def compare(before, now):
        if request.param == "plain":
            return compare_with_run([now], [before])
        baseline = Baseline("main")
        assert add(baseline, [Candidate.of("main", before)], pytest.fail) == 1
        return compare_with_baseline([now], baseline)

    return compare
