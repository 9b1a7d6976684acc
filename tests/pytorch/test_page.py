"""What the HTML page is given to draw for tests on the real allocator."""

import json
import re
import zlib
from base64 import b64decode

from ci_gpu.model.units import GIB
from ci_gpu.report.formats.html.steps import size_code
from tests.pytest_plugin.suite import PYTEST, write_tests

SUITE = """
import pytest, torch
from tests.pytorch.job import take

@pytest.fixture(scope="module")
def model(): return take(30)

def test_brief_peak(model): take(20, 1); torch.cuda.empty_cache()
def test_fails_on_2(model): take(4, 2); assert False
"""


def test_a_test_is_drawn_on_its_own_gpu_under_a_line_that_reaches_its_need(program, stand_in):
    stand_in.add_gpus(3)
    write_tests(program, SUITE)
    program.run("run", "--tests", "--", *PYTEST, "-q", "-p", "no:cacheprovider", status=1)
    page = program.run("report", "--format=html").stdout
    packed = re.findall(r'<script id="packed-(\w+)" type="text/plain">([^<]*)', page)
    data = {name: json.loads(zlib.decompress(b64decode(text))) for name, text in packed}
    assert data["tests"]["devices"] == [[1], [2]]
    assert max(data["steps"][1]["memory"]) >= size_code(20 * GIB)
