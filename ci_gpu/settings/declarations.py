"""Each setting, declared once. `--batch-interval` is also `CI_GPU_BATCH_INTERVAL`, and the flag wins."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.model.units import KIB, parse_duration_s, parse_size_bytes, parse_switch
from ci_gpu.settings.prices import Prices, parse_prices

Group = Literal[
    "general",
    "job",
    "tick",
    "devices",
    "sampling",
    "tests",
    "endpoint",
    "spans",
    "findings",
    "ending",
    "locks",
    "budget",
]
_MEMORY_LIMIT_VARIABLES = ("CI_GPU_MAX_MEMORY", "CI_GPU_MAX_TEST_MEMORY", "CI_GPU_MAX_MEMORY_GROWTH")
_PEAK_INTERVAL_FOR_GATES_S = 0.1


class Settings(NamedTuple):
    """The resolved values, with their defaults."""

    directory: str | None = None
    strict: bool = False
    disabled: bool = False
    interval_s: float = 1.0
    peak_interval_s: float | None = None  # None: only while a test runs; 0: never
    host_metrics: bool = True
    job_name: str | None = None
    on_stall: str | None = None
    on_fault: str | None = None
    tests: bool = False
    torch_peak: bool = True
    pack: bool = False
    plan: str | None = None
    plan_group: str | None = None
    sources: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    all_devices: bool = False
    container: str | None = None
    sysroot: str = "/"
    endpoint: str | None = None
    headers: str | None = None
    protocol: str | None = None
    token_command: str | None = None
    batch_interval_s: float = 30.0
    export_interval_s: float | None = None
    parent: str = "auto"
    trace_budget_bytes: int | None = None  # None: the default, which depends on the parent; 0: no budget
    metrics: bool = False
    test_spans: bool = False
    named_spans: bool = False
    stall_after_s: float | None = None
    prices: Prices | None = None
    baseline: str | None = None
    sizes: tuple[tuple[str, int], ...] = ()  # (label, usable bytes)
    ignore: tuple[str, ...] = ()
    annotate: str = "always"
    exit_on_node_fault: int | None = None
    lock_dir: str | None = None


class Setting(NamedTuple):
    """One setting. scripts/generate_settings.py writes it into action.yml, plugin.yml and the docs."""

    name: str
    field: str
    group: Group
    metavar: str | None  # None: a switch
    parse: Callable[[str], object]
    help: str
    default: str = ""  # as a user reads it
    page: str = ""  # in docs/, where it is explained

    @property
    def description(self) -> str:
        return self.help + (f" (default: {self.default})" if self.default else "")

    @property
    def is_list(self) -> bool:
        return (self.metavar or "").endswith("...")

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def may_be_secret(self) -> bool:
        return self.name in ("endpoint", "headers", "token-command", "on-stall", "on-fault")

    def is_among(self, groups: Collection[str]) -> bool:
        """`groups` may also name single settings."""
        return self.group in groups or self.name in groups

    @property
    def variable(self) -> str:
        return "CI_GPU_" + self.name.upper().replace("-", "_")


def _duration(least_s: float, most_s: float, bounds: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        seconds = parse_duration_s(text)
        if not least_s <= seconds <= most_s:
            raise UserError(f"expected a duration from {bounds}")
        return seconds

    return parse


def _or_off(parse: Callable[[str], float]) -> Callable[[str], float]:
    return lambda text: 0 if text.lower() in ("0", "off", "none", "false", "no") else parse(text)


def _choice(*choices: str, **synonyms: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        cleaned = synonyms.get(text.lower(), text.lower().replace("_", "-"))
        if cleaned not in choices:
            raise UserError("expected " + " or ".join(choices))
        return cleaned

    return parse


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _sources(text: str) -> tuple[str, ...]:
    names = _words(text.lower().replace("_", "-"))
    if "simulated" in names and set(names) != {"simulated"}:  # a run is labelled as a whole
        raise UserError("expected simulated alone, or only real sources")
    return names


def _trace_budget_bytes(text: str) -> int:
    size_bytes = parse_size_bytes(text)
    if 0 < size_bytes < 16 * KIB:  # it would make a trace of each sample
        raise UserError("expected a size of at least 16KiB, or none")
    return size_bytes


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _name(text: str) -> str:
    return text[:1024].encode(errors="replace").decode()


def _baseline(text: str) -> str | None:
    if text.lower() == "true":
        raise UserError("expected a file; true is for the GitHub Action")
    return None if text.lower() in ("false", "off", "no", "0") else _path(text)


def _sizes(text: str) -> tuple[tuple[str, int], ...]:
    entries = [entry.rpartition("=") for entry in text.split(",") if entry.strip()]
    return tuple((label.strip() or size.strip(), parse_size_bytes(size)) for label, _, size in entries)


def _exit_status(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 255:
        raise UserError("expected an exit status from 1 to 255")
    return int(text)


def _finding_words(text: str) -> tuple[str, ...]:
    return _words(text.lower().replace("-", "_"))


def parse_finding_codes(text: str) -> tuple[str, ...]:
    codes = _finding_words(text)
    if strange := [code for code in codes or [""] if code not in FINDING_LEVELS]:
        raise UserError(f"there is no finding {strange[0]!r}; the codes are {', '.join(FINDING_LEVELS)}")
    return codes


_tick = _duration(0.05, 3600, "0.05 s to 1 h")
_up_to_a_day = _duration(0.05, 86400, "0.05 s to 24 h")

# fmt: off
SETTINGS = (
    Setting("dir", "directory", "general", "DIR", _path, "the recording's directory",
            "private, per job, under the temporary directory", "recording.md#where-it-is"),
    Setting("strict", "strict", "job", None, parse_switch,
            "fail on a warning, such as no GPU or a dead endpoint", page="commands.md#inside-a-job"),
    Setting("disabled", "disabled", "job", None, parse_switch,
            "sample nothing, as with CI_INFRA_GPU_SAMPLING=0"),
    Setting("interval", "interval_s", "tick", "DURATION", _tick, "time between samples, 0.05s to 1h", "1s"),
    Setting("peak-interval", "peak_interval_s", "sampling", "DURATION",
            _or_off(_duration(0.01, 3600, "0.01 s to 1 h")),
            "read memory this often between samples, all through the job; 'off' for never",
            "0.1s while a test runs, and all through a job with a baseline or a memory budget"),
    Setting("host-metrics", "host_metrics", "sampling", None, parse_switch,
            "also sample the job's CPU, memory, disk and network", "on", "host.md"),
    Setting("job-name", "job_name", "sampling", "NAME", _name,
            "the job's name, and the key by which its runs are compared; shards share one",
            "the CI system's", "baseline.md#which-runs-are-compared"),
    Setting("on-stall", "on_stall", "sampling", "COMMAND", str, "a shell command to run once at a stall",
            page="findings.md#stall"),
    Setting("on-fault", "on_fault", "sampling", "COMMAND", str,
            "a shell command to run once at a hardware fault", page="failures.md#drain-the-node"),
    Setting("tests", "tests", "tests", None, parse_switch, "give each pytest test its own figures",
            page="tests.md#tests"),
    Setting("torch-peak", "torch_peak", "tests", None, parse_switch,
            "reset PyTorch's peak for each test, unseen by the tests; asking for it implies tests",
            "on, where tests are measured", "test-memory.md#how-it-is-measured"),
    Setting("pack", "pack", "sampling", None, parse_switch,
            "start a test only when its need in the baseline fits on the GPUs; implies tests",
            page="pack.md"),
    Setting("plan", "plan", "tests", "FILE", _path, "the JSON of 'ci-gpu plan', for --plan-group",
            page="plan.md#run-one-group"),
    Setting("plan-group", "plan_group", "tests", "NAME", str,
            "have pytest run only this size or shard of the plan; implies tests",
            page="plan.md#run-one-group"),
    Setting("source", "sources", "devices", "NAME,...", _sources,
            "use only these sources, such as nvml,amd-sysfs, or simulated alone", "all that work",
            "vendors.md"),
    Setting("devices", "devices", "devices", "ID,...", _words,
            "only these devices, by UUID, its start, or index, in place of masks like CUDA_VISIBLE_DEVICES"),
    Setting("all-devices", "all_devices", "devices", None, parse_switch,
            "ignore CUDA_VISIBLE_DEVICES and the other vendors' masks", page="vendors.md#masks"),
    Setting("container", "container", "devices", "NAME", str,
            "from the host, only the devices of this Docker or Podman container",
            page="other-ci.md#jobs-in-containers"),
    Setting("sysroot", "sysroot", "devices", "DIR", _path, "where sys/ and dev/ are read", "/"),
    Setting("endpoint", "endpoint", "endpoint", "URL", str,
            "the OTLP receiver; with it, OTEL_EXPORTER_OTLP_* are ignored", page="export.md#the-endpoint"),
    Setting("headers", "headers", "endpoint", "KEY=VALUE,...", str,
            "headers for that receiver, as key=value,key=value"),
    Setting("protocol", "protocol", "endpoint", "PROTOCOL",
            _choice("http/protobuf", "grpc", http="http/protobuf"), "either grpc or http/protobuf",
            "http/protobuf"),
    Setting("token-command", "token_command", "endpoint", "COMMAND", str,
            "a shell command that prints a bearer token; run again before it expires and after a 401"),
    Setting("batch-interval", "batch_interval_s", "spans", "DURATION", _up_to_a_day,
            "time between batches", "30s"),
    Setting("export-interval", "export_interval_s", "spans", "DURATION", _up_to_a_day,
            "downsample to one event per device for this much time", "one per sample",
            "export.md#back-ends-limits"),
    Setting("parent", "parent", "spans", "MODE", _choice("auto", "own", "github-receiver"),
            "the spans' parent: auto, own or github-receiver", "auto", "export.md#the-trace-parent"),
    Setting("trace-budget", "trace_budget_bytes", "spans", "SIZE", _or_off(_trace_budget_bytes),
            "go on in a new, linked trace after this many bytes, at least 16KiB; 'none' for never",
            "2MiB, or none under CI_INFRA_TRACE_ID"),
    Setting("metrics", "metrics", "spans", None, parse_switch, "also send hw.* metrics"),
    Setting("test-spans", "test_spans", "spans", None, parse_switch, "also send a span per test"),
    Setting("named-spans", "named_spans", "spans", None, parse_switch,
            "add the name of each phase and test to its span's name", page="export.md#in-a-trace-viewer"),
    Setting("stall-after", "stall_after_s", "findings", "DURATION", _up_to_a_day,
            "call it a stall when memory is held and nothing changes for this long", "5m"),
    Setting("price-per-hour", "prices", "findings", "[MODEL=]PRICE,...", parse_prices,
            "what one device costs for an hour, as in 2.50 or H100=4.10,L4=0.70", page="fleet.md#prices"),
    Setting("baseline", "baseline", "findings", "FILE", _baseline,
            "show the changes against this file, or in the Action, true for its cache; implies tests",
            page="baseline.md"),
    Setting("sizes", "sizes", "findings", "[NAME=]SIZE,...", _sizes,
            "the usable memory of the devices that the job could move to, as in L4=22GiB,A100=39GiB",
            "common NVIDIA cards and slices", "findings.md#fits_smaller"),
    Setting("ignore", "ignore", "findings", "CODE,...", parse_finding_codes, "leave these findings out",
            page="findings.md#keep-it-quiet"),
    Setting("annotate", "annotate", "ending", "WHEN",
            _choice("always", "problems", "never", true="always", on="always", false="never", off="never"),
            "when the job's page gets a summary: always, problems or never", "always",
            "findings.md#keep-it-quiet"),
    Setting("exit-on-node-fault", "exit_on_node_fault", "ending", "N", _or_off(_exit_status),
            "the status with which a failed command ends when another node would likely pass",
            page="failures.md#retry-on-another-node"),
    Setting("lock-dir", "lock_dir", "locks", "DIR", _path, "where pick holds devices, for all users",
            "/tmp/ci-gpu-locks", "gates.md#pick"),
)
# fmt: on


def resolve_settings(
    environ: Mapping[str, str], flags: Mapping[str, str | None], groups: Collection[str], on_bad: Warn
) -> Settings:
    """Reads the settings in `groups`; `flags` is by field. A bad one is reported and keeps its default.

    A message never repeats the value, which could be a secret in the wrong place.
    """
    values: dict[str, Any] = {}
    for setting in SETTINGS:
        from_flag = (flags.get(setting.field) or "").strip()
        text = from_flag or environ.get(setting.variable, "").strip()
        if not setting.is_among(groups) or not text:
            continue
        try:
            values[setting.field] = setting.parse(text)
        except UserError as error:
            on_bad(f"{setting.flag if from_flag else setting.variable}: {error}")
    if environ.get("CI_INFRA_GPU_SAMPLING", "").strip().lower() in ("0", "false", "no", "off"):
        values["disabled"] = True
    if any(values.get(field) for field in ("baseline", "pack", "torch_peak", "plan_group")):
        values.setdefault("tests", True)
    if "sampling" in groups and (values.get("baseline") or _has_memory_budget(environ)):
        values.setdefault("peak_interval_s", _PEAK_INTERVAL_FOR_GATES_S)
    return Settings(**values)


def _has_memory_budget(environ: Mapping[str, str]) -> bool:
    """Whether a gate will judge the job's peak. The integrations turn their options into these variables."""
    if "near_oom" in _finding_words(environ.get("CI_GPU_FAIL_ON", "")):
        return True
    return any(environ.get(variable, "").strip() for variable in _MEMORY_LIMIT_VARIABLES)


def changed_settings(settings: Settings) -> list[tuple[Setting, object]]:
    """Those that are not at their defaults, with their values."""
    values = ((setting, getattr(settings, setting.field)) for setting in SETTINGS)
    return [(setting, value) for setting, value in values if value != Settings._field_defaults[setting.field]]
