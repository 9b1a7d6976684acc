from tests.fleet.conftest import call  # noqa: F401
