"""The fast path that encodes a row, against `json` itself."""

import json

import pytest

from ci_gpu.inprocess.counter_row import CounterRow
from ci_gpu.inprocess.memory_json import encode_row

DEFAULTS = CounterRow("torch", 'None "of" these', "")
DISTINCT = CounterRow("jax", "uuid", "0000:1a:00.0", *range(1, len(CounterRow._fields) - 2))


@pytest.mark.parametrize("row", [DEFAULTS, DISTINCT._replace(is_used=True, kept_tensors=((512, 2), (4, 1)))])
def test_a_row_is_encoded_as_json_would(row):
    assert json.dumps(json.loads(encode_row(row))) == json.dumps(row)
