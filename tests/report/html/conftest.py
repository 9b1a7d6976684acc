import pytest
from playwright.sync_api import expect

from tests.report.html.browser import chromium, watched_pages, write_page
from tests.support.program import TIMEOUT_S

expect.set_options(timeout=TIMEOUT_S * 500)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    with watched_pages(browser) as opener:
        yield opener


@pytest.fixture
def show(open_page, tmp_path):
    return lambda recording, **options: open_page(write_page(recording, tmp_path).as_uri(), **options)
