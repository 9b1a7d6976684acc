"""Injects the pytest plugin into a Python that has nothing of ci-gpu installed, by copying it there."""

import os
from collections.abc import Mapping
from pathlib import Path

from ci_gpu.inprocess.groups import GROUP_VARIABLE, PLAN_VARIABLE
from ci_gpu.model.errors import UserError
from ci_gpu.pytest_plugin.variables import INBOX_VARIABLE, TORCH_PEAK_VARIABLE
from ci_gpu.recording.inbox import INBOX, MESSAGES, WAKE, Inbox
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.location import control_directory, future_control_directory
from ci_gpu.version import __version__

MODULE = "ci_gpu_pytest"
_ENTRY = f"{MODULE}.pytest_plugin"
_METADATA = f"{MODULE}.dist-info"
# `-p NAME` loads the entry point of that name, or else the module, and fails the run if neither exists. So
# the plugin's second entry point is named after a module that always exists and has no hooks. If a script
# replaces PYTHONPATH, pytest loads that module instead: the tests are not measured, but they still run.
_FALLBACK_PLUGIN_NAME = "pytest.__main__"
_ENTRY_POINTS = f"[pytest11]\n{MODULE} = {_ENTRY}\n{_FALLBACK_PLUGIN_NAME} = {_ENTRY}:ByName\n"
_COPIED_PACKAGES = ("inprocess", "packing", "pytest_plugin")  # without their subpackages
_PLUGIN_IN_CONTAINER = "/.ci-gpu/plugin"
_INBOX_IN_CONTAINER = "/.ci-gpu/inbox"
_PLAN_IN_CONTAINER = "/.ci-gpu/plan.json"


def plugin_environment(
    directory: str, environ: Mapping[str, str], control: str | None = None
) -> dict[str, str]:
    """Prepares the plugin for the recording in `directory`, and returns the variables to export."""
    control = _control_folder(directory, environ, control)
    inbox = _open_inbox(control)
    return _loading_variables(_copy_plugin(control), environ) | {INBOX_VARIABLE: inbox}


def selection_environment(directory: str, environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Returns the variables that make pytest run one group of a plan, without marks or a sampler."""
    plugin = _copy_plugin(_control_folder(directory, environ))
    return _loading_variables(plugin, environ) | option_variables(settings)


def option_variables(settings: Settings) -> dict[str, str]:
    """Returns the environment variables that pass ci-gpu's settings to the plugin."""
    variables = {PLAN_VARIABLE: settings.plan, GROUP_VARIABLE: settings.plan_group}
    if not settings.torch_peak:
        variables[TORCH_PEAK_VARIABLE] = "0"
    return {name: value for name, value in variables.items() if value}


def container_arguments(
    directory: str, environ: Mapping[str, str], python_path: str, settings: Settings
) -> list[str]:
    """Prepares the plugin for a container, and returns the flags for `docker run` or `podman run`.

    Any user in the container can then write marks to the inbox, but cannot read them.
    """
    control = _control_folder(directory, environ)
    # Unlike --mount, --volume does not fail if the engine cannot see the path. z is for SELinux.
    volumes = [f"{_copy_plugin(control)}:{_PLUGIN_IN_CONTAINER}:ro,z"]
    variables = {"PYTHONPATH": _with_plugin(python_path, _PLUGIN_IN_CONTAINER)}
    if not settings.disabled:
        inbox = _open_inbox(control)
        os.chmod(inbox, 0o711)
        os.chmod(os.path.join(inbox, MESSAGES), 0o622)
        os.chmod(os.path.join(inbox, WAKE), 0o666)
        volumes.append(f"{inbox}:{_INBOX_IN_CONTAINER}:z")
        variables[INBOX_VARIABLE] = _INBOX_IN_CONTAINER
    if settings.plan:
        volumes.append(f"{settings.plan}:{_PLAN_IN_CONTAINER}:ro,z")
        settings = settings._replace(plan=_PLAN_IN_CONTAINER)
    variables |= option_variables(settings)
    return [
        *(f"--volume={volume}" for volume in volumes),
        *(f"--env={name}={value}" for name, value in variables.items()),
    ]


def _loading_variables(plugin: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make any pytest load the plugin from this folder."""
    # Also load the plugin by name, in case automatic loading of plugins is disabled.
    option = f"-p {_FALLBACK_PLUGIN_NAME}"
    options = environ.get("PYTEST_ADDOPTS", "")
    if option not in options:
        options = f"{option} {options}".rstrip()
    return {"PYTHONPATH": _with_plugin(environ.get("PYTHONPATH", ""), plugin), "PYTEST_ADDOPTS": options}


def _with_plugin(python_path: str, plugin: str) -> str:
    if plugin in python_path.split(":"):
        return python_path
    return f"{python_path}:{plugin}" if python_path else plugin


def _control_folder(directory: str, environ: Mapping[str, str], control: str | None = None) -> str:
    """Creates the folder for the plugin and the inbox, and returns its path. No sampler need be running."""
    if not control:
        control = control_directory(directory, environ) or future_control_directory(directory, environ)
    control = os.path.abspath(control)
    if ":" in control:
        raise UserError(f"{control} has a colon, which splits PYTHONPATH and --volume; choose another --dir")
    os.makedirs(control, mode=0o700, exist_ok=True)
    return control


def _open_inbox(control: str) -> str:
    """Makes the inbox if it is not there, and returns its path."""
    Inbox(control).close()
    return os.path.join(control, INBOX)


def _copy_plugin(control: str) -> str:
    """Copies the plugin into the control folder as an installed package. Returns the path for PYTHONPATH."""
    plugin = os.path.join(control, "plugin")
    files = _plugin_files()
    for folder in sorted({"", *map(os.path.dirname, files)}):
        os.makedirs(os.path.join(plugin, folder), exist_ok=True)
        os.chmod(os.path.join(plugin, folder), 0o755)
    draft = os.path.join(control, f"draft-{os.getpid()}")
    for name, text in files.items():
        _write_atomically(os.path.join(plugin, name), text, draft)
    return plugin


def _plugin_files() -> dict[str, str]:
    """Returns the text of each file to copy, keyed by relative path, in the order in which to write them."""
    root = Path(__file__).parents[1]
    files = {}
    for package in _COPIED_PACKAGES:
        for path in (root / package).glob("*.py"):
            files[f"{MODULE}/{path.relative_to(root)}"] = path.read_text("utf-8")
    files[f"{MODULE}/__init__.py"] = '"""PYTEST_DONT_REWRITE"""\n'
    files[f"{_METADATA}/METADATA"] = f"Metadata-Version: 2.1\nName: {MODULE}\nVersion: {__version__}\n"
    # Write the entry points last, once the code that they refer to is in place.
    files[f"{_METADATA}/entry_points.txt"] = _ENTRY_POINTS
    return files


def _write_atomically(path: str, text: str, draft: str) -> None:
    """Replaces a file atomically. Another pytest may be importing it, and a partial file would fail it."""
    with open(draft, "w", encoding="utf-8") as stream:
        stream.write(text)
    os.chmod(draft, 0o644)
    os.replace(draft, path)
