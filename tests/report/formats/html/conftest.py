from functools import cache

import pytest
from playwright.sync_api import expect

from tests.report.formats.html.browser import Windows, chromium, write_page
from tests.support.waiting import TIMEOUT_S

expect.set_options(timeout=TIMEOUT_S * 500)


@pytest.fixture(scope="package")
def windows():
    with chromium() as browser:
        yield Windows(browser)


@pytest.fixture
def open_page(windows):
    """Gives a function that opens an address. A script's error, a refusal or a request fails the test."""
    windows.errors.clear()
    yield windows.open
    windows.release_all()
    assert windows.errors == []


@pytest.fixture(scope="package")
def shared_page(tmp_path_factory):
    """Writes the page of the recording that a function makes, once for all the tests that show it."""
    return cache(lambda make_recording: write_page(make_recording(), tmp_path_factory.mktemp("page")))


@pytest.fixture
def show(open_page, shared_page, tmp_path):
    """Opens the page of a recording, or of a function that makes one. `address` is what follows its name."""

    def show(recording, address="", **options):
        path = shared_page(recording) if callable(recording) else write_page(recording, tmp_path)
        return open_page(path.as_uri() + address, **options)

    return show
