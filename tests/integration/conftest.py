import pytest

from tests.integration.network import PrivateNetwork


@pytest.fixture(autouse=True, scope="session")
def _needs_the_switch(request):
    if not request.config.getoption("integration"):
        pytest.skip("run by scripts/test --integration")


@pytest.fixture(scope="module")
def network(_needs_the_switch):
    network = PrivateNetwork()
    yield network
    network.close()
