import pytest


@pytest.fixture(autouse=True, scope="session")
def _needs_the_switch(request):
    if not request.config.getoption("integration"):
        pytest.skip("run by scripts/test --integration")
