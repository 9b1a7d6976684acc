"""Output that is cut, shuffled, garbled or laid out anew gives the right figures or none."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ci_gpu.devices import cambricon, gaudi, hygon, metax
from ci_gpu.devices.amd import amd_smi, rocm_tool
from ci_gpu.devices.ascend import npu_smi
from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout
from ci_gpu.devices.iluvatar import ixsmi
from ci_gpu.devices.intel.dump import DumpParser
from ci_gpu.devices.mthreads import gmi
from ci_gpu.devices.source import Absent
from ci_gpu.model.devices import Process
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, HELD_MIB, MIB
from tests.devices.stand_ins.machine import figures_of


def parse_dump(text):
    latest = DumpParser().parse(text.split("\n")[:-1])
    return [DeviceRow(number, reading=reading) for (number, _), reading in latest.items()]


PARSERS = {
    layouts.npu_smi: npu_smi.parse_table,
    layouts.npu_smi_duo: npu_smi.parse_table,
    layouts.hl_smi: gaudi.parse_table,
    layouts.hl_smi_csv: gaudi.parse_query,
    layouts.ixsmi: ixsmi.parse_table,
    layouts.ixsmi_csv: ixsmi.Ixsmi.forms[0].parse,
    layouts.cnmon: cambricon.parse_table,
    layouts.mx_smi: metax.parse_table,
    layouts.gmi_table: gmi.parse_table,
    layouts.gmi_json: gmi.parse_json,
    layouts.rocm_smi: rocm_tool.RocmSmi.forms[0].parse,
    layouts.hy_smi_json: hygon.HySmi.forms[0].parse,
    layouts.hy_smi_table: hygon.parse_table,
    layouts.amd_smi_metric: amd_smi.parse_metric,
    layouts.xpu_smi_dump: parse_dump,
}
each_layout = pytest.mark.parametrize("layout", PARSERS, ids=lambda layout: layout.__name__)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def read(layout, text):
    try:
        rows = PARSERS[layout](text)
    except (UnknownLayout, Absent):
        return {}
    found = {row.number: figures_of(plausible(row.reading)) for row in rows}
    return found if len(found) == len(rows) else {}  # a source refuses numbers that repeat


def assert_true_or_absent(found):
    for number, figures in found.items():
        assert all(
            figure in (None, true) for figure, true in zip(figures, CARDS[number].figures, strict=True)
        )


@each_layout
def test_cut_anywhere(layout, pytestconfig):
    """Cuts deep inside padding or a rule are all alike, so only --long tries each of them."""
    text = layout(CARDS)
    tries_all = pytestconfig.getoption("long")
    for length in range(len(text)):
        is_deep_in_filler = text[length - 2 : length + 2] in ("    ", "----", "====")
        if tries_all or not is_deep_in_filler:
            assert_true_or_absent(read(layout, text[:length]))


@each_layout
@seeded
@given(data=st.data())
def test_lines_swapped_dropped_or_repeated(layout, data):
    """Two devices' lines of the same shape can't be told apart, so only a figure's kind is checked."""
    # In indented JSON, a value that moves to another key makes another good document.
    lines = re.sub(r'\n *("value"|"unit")', r"\1", layout(CARDS)).splitlines(keepends=True)
    places = st.integers(0, len(lines) - 1)
    for one, other, action in data.draw(st.lists(st.tuples(places, places, st.integers(0, 2)), max_size=4)):
        lines[one], lines[other] = (
            (lines[other], lines[one]),
            ("", lines[other]),
            (lines[other], lines[other]),
        )[action]
    for figures in read(layout, "".join(lines)).values():
        for kind, figure in enumerate(figures):
            assert figure is None or figure in [card.figures[kind] for card in CARDS]


@each_layout
@seeded
@given(data=st.data())
def test_garbled(layout, data):
    """Noise is put in and nothing taken out, since a number that loses a digit is just another number."""
    text = layout(CARDS)
    noise = st.text("|,\n\0\x1b{}[]\"':/%x#²٣\ufffd", min_size=1, max_size=3)
    place = data.draw(st.integers(0, len(text)))
    inserted = data.draw(noise)
    assume(not ("\n" in inserted and text[place - 1 : place].isdigit()))  # that takes digits off a number
    assert_true_or_absent(read(layout, text[:place] + inserted + text[place:]))


@each_layout
def test_line_ends_and_chatter_change_nothing(layout):
    text = layout(CARDS)
    expected = read(layout, text)
    assert len(expected) == len(CARDS)
    assert read(layout, text.replace("\n", "\r\n")) == expected
    assert read(layout, f"[WARNING] 2 plugins, both old\n\n{text}\nbye\n") == expected


@each_layout
@pytest.mark.parametrize("blank", ["N/A", "-"])
def test_a_placeholder_costs_only_its_figure(layout, blank):
    text, expected = layout(CARDS), read(layout, layout(CARDS))
    for spelling in ("61.00", "61.0C", "61.0", "61 C", "61C", '"value": 61', "61"):
        text = text.replace(spelling, f'"value": "{blank}"' if "value" in spelling else blank)
    assert read(layout, text) == expected | {0: (*expected[0][:3], None, expected[0][4])}


def test_columns_go_by_their_headings():
    text = layouts.npu_smi(CARDS[1:2]).replace("Power(W)    Temp(C)", "Temp(C)    Power(W)")
    assert read(layouts.npu_smi, text) == {1: (0, 0, 32768 * MIB, 52, 34)}
    csv = "memory.used [GiB], index, temperature.gpu\n2, 0, 40\n"
    assert read(layouts.ixsmi_csv, csv) == {0: (None, 2048 * MIB, None, 40, None)}


@pytest.mark.parametrize(
    ("layout", "old", "new"),
    [
        (layouts.npu_smi_duo, "Chip    Device", "Chip    Logic-ID"),
        (layouts.cnmon, "Card ", "Unit "),
        (layouts.mx_smi, "GPU-State", "Memory-Usage"),
        (layouts.hy_smi_table, "Perf", "Perf Level"),
        (layouts.ixsmi_csv, " C,", " C, 5,"),
        (layouts.amd_smi_metric, 'usage"', 'use"'),
        (layouts.xpu_smi_dump, "GPU Frequency (MHz)", "TileId"),
        (layouts.gmi_json, '"GPU":', '"Cards":'),
    ],
)
def test_an_unknown_layout_is_refused(layout, old, new):
    with pytest.raises(UnknownLayout):
        PARSERS[layout](layout(CARDS).replace(old, new))


def test_escapes_in_scanned_json_are_decoded():
    text = layouts.rocm_smi(CARDS).replace("Instinct", r"Instinct\u2122")
    assert PARSERS[layouts.rocm_smi](text)[0].name == "Instinct™ MI300X"


def test_a_tables_inventory():
    assert ixsmi.parse_table(layouts.ixsmi(CARDS))[0].inventory == {
        "driver_version": "4.2.1",
        "runtime_version": "10.2",
        "pci_address": CARDS[0].address,
        "power_limit_w": 350,
        "fan_percent": 15,
        "compute_mode": "Default",
    }


def test_a_column_after_a_processs_memory_is_not_taken_for_it():
    text = layouts.npu_smi(CARDS).replace("memory(MB)      |", "memory(MB) | Process id in container |")
    text = text.replace(f"{HELD_MIB}     |", f"{HELD_MIB} | 31 |")
    for output in (text, *map(Scrubber({}).text, (text, text.replace(layouts.COMMAND, "")))):
        assert npu_smi.parse_table(output)[0].processes == [Process(CARDS[0].pid, HELD_MIB * MIB)]
    text = layouts.ixsmi(CARDS).replace("Usage(MiB) |", "Usage(MiB)  SM(%) |")
    assert ixsmi.parse_table(text.replace(f"{HELD_MIB} ", f"{HELD_MIB} 31 "))[0].processes is None


def test_a_fans_sentinel_is_absent():
    assert "fan_percent" not in ixsmi.parse_table(layouts.ixsmi(CARDS).replace("15%", "65535%"))[0].inventory


def test_a_process_table_that_is_cut_short_is_unknown():
    text = layouts.hl_smi(CARDS)
    assert [len(row.processes) for row in gaudi.parse_table(text)] == [1, 0, 0]
    assert [row.processes for row in gaudi.parse_table(text[: text.rindex("+-")])] == [None] * 3
