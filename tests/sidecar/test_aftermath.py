"""A Python command that a script goes past is not blamed for the job's failure."""

import sys

import pytest

PROBE = f"{sys.executable} -c 'raise MemoryError' 2>/dev/null"
# The next command fails only once the sampler has seen it, however slow the machine is.
NEXT = 'sh -c "until grep -rqs has_script_gone_on.:.true $CI_GPU_INBOX; do sleep 0.1; done; exit 1"'


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{PROBE} || true; {NEXT}; exit $?", "other"),
        (f"{PROBE} || true; exec {NEXT}", "other"),
        (f"{PROBE} || true; false", "other"),
        (f"set -e; {PROBE}; echo never", "host_out_of_memory"),
    ],
    ids=["another command", "exec", "only built-in commands", "it fails with the command"],
)
def test_whether_the_script_went_on(simulated, script, cause):
    simulated.run("run", "--python-hook", "--", "sh", "-c", script, status=1)
    assert simulated.report()["verdict"]["cause"] == cause
