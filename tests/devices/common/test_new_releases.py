"""Tools whose flags, headings, tables and words for "nothing" have changed."""

import pytest

from tests.devices.common.test_parsers import PARSERS, read
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, DOUBLE_RULE, RULE

TABLES = (layouts.npu_smi, layouts.hl_smi, layouts.ixsmi, layouts.cnmon, layouts.mx_smi, layouts.gmi_table)
OTHER_TABLE = "\n".join(
    ["", RULE, "| Links of board 7 |", RULE, "| Port | Peer |", DOUBLE_RULE, "| 0 | 2 |", RULE, "", ""]
)


@pytest.mark.parametrize("layout", TABLES)
@pytest.mark.parametrize("place", ["first", "between", "last"])
def test_an_unknown_table_costs_only_itself(layout, place):
    text = layout(CARDS)
    at = {"first": 0, "between": text.index(f"{RULE}\n{RULE}") + len(RULE) + 1, "last": len(text)}[place]
    assert PARSERS[layout](text[:at] + OTHER_TABLE + text[at:]) == PARSERS[layout](text)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (layouts.npu_smi, {"AICore(%)": "AICore(%) Vector(%)", "| 73 ": "| 73  11 "}),
        (
            layouts.npu_smi,
            {
                "| Health ": "| Uptime | Health ",
                "| Bus-Id": "| | Bus-Id",
                "| OK": "| 3 d | OK",
                "| 0000": "| | 0000",
            },
        ),
        (layouts.hl_smi, {"| AIP-Util": "| Link Use  AIP-Util", "| 73%": "| 9 of 24  73%"}),
        (layouts.cnmon, {"Fan   Temp  ": "Fan   Max Temp   Temp  ", "21%  61C": "21%  95C  61C"}),
        (layouts.ixsmi, {"GPU  Name": "GPU  Name   Slot", "BI-V150  ": "BI-V150   A 7"}),
    ],
)
def test_a_new_column_costs_only_itself(layout, changes):
    text = changed = layout(CARDS[:1])
    for old, new in changes.items():
        assert old in changed
        changed = changed.replace(old, new)
    assert PARSERS[layout](changed) == PARSERS[layout](text)


@pytest.mark.parametrize(
    ("layout", "old", "new", "lost"),
    [
        (layouts.npu_smi, "Temp(C)", "Temp(F)", {3}),
        (layouts.npu_smi, "HBM-Usage(MB)", "HBM-Usage(GB)", {1, 2}),
        (layouts.cnmon, "Util ", "Load ", {0}),
        (layouts.mx_smi, "| Temp  ", "| Temp Limit  ", {3}),
        (layouts.hl_smi, "Memory-Usage", "Host Memory-Usage", {1, 2}),
    ],
)
def test_a_renamed_column_costs_its_figure_and_says_so(layout, old, new, lost):
    text = layout(CARDS[:1]).replace("0    / 0 ", "5    / 90").replace(old, new)
    assert read(layout, text) == {
        0: tuple(None if at in lost else f for at, f in enumerate(CARDS[0].figures))
    }
    assert "no known heading for" in PARSERS[layout](text)[0].warnings[0]


def test_a_gate_tells_of_a_heading_that_is_gone(machine):
    machine.tool("cnmon").answer("", layouts.cnmon(CARDS).replace("Util ", "Load "))
    done = machine.look("wait", "--free", "1GiB", "--timeout", "0")
    assert "3 GPUs ready (cnmon printed a table with no known heading for utilization;" in done.stderr


@pytest.mark.parametrize("layout", [*TABLES, layouts.hy_smi_table])
@pytest.mark.parametrize("nothing", ["NA", "--", "[N/A]", "Not Supported", "[Unknown Error]", "ERR!"])
def test_any_word_for_nothing_costs_only_its_figure(layout, nothing):
    text = layout(CARDS).replace("61.0C", nothing).replace("61C", nothing).replace(" 61 ", f" {nothing} ")
    expected = read(layout, layout(CARDS))
    assert read(layout, text) == expected | {0: (*expected[0][:3], None, expected[0][4])}


def test_a_word_for_nothing_may_stand_for_a_pair():
    text = layouts.mx_smi(CARDS[:1]).replace("12345/32768 MiB", "Not Available")
    assert read(layouts.mx_smi, text) == {0: (73, None, None, 61, 187)}
