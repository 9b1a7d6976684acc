import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_gpu.analysis.build_report import build_report
from ci_gpu.recording.limits import MemoryLimit
from ci_gpu.recording.reader import open_recording
from ci_gpu.report.formats import json_report, json_stream
from ci_gpu.report.formats.json_stream import JsonFile
from ci_gpu.settings.declarations import Settings
from tests.compatibility.interface import SAMPLE
from tests.support.recordings import rendered

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)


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


def items_of(text):
    file = JsonFile(stream(text), MemoryLimit(), long_lists=["items"])
    return [item for members in file.objects() for _, items in members for item in items]


@given(st.lists(SCALARS | st.lists(SCALARS), max_size=9), st.integers(0, 60))
def test_a_value_may_lie_across_two_reads(items, bytes_in_first_read):
    padding = " " * (json_stream._READ_BYTES - bytes_in_first_read)
    assert items_of('{"items":[0,' + padding + json.dumps(items) + "]}") == [0, items]


@pytest.mark.parametrize("bytes_in_first_read", range(13, 34, 4))
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a\udcffb\ud800c", "a?b?c"),  # bytes that were no UTF-8
        ("a\U0001f600", None),
        ("t[\\udcff]", None),  # as pytest escapes it
        ('t[{"a": NaN, "b": ""}]', None),
        (": NaN", None),
    ],
    ids=ascii,
)
def test_names_stay_as_they_are_wherever_a_read_ends(name, read, bytes_in_first_read):
    padding = " " * (json_stream._READ_BYTES - bytes_in_first_read)
    assert items_of('{"items":[0,' + padding + json.dumps(name) + "]}") == [0, read or name]


@pytest.mark.parametrize("padding", range(3))
def test_a_complaint_does_not_quote_the_file(padding):
    with pytest.raises(ValueError, match=r"^lexical error: invalid char in json text\.$"):
        items_of('{"items":["' + "€" * 40 + '"' + " " * padding + "?]}")
