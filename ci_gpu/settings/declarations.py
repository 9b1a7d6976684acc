"""Declares each setting once. `given.py` reads their values.

Every setting is both a flag and a variable: `--batch-interval` is also `CI_GPU_BATCH_INTERVAL`.
To add one, give it a field in `Settings` and an entry in `SETTINGS`, and run scripts/generate_settings.py.
"""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from ci_gpu.model.units import parse_switch
from ci_gpu.settings import parsers
from ci_gpu.settings.prices import Prices, parse_prices

# Settings are grouped so that each command can list the groups that it accepts.
Group = Literal[
    "general",
    "job",
    "tick",
    "devices",
    "sampling",
    "tests",
    "logs",
    "endpoint",
    "spans",
    "findings",
    "ending",
    "locks",
    "budget",
]


class Settings(NamedTuple):
    """The value of every setting. `SETTINGS` says what each one means."""

    directory: str | None = None
    strict: bool = False
    disabled: bool = False
    interval_s: float = 1.0
    peak_interval_s: float | None = None  # None: only while a test runs; 0: never
    host_metrics: bool = True
    job_name: str | None = None
    on_stall: str | None = None
    on_fault: str | None = None
    kill_on_stall: bool = False
    kill_leftovers: bool = False
    logs: tuple[str, ...] = ()  # absolute glob patterns
    tests: bool = False
    expects_tests: bool = False  # set by `resolve_settings`: a job that runs no test then gets a warning
    torch_peak: bool = True
    python_hook: bool = False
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
    time_limit_s: float | None = None
    prices: Prices | None = None
    baseline: str | None = None
    sizes: tuple[tuple[str, int], ...] = ()  # (label, usable bytes)
    ignore: tuple[str, ...] = ()
    annotate: str = "always"
    exit_on_node_fault: int | None = None
    lock_dir: str | None = None

    @property
    def ends_processes(self) -> bool:
        """Whether ci-gpu may end processes of the job."""
        return self.kill_on_stall or self.kill_leftovers


class Setting(NamedTuple):
    """The declaration of one setting: its name, how its text is parsed, and how it is explained."""

    name: str  # the flag without its dashes, such as "batch-interval"
    field: str  # the field of `Settings` that stores the value
    group: Group  # the group through which commands accept the setting
    metavar: str | None  # the value's placeholder in the help; None for a switch, which takes no value
    parse: Callable[[str], object]
    help: str  # one sentence, without the initial capital and the full stop
    default: str = ""  # the default, in words for the user
    page: str = ""  # the page in docs/ that explains the setting
    listed_with: str = ""  # the topic under which a user looks for the setting, if that is not its group

    @property
    def topic(self) -> str:
        """Decides the setting's heading in `--help` and in the docs."""
        return self.listed_with if self.listed_with else self.group

    @property
    def description(self) -> str:
        """The help, followed by the default if there is one."""
        if not self.default:
            return self.help
        return f"{self.help} (default: {self.default})"

    @property
    def is_list(self) -> bool:
        """Whether the value is a list with commas between its items."""
        return self.metavar is not None and self.metavar.endswith("...")

    @property
    def flag(self) -> str:
        """The setting's name on the command line, such as `--batch-interval`."""
        return f"--{self.name}"

    @property
    def variable(self) -> str:
        """The setting's name in the environment, such as `CI_GPU_BATCH_INTERVAL`."""
        return "CI_GPU_" + self.name.upper().replace("-", "_")

    @property
    def may_be_secret(self) -> bool:
        """Whether the value can hold a credential, and so must never be shown or recorded."""
        return self.name in ("endpoint", "headers", "token-command", "on-stall", "on-fault")

    def is_among(self, groups: Collection[str]) -> bool:
        """Whether `groups` contains this setting's group or this setting's name."""
        return self.group in groups or self.name in groups


_parse_up_to_a_day = parsers.duration_between(0.05, 86400, "0.05 s to 24 h")

SETTINGS = (
    Setting(
        name="dir",
        field="directory",
        group="general",
        metavar="DIR",
        parse=parsers.parse_path,
        help="keep the recording in this directory",
        default="a private directory for each job",
        page="recording.md#where-it-is",
    ),
    Setting(
        name="strict",
        field="strict",
        group="job",
        metavar=None,
        parse=parse_switch,
        help="fail if ci-gpu itself has a problem, such as no GPU or a dead endpoint",
        page="commands.md#inside-a-job",
    ),
    Setting(
        name="disabled",
        field="disabled",
        group="job",
        metavar=None,
        parse=parse_switch,
        help="turn sampling off, as CI_INFRA_GPU_SAMPLING=0 also does",
    ),
    Setting(
        name="interval",
        field="interval_s",
        group="tick",
        metavar="DURATION",
        parse=parsers.duration_between(0.05, 3600, "0.05 s to 1 h"),
        help="take a sample this often, from 0.05s to 1h",
        default="1s",
    ),
    Setting(
        name="peak-interval",
        field="peak_interval_s",
        group="sampling",
        metavar="DURATION",
        parse=parsers.allowing_off(parsers.duration_between(0.01, 3600, "0.01 s to 1 h")),
        help="read memory this often between samples to catch short peaks, or never if it is 'off'",
        default="0.1s during tests, and all through a job with a baseline or a memory budget",
        page="gates.md#check",
    ),
    Setting(
        name="host-metrics",
        field="host_metrics",
        group="sampling",
        metavar=None,
        parse=parse_switch,
        help="also sample the job's CPU, memory, disk and network",
        default="on",
        page="host.md",
    ),
    Setting(
        name="job-name",
        field="job_name",
        group="sampling",
        metavar="NAME",
        parse=parsers.parse_job_name,
        help="name the job, which decides the runs that it is compared with",
        default="the CI system's name for it",
        page="baseline.md#which-runs-are-compared",
    ),
    Setting(
        name="on-stall",
        field="on_stall",
        group="sampling",
        metavar="COMMAND",
        parse=str,
        help="run this shell command once if the job stalls",
        page="hangs.md#run-a-command-of-your-own",
        listed_with="failures",
    ),
    Setting(
        name="kill-on-stall",
        field="kill_on_stall",
        group="sampling",
        metavar=None,
        parse=parse_switch,
        help="end and fail a job that is known to hang, once its stacks are taken",
        page="hangs.md#end-a-job-that-hangs",
        listed_with="failures",
    ),
    Setting(
        name="kill-leftovers",
        field="kill_leftovers",
        group="sampling",
        metavar=None,
        parse=parse_switch,
        help="after the job, end its own processes that still hold a device, and wait for their memory",
        page="hangs.md#end-what-a-job-leaves-running",
        listed_with="failures",
    ),
    Setting(
        name="on-fault",
        field="on_fault",
        group="sampling",
        metavar="COMMAND",
        parse=str,
        help="run this shell command once if a device has a hardware fault",
        page="failures.md#drain-the-node",
        listed_with="failures",
    ),
    Setting(
        name="logs",
        field="logs",
        group="logs",
        metavar="PATTERN,...",
        parse=parsers.parse_patterns,
        help="search these files for known errors if the job fails, as in 'logs/**/*.log'",
        page="failures.md#search-logs",
        listed_with="failures",
    ),
    Setting(
        name="tests",
        field="tests",
        group="tests",
        metavar=None,
        parse=parse_switch,
        help="measure each test of pytest or unittest; baseline, pack, plan-group and torch-peak imply this",
        page="tests.md",
    ),
    Setting(
        name="torch-peak",
        field="torch_peak",
        group="tests",
        metavar=None,
        parse=parse_switch,
        help="reset PyTorch's peak counters for each measured test, in a way that the tests cannot see",
        default="on",
        page="tests.md#how-it-is-measured",
    ),
    Setting(
        name="python-hook",
        field="python_hook",
        group="tests",
        metavar=None,
        parse=parse_switch,
        help="load a small hook into each Python process, to learn why it failed or where it hangs",
        default="on where tests are measured",
        page="python-hook.md",
    ),
    Setting(
        name="pack",
        field="pack",
        group="sampling",
        metavar=None,
        parse=parse_switch,
        help="run tests side by side, as far as the baseline says that their memory fits",
        page="pack.md",
        listed_with="tests",
    ),
    Setting(
        name="plan",
        field="plan",
        group="tests",
        metavar="FILE",
        parse=parsers.parse_path,
        help="read the groups of tests from this file, which 'ci-gpu plan --json' wrote",
        page="plan.md#run-one-group",
    ),
    Setting(
        name="plan-group",
        field="plan_group",
        group="tests",
        metavar="NAME",
        parse=str,
        help="have pytest run only this group of the plan",
        page="plan.md#run-one-group",
    ),
    Setting(
        name="source",
        field="sources",
        group="devices",
        metavar="NAME,...",
        parse=parsers.parse_sources,
        help="read devices only through these sources, such as nvml,amd-sysfs; 'simulated' makes devices up",
        default="all that work",
        page="vendors.md",
    ),
    Setting(
        name="devices",
        field="devices",
        group="devices",
        metavar="ID,...",
        parse=parsers.parse_words,
        help="sample these devices, whatever the mask says; give an index, a UUID or the start of one",
    ),
    Setting(
        name="all-devices",
        field="all_devices",
        group="devices",
        metavar=None,
        parse=parse_switch,
        help="ignore CUDA_VISIBLE_DEVICES and the other vendors' masks",
        page="vendors.md#masks",
    ),
    Setting(
        name="container",
        field="container",
        group="devices",
        metavar="NAME",
        parse=str,
        help="sample only the devices of this Docker or Podman container, from its host",
        page="other-ci.md#jobs-in-containers",
    ),
    Setting(
        name="sysroot",
        field="sysroot",
        group="devices",
        metavar="DIR",
        parse=parsers.parse_path,
        help="look for sys/ and dev/ under this directory",
        default="/",
    ),
    Setting(
        name="endpoint",
        field="endpoint",
        group="endpoint",
        metavar="URL",
        parse=str,
        help="send samples to this OTLP receiver, and ignore OTEL_EXPORTER_OTLP_*",
        page="export.md#the-endpoint",
    ),
    Setting(
        name="headers",
        field="headers",
        group="endpoint",
        metavar="KEY=VALUE,...",
        parse=str,
        help="send these headers to the endpoint, written as key=value,key=value",
    ),
    Setting(
        name="protocol",
        field="protocol",
        group="endpoint",
        metavar="PROTOCOL",
        parse=parsers.one_of("http/protobuf", "grpc", http="http/protobuf"),
        help="talk to the endpoint in grpc or in http/protobuf",
        default="http/protobuf",
    ),
    Setting(
        name="token-command",
        field="token_command",
        group="endpoint",
        metavar="COMMAND",
        parse=str,
        help="run this shell command to get a bearer token, and again when the token expires or is refused",
    ),
    Setting(
        name="batch-interval",
        field="batch_interval_s",
        group="spans",
        metavar="DURATION",
        parse=_parse_up_to_a_day,
        help="send a batch of samples this often",
        default="30s",
    ),
    Setting(
        name="export-interval",
        field="export_interval_s",
        group="spans",
        metavar="DURATION",
        parse=_parse_up_to_a_day,
        help="merge each device's samples over this much time into one event",
        default="one event for each sample",
        page="export.md#back-ends-limits",
    ),
    Setting(
        name="parent",
        field="parent",
        group="spans",
        metavar="MODE",
        parse=parsers.one_of("auto", "own", "github-receiver"),
        help="choose how the spans find their parent: auto, own or github-receiver",
        default="auto",
        page="export.md#the-trace-parent",
    ),
    Setting(
        name="trace-budget",
        field="trace_budget_bytes",
        group="spans",
        metavar="SIZE",
        parse=parsers.allowing_off(parsers.parse_trace_budget_bytes),
        help="start a new, linked trace after this many bytes (at least 16KiB), or never if it is 'none'",
        default="2MiB, or none under CI_INFRA_TRACE_ID",
        page="export.md#back-ends-limits",
    ),
    Setting(
        name="metrics",
        field="metrics",
        group="spans",
        metavar=None,
        parse=parse_switch,
        help="also send the samples as hw.* metrics",
        page="wire.md#metrics",
    ),
    Setting(
        name="test-spans",
        field="test_spans",
        group="spans",
        metavar=None,
        parse=parse_switch,
        help="also send a span for each test",
    ),
    Setting(
        name="named-spans",
        field="named_spans",
        group="spans",
        metavar=None,
        parse=parse_switch,
        help="add the name of each phase and test to the name of its span",
        page="export.md#back-ends-limits",
    ),
    Setting(
        name="stall-after",
        field="stall_after_s",
        group="findings",
        metavar="DURATION",
        parse=_parse_up_to_a_day,
        help="report a stall when the job shows no progress for this long",
        default="5m",
        page="hangs.md#when-a-job-counts-as-hung",
        listed_with="failures",
    ),
    Setting(
        name="time-limit",
        field="time_limit_s",
        group="findings",
        metavar="DURATION",
        parse=parsers.duration_between(1, 365 * 86400, "1 s to a year"),
        help="say how long the job may run, for findings and verdicts; this ends nothing",
        default="the limit that Buildkite, GitLab, Slurm or the command timeout sets",
        page="hangs.md#timeouts",
        listed_with="failures",
    ),
    Setting(
        name="price-per-hour",
        field="prices",
        group="findings",
        metavar="[MODEL=]PRICE,...",
        parse=parse_prices,
        help="work out costs from this price for an hour of one device, such as 2.50 or H100=4.10,L4=0.70",
        page="fleet.md#find-the-most-wasteful-jobs",
    ),
    Setting(
        name="baseline",
        field="baseline",
        group="findings",
        metavar="FILE",
        parse=parsers.parse_baseline_path,
        help="compare the job with this baseline file; in the Action, 'true' keeps the file in"
        " GitHub's cache",
        page="baseline.md",
    ),
    Setting(
        name="sizes",
        field="sizes",
        group="findings",
        metavar="[NAME=]SIZE,...",
        parse=parsers.parse_device_sizes,
        help="suggest these smaller devices, each given by its usable memory, as in L4=22GiB,A100=39GiB",
        default="common NVIDIA cards and slices",
        page="findings.md",
    ),
    Setting(
        name="ignore",
        field="ignore",
        group="findings",
        metavar="CODE,...",
        parse=parsers.parse_finding_codes,
        help="leave these findings out of reports and spans",
        page="findings.md#keep-it-quiet",
    ),
    Setting(
        name="annotate",
        field="annotate",
        group="ending",
        metavar="WHEN",
        parse=parsers.one_of(
            "always", "problems", "never", true="always", on="always", false="never", off="never"
        ),
        help="choose when the job's page gets a summary: always, problems or never",
        default="always",
        page="findings.md#keep-it-quiet",
    ),
    Setting(
        name="exit-on-node-fault",
        field="exit_on_node_fault",
        group="ending",
        metavar="N",
        parse=parsers.allowing_off(parsers.parse_failure_status),
        help="exit with this status if the command failed and would likely pass on another node",
        page="failures.md#retry-on-another-node",
        listed_with="failures",
    ),
    Setting(
        name="lock-dir",
        field="lock_dir",
        group="locks",
        metavar="DIR",
        parse=parsers.parse_path,
        help="keep the locks of 'ci-gpu pick' in this directory, which all users share",
        default="/tmp/ci-gpu-locks",
        page="gates.md#pick",
    ),
)
