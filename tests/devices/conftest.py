import pytest


@pytest.fixture
def program(program):
    """The host's metrics are much of a sampler's work, and these tests are about its devices."""
    program.env["CI_GPU_HOST_METRICS"] = "0"
    return program
