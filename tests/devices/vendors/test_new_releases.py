"""Tools whose flags, headings, tables and words for "nothing" have changed."""

import json

import pytest

from ci_gpu.devices import gaudi, metax
from ci_gpu.devices.scrub import Scrubber
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Process
from ci_gpu.model.records import Fault
from tests.devices.vendors import layouts
from tests.devices.vendors.layouts import CARDS, DOUBLE_RULE, HELD_MIB, MIB, RULE
from tests.devices.vendors.machine import figures_of, read_all
from tests.devices.vendors.test_parsers import PARSERS, read
from tests.support.program import Program
from tests.support.replay import replay

TABLES = (layouts.npu_smi, layouts.hl_smi, layouts.ixsmi, layouts.cnmon, layouts.mx_smi, layouts.gmi_table)
OTHER_TABLE = "\n".join(
    ["", RULE, "| Links of board 7 |", RULE, "| Port | Peer |", DOUBLE_RULE, "| 0 | 2 |", RULE, "", ""]
)


def devices(program):
    return json.loads(program.run("devices", "--json").stdout)["devices"]


@pytest.mark.parametrize("layout", TABLES)
@pytest.mark.parametrize("place", ["first", "between", "last"])
def test_an_unknown_table_costs_only_itself(layout, place):
    text = layout(CARDS)
    at = {"first": 0, "between": text.index(f"{RULE}\n{RULE}") + len(RULE) + 1, "last": len(text)}[place]
    assert PARSERS[layout](text[:at] + OTHER_TABLE + text[at:]) == PARSERS[layout](text)


def test_hygons_plain_table_ends_where_another_begins():
    text = layouts.hy_smi_table(CARDS)
    assert read(layouts.hy_smi_table, text + "DCU  Link  Peer\n0  up  2\n") == read(
        layouts.hy_smi_table, text
    )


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
    done = machine.program.run("wait", "--free", "1GiB", "--timeout", "0")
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


def hl_smi_with_events(count):
    text = layouts.hl_smi(CARDS[:1]).replace("Uncorr. ECC ", "Uncor-Events").replace("73%  N/A", "73%  38%")
    return text.replace("   0  |", f"   {count}  |")


def test_gaudis_share_of_memory_is_no_compute_mode():
    assert "compute_mode" not in gaudi.parse_table(hl_smi_with_events(0))[0].inventory


def test_gaudis_new_events_are_a_fault_and_its_old_ones_are_not(machine):
    program, check = machine.program, ("check", "--fail-on", "hardware_fault", "--min-coverage", "0")
    machine.tool("hl-smi").answer("", hl_smi_with_events(2))
    sidecar = program.watch()
    program.wait_for_samples(3)
    program.stop(sidecar)
    assert program.run(*check).stderr == "ci-gpu: within budget\n"
    sidecar = program.watch()
    program.wait_for_samples(3)
    machine.tool("hl-smi").answer("", hl_smi_with_events(5))
    assert program.wait_for_record(Fault).code == 3
    program.stop(sidecar)
    program.run(*check, status=1)


def sliced_mx_smi(*slices):
    """GPU 0 is sliced, and its process runs on slice 3."""
    text = layouts.mx_smi(CARDS[:2]).replace("73%     Disabled", "73%     Enabled")
    header = "| Minor   GPU   sGPU-Id   Compute | Vram Quota | sGPU-Util |"
    rows = [f"| 01{at}   0   {at}   25% | {100 * at}/8000 MiB | {at}% |" for at in slices]
    table = (
        "\n".join(["", RULE, "| Sliced GPU |", RULE, header, DOUBLE_RULE, *rows, RULE, ""]) if slices else ""
    )
    return text.replace(f"{RULE}\n{RULE}", f"{RULE}\n{table}\n{RULE}").replace(
        "|  0        4242", "|  0-s3  4242"
    )


def test_a_lone_metax_slice_has_its_own_figures(machine):
    machine.tool("mx-smi").answer("", sliced_mx_smi(3))
    source, (found, _) = machine.open("mx-smi")
    card = f"metax-{CARDS[0].address}"
    assert [(d.index, d.parent_uuid) for d in found] == [(0, card), (1, None)]
    assert found[0].uuid == f"{card}-s3"
    assert list(map(figures_of, read_all(source, found))) == [
        (3, 300 * MIB, 8000 * MIB, None, None),
        CARDS[1].figures,
    ]
    for text in (sliced_mx_smi(3), Scrubber({}).text(sliced_mx_smi(3))):
        assert metax.parse_table(text)[0].processes == [Process(4242, HELD_MIB * MIB)]
    assert metax.parse_table(sliced_mx_smi(2))[0].processes == []


def test_a_renamed_column_of_slices_costs_its_figure_and_says_so():
    sliced, whole = metax.parse_table(sliced_mx_smi(3).replace("Vram Quota", "Vram Share"))
    assert (sliced.reading.utilization, sliced.reading.memory_used_bytes) == (3, None)
    assert "no known heading for memory" in sliced.warnings[0]
    assert whole.warnings == ()


@pytest.mark.parametrize("slices", [(), (2, 3)])
def test_a_shared_metax_card_says_whose_figures_they_may_be(machine, slices):
    machine.tool("mx-smi").answer("", sliced_mx_smi(*slices))
    program = machine.program
    assert "neighbour" not in program.run("devices", CUDA_VISIBLE_DEVICES="1").stderr
    sidecar = program.watch(CUDA_VISIBLE_DEVICES="0")
    program.wait_for_samples(2)
    program.stop(sidecar)
    report = program.report()
    assert report["devices"][0]["utilization"]["max"] == 73
    assert [warning for warning in report["warnings"] if "may be a neighbour's" in warning]


def install_xpu_smi_2(machine, cards):
    header = "Timestamp, DeviceId, utilization.gpu (%), power.draw (W), clocks.current.graphics (MHz), "
    header += "temperature.gpu (C), memory.used (MiB)\n"
    rows = (
        f"08:00:00.250, {c.number}, {c.load}.00, {c.watts}.00, 1900, {c.celsius}.00, {c.used_mib}.00000001\n"
        for c in cards
    )
    dump, tool = header + "".join(rows), machine.tool("xpu-smi")
    tool.answer("dump * -m *", stderr="[Error] The following arguments were not expected: -m\n", status=1)
    tool.answer("dump --metrics * --number 2", dump)
    tool.answer(f"dump {'-d 0 ' * (len(cards) == 1)}--metrics 0,1,2,3,18 --interval 1", dump, every_s=0.05)
    machine.install("xpu-smi", cards)
    return tool


@pytest.mark.parametrize("cards", [CARDS[:1], CARDS])
def test_xpu_smi_2(machine, cards):
    install_xpu_smi_2(machine, cards)
    source, (found, _) = machine.open("xpu-smi")
    readings = read_all(source, found)
    assert [(figures_of(r), r.clock_mhz) for r in readings] == [(card.figures, 1900) for card in cards]


def test_xpu_smi_2_gives_its_own_reason_and_not_the_refused_flags(machine):
    tool = install_xpu_smi_2(machine, CARDS)
    tool.answer("dump --metrics 0,1,2,3,18 --interval 1", stderr="[Error] permission denied\n", status=1)
    with pytest.raises(SourceError, match="permission denied"):
        machine.open("xpu-smi")


def test_xpu_smi_2_survives_a_capture(machine, tmp_path):
    install_xpu_smi_2(machine, CARDS)
    machine.program.run("doctor", "--capture", tmp_path / "capture.json")
    other = Program(tmp_path / "elsewhere")
    replay(tmp_path / "capture.json", other)
    try:
        assert [device["utilization"] for device in devices(other)] == [card.load for card in CARDS]
    finally:
        other.close()
