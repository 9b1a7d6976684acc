import pytest


@pytest.fixture
def lean(program):
    """Leaves out the host's metrics and pytest's installed plugins, to save CPU in tests of other things."""
    program.env |= {"CI_GPU_HOST_METRICS": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
