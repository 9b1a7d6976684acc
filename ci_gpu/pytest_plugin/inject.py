"""Injects the pytest plugin to a Python that has nothing of ci-gpu installed."""

import os
from collections.abc import Mapping
from pathlib import Path

from ci_gpu.inprocess.groups import GROUP_VARIABLE, PLAN_VARIABLE
from ci_gpu.model import UserError
from ci_gpu.pytest_plugin import INBOX_VARIABLE, TORCH_PEAK_VARIABLE
from ci_gpu.recording.inbox import INBOX, MESSAGES, WAKE, Inbox
from ci_gpu.settings import Settings
from ci_gpu.sidecar.location import control_directory, future_control_directory
from ci_gpu.version import __version__

MODULE = "ci_gpu_pytest"
_ENTRY = f"{MODULE}.pytest_plugin"
_METADATA = f"{MODULE}.dist-info"
# `-p NAME` loads the entry point of that name, else the module, and fails the run if there is neither. This
# module is always there and has no hooks, so a script that replaces PYTHONPATH loses only the marks.
_HARMLESS_NAME = "pytest.__main__"
_ENTRY_POINTS = f"[pytest11]\n{MODULE} = {_ENTRY}\n{_HARMLESS_NAME} = {_ENTRY}:ByName\n"
_COPIED_PACKAGES = ("inprocess", "packing", "pytest_plugin")
_PLUGIN_IN_CONTAINER, _INBOX_IN_CONTAINER = "/.ci-gpu/plugin", "/.ci-gpu/inbox"
_PLAN_IN_CONTAINER = "/.ci-gpu/plan.json"


def plugin_environment(
    directory: str, environ: Mapping[str, str], control: str | None = None
) -> dict[str, str]:
    """Prepares the plugin for the recording in `directory`, and returns the variables to export."""
    variables = _variables(*_prepare(directory, environ, control), environ.get("PYTHONPATH", ""))
    # By name as well, for a pytest that is told to load no plugin by itself.
    own, option = environ.get("PYTEST_ADDOPTS", ""), f"-p {_HARMLESS_NAME}"
    variables["PYTEST_ADDOPTS"] = own if option in own else f"{option} {own}".rstrip()
    return variables


def option_variables(settings: Settings) -> dict[str, str]:
    """The variables by which the plugin learns of its settings."""
    variables = {PLAN_VARIABLE: settings.plan, GROUP_VARIABLE: settings.plan_group}
    if not settings.torch_peak:
        variables[TORCH_PEAK_VARIABLE] = "0"
    return {name: value for name, value in variables.items() if value}


def container_arguments(
    directory: str, environ: Mapping[str, str], python_path: str, settings: Settings
) -> list[str]:
    """Flags for `docker run` or `podman run`. Any user of the container can then add marks, and read none."""
    plugin, inbox = _prepare(directory, environ)
    os.chmod(inbox, 0o711)
    os.chmod(os.path.join(inbox, MESSAGES), 0o622)
    os.chmod(os.path.join(inbox, WAKE), 0o666)
    variables = _variables(_PLUGIN_IN_CONTAINER, _INBOX_IN_CONTAINER, python_path)
    variables |= option_variables(settings._replace(plan=settings.plan and _PLAN_IN_CONTAINER))
    return [
        # Unlike --mount, --volume does not fail if the engine cannot see the path. z is for SELinux.
        f"--volume={plugin}:{_PLUGIN_IN_CONTAINER}:ro,z",
        f"--volume={inbox}:{_INBOX_IN_CONTAINER}:z",
        *[f"--volume={settings.plan}:{_PLAN_IN_CONTAINER}:ro,z"] * bool(settings.plan),
        *(f"--env={name}={value}" for name, value in variables.items()),
    ]


def _variables(plugin: str, inbox: str, python_path: str) -> dict[str, str]:
    if plugin not in python_path.split(":"):
        python_path = f"{python_path}:{plugin}" if python_path else plugin
    return {"PYTHONPATH": python_path, INBOX_VARIABLE: inbox}


def _prepare(directory: str, environ: Mapping[str, str], control: str | None = None) -> tuple[str, str]:
    """Returns the plugin's folder and the inbox. The sampler may be yet to start."""
    control = control or control_directory(directory, environ) or future_control_directory(directory, environ)
    control = os.path.abspath(control)
    if ":" in control:
        raise UserError(f"{control} has a colon, which splits PYTHONPATH and --volume; choose another --dir")
    os.makedirs(control, mode=0o700, exist_ok=True)
    Inbox(control).close()
    plugin = os.path.join(control, "plugin")
    root = Path(__file__).parents[1]
    sources = [path for package in _COPIED_PACKAGES for path in (root / package).rglob("*.py")]
    files = {  # the entry point goes last, once all that it leads to is there
        **{f"{MODULE}/{path.relative_to(root)}": path.read_text("utf-8") for path in sources},
        f"{MODULE}/__init__.py": '"""PYTEST_DONT_REWRITE"""\n',
        f"{_METADATA}/METADATA": f"Metadata-Version: 2.1\nName: {MODULE}\nVersion: {__version__}\n",
        f"{_METADATA}/entry_points.txt": _ENTRY_POINTS,
    }
    for folder in sorted({"", *map(os.path.dirname, files)}):
        os.makedirs(os.path.join(plugin, folder), exist_ok=True)
        os.chmod(os.path.join(plugin, folder), 0o755)
    for name, text in files.items():
        _write_whole(os.path.join(plugin, name), text, draft=os.path.join(control, f"draft-{os.getpid()}"))
    return plugin, os.path.join(control, INBOX)


def _write_whole(path: str, text: str, draft: str) -> None:
    """Another pytest of the job may be importing it, and half a plugin would fail that run."""
    with open(draft, "w", encoding="utf-8") as stream:
        stream.write(text)
    os.chmod(draft, 0o644)
    os.replace(draft, path)
