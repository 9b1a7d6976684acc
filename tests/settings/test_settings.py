import pytest

from ci_gpu.cli.main import COMMANDS, main
from ci_gpu.command.definition import SAMPLER_GROUPS
from ci_gpu.gates.budget import BUDGET_OPTIONS
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_duration_s, parse_size_bytes
from ci_gpu.settings.declarations import SETTINGS, Settings
from ci_gpu.settings.given import resolve_settings


def resolve(environ, **flags):
    problems = []
    return resolve_settings(environ, flags, SAMPLER_GROUPS, problems.append), problems


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), ("0.5", 0.5), ("500ms", 0.5), ("2m", 120), (" 1 H\r\n", 3600), ("1m30s", 90), (".5 s", 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration_s(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1,5", "1 2", "5 parsecs", "1.2.3", "9" * 400])
def test_bad_durations(text):
    with pytest.raises(UserError, match="expected a duration"):
        parse_duration_s(text)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("16GiB", 16 << 30),
        ("16 GB", 16 * 10**9),
        ("512mib", 512 << 20),
        ("1.5Gi", 3 << 29),
        ("7 B", 7),
        ("0", 0),
        ("1048576", 1 << 20),
    ],
)
def test_sizes(text, size_bytes):
    assert parse_size_bytes(text) == size_bytes


SIZES = [setting for setting in (*SETTINGS, *BUDGET_OPTIONS) if "SIZE" in (setting.metavar or "")]


@pytest.mark.parametrize("setting", SIZES, ids=lambda setting: setting.name)
@pytest.mark.parametrize("text", ["20", "0.5", "1048575"])
def test_every_size_refuses_a_bare_number_under_a_mebibyte(setting, text):
    with pytest.raises(UserError, match="give a unit"):
        setting.parse(f"L4={text}" if setting.name == "sizes" else text)


@pytest.mark.parametrize(
    ("environ", "interval_s"),
    [
        ({"CI_GPU_MAX_MEMORY": "20GiB"}, 0.1),
        ({"CI_GPU_MAX_MEMORY_GROWTH": "10%"}, 0.1),
        ({"CI_GPU_FAIL_ON": "stall, Near-OOM"}, 0.1),
        ({"CI_GPU_BASELINE": "main.json"}, 0.1),
        ({"CI_GPU_MAX_MEMORY": "20GiB", "CI_GPU_PEAK_INTERVAL": "off"}, 0),
        ({"CI_GPU_MAX_MEMORY": " ", "CI_GPU_FAIL_ON": "host_near_oom", "CI_GPU_MIN_UTILIZATION": "5"}, None),
    ],
)
def test_a_memory_budget_has_peaks_read_between_ticks(environ, interval_s):
    settings = resolve_settings(environ, {}, (*SAMPLER_GROUPS, "baseline"), pytest.fail)
    assert settings.peak_interval_s == interval_s


def test_the_flag_wins_and_an_empty_variable_is_unset():
    environ = {"CI_GPU_INTERVAL": "5", "CI_GPU_BATCH_INTERVAL": " ", "CI_GPU_METRICS": "TRUE"}
    assert resolve(environ, interval_s="2s") == (Settings(interval_s=2, metrics=True), [])


def test_vllms_switch_disables_sampling():
    assert resolve({"CI_INFRA_GPU_SAMPLING": "0"})[0].disabled
    assert not resolve({"CI_INFRA_GPU_SAMPLING": "1"})[0].disabled


FREE_TEXT = (
    "dir",
    "job-name",
    "on-stall",
    "on-fault",
    "logs",
    "source",
    "devices",
    "container",
    "sysroot",
    "endpoint",
    "headers",
)
CHECKED = [s for s in SETTINGS if s.name not in (*FREE_TEXT, "token-command") and s.group in SAMPLER_GROUPS]


@pytest.mark.parametrize("setting", CHECKED, ids=lambda setting: setting.name)
def test_a_malformed_setting_is_named_but_not_repeated(setting):
    settings, [problem] = resolve({setting.variable: "hunter2!"})
    assert settings == Settings()
    assert problem.startswith(f"{setting.variable}: expected")
    assert "hunter2" not in problem


def test_simulated_devices_are_never_mixed_with_real_ones():
    settings, [problem] = resolve({"CI_GPU_SOURCE": "nvml, Simulated"})
    assert (settings.sources, problem) == (
        (),
        "CI_GPU_SOURCE: expected simulated alone, or only real sources",
    )


@pytest.mark.parametrize(("text", "budget_bytes"), [("2", None), ("16KiB", 16384), ("0 B", 0), ("None", 0)])
def test_a_trace_budget_that_lacks_its_unit_is_refused(text, budget_bytes):
    settings, problems = resolve({"CI_GPU_TRACE_BUDGET": text})
    assert (settings.trace_budget_bytes, bool(problems)) == (budget_bytes, budget_bytes is None)


@pytest.mark.parametrize("text", ["0.04", "61m", "0"])
def test_an_interval_out_of_range_names_the_range(text):
    assert resolve({}, interval_s=text)[1] == ["--interval: expected a duration from 0.05 s to 1 h"]


def exit_status(*argv):
    try:
        return main(argv, {})
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example_and_refuses_an_unknown_flag(command, capfd):
    assert exit_status(command, "--help") == 0
    assert f"ci-gpu {command}" in capfd.readouterr().out.partition("example:")[2]
    assert exit_status(command, "--no-such-flag") == 2
    assert capfd.readouterr().err
