import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_gpu.analysis.build_report import build_report
from ci_gpu.recording.limits import MemoryLimit
from ci_gpu.recording.reader import open_recording
from ci_gpu.report.formats import json_report
from ci_gpu.report.formats.json_stream import JsonReader
from ci_gpu.settings.declarations import Settings
from tests.compatibility.interface import SAMPLE
from tests.support.recordings import rendered

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


def stream(text):
    return io.BufferedReader(io.BytesIO(text.encode()))


def test_a_report_comes_back_from_its_json_whole():
    text = rendered(json_report, build_report(open_recording(str(SAMPLE / "recording")), Settings()))
    (report,) = json_report.read(stream(text))
    assert all((report.tests, report.phases, report.gaps, report.faults, report.findings))
    assert json.loads(rendered(json_report, report)) == json.loads(text)


def test_the_first_releases_report_loses_no_key():
    old = json.loads(text := (SAMPLE / "report.json").read_text())
    new = json.loads(rendered(json_report, *json_report.read(stream(text))))
    assert (new["gaps"], new["verdict"], new["host"], new["idle_causes_s"]) == (old["gaps"], None, None, None)
    for key in ("phases", "tests"):
        assert new[key] == [dict.fromkeys(new[key][0]) | item for item in old[key]]
    assert [a | b for a, b in zip(old["devices"], new["devices"], strict=True)] == [
        b | a for a, b in zip(old["devices"], new["devices"], strict=True)
    ]


@pytest.mark.parametrize("padding", [0, 65_500, 65_520, 65_530])
@given(st.lists(SCALARS | st.lists(SCALARS), max_size=9))
def test_a_value_may_lie_across_two_reads(padding, items):
    reader = JsonReader(stream(" " * padding + json.dumps(items)), MemoryLimit())
    assert reader.take("[")
    assert [reader.value() for _ in reader.items()] == items
