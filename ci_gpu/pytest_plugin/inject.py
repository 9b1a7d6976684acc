"""Injects the start-up hook and the pytest plugin into a Python that has nothing of ci-gpu installed."""

import contextlib
import marshal
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path

from ci_gpu.inprocess.constants import (
    GROUP_VARIABLE,
    INBOX_VARIABLE,
    NO_TESTS_VARIABLE,
    OFF_WORDS,
    PLAN_VARIABLE,
    PYTHON_HOOK_VARIABLE,
    TORCH_PEAK_VARIABLE,
)
from ci_gpu.inprocess.mailbox import read_bytes
from ci_gpu.model.errors import UserError
from ci_gpu.pytest_plugin.bundle import MODULE, make_bundle
from ci_gpu.recording.inbox import INBOX, MESSAGES, WAKE, Inbox
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.location import control_directory, future_control_directory

_CHECKED_BY_HASH = (0b11).to_bytes(4, "little")  # the flags of a bytecode file that ignores times (PEP 552)
_COPIED_PACKAGES = ("inprocess", "packing", "pytest_plugin")  # without their subpackages
# These files of this folder get another place in the copy. The one that starts the rest is written last.
_MOVED_FILES = {
    "copy_init.py": f"{MODULE}/__init__.py",
    "bundle.py": f"{MODULE}/bundle.py",
    "start.py": f"{MODULE}/start.py",
    "sitecustomize.py": "sitecustomize.py",
}
_CACHE = "__pycache__"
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


def copy_plugin_in_advance(directory: str, environ: Mapping[str, str]) -> None:
    """Copies the plugin to where the job's sampler in `directory` will have it, if that is possible."""
    with contextlib.suppress(OSError, UserError):  # `plugin_environment` tries again, and says what is wrong
        _copy_modules(_control_folder(directory, environ))


def selection_environment(directory: str, environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Returns the variables that make pytest run one group of a plan, without marks or a sampler."""
    plugin = _copy_plugin(_control_folder(directory, environ))
    return _loading_variables(plugin, environ) | option_variables(settings, environ)


def option_variables(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that pass ci-gpu's settings to the hook and the plugin.

    `environ` is what the job would otherwise have, which an enclosing job's ci-gpu may have added to.
    """
    plan = {PLAN_VARIABLE: settings.plan, GROUP_VARIABLE: settings.plan_group}
    variables = {name: value for name, value in plan.items() if value}
    if settings.disabled or not (settings.tests or settings.python_hook):
        return variables
    for name, is_on in (
        (TORCH_PEAK_VARIABLE, settings.torch_peak),
        (PYTHON_HOOK_VARIABLE, settings.python_hook),
    ):
        if not is_on or environ.get(name, "").strip().lower() in OFF_WORDS:
            variables[name] = str(int(is_on))
    if settings.tests and NO_TESTS_VARIABLE in environ:
        variables[NO_TESTS_VARIABLE] = ""
    elif not settings.tests and INBOX_VARIABLE not in environ:
        variables[NO_TESTS_VARIABLE] = "1"
    return variables


def container_arguments(
    directory: str, environ: Mapping[str, str], python_path: str, settings: Settings
) -> list[str]:
    """Prepares the plugin for a container, and returns the flags for `docker run` or `podman run`.

    Any user in the container can then write marks to the inbox, but cannot read them.
    """
    control = _control_folder(directory, environ)
    plugin = _copy_plugin(control)
    # Unlike --mount, --volume does not fail if the engine cannot see the path. z is for SELinux.
    volumes = [f"{plugin}:{_PLUGIN_IN_CONTAINER}:ro,z"]
    variables = {"PYTHONPATH": _with_plugin(python_path, _PLUGIN_IN_CONTAINER)}
    if not settings.disabled:
        inbox = _open_inbox(control)
        os.chmod(inbox, 0o711)
        os.chmod(os.path.join(inbox, MESSAGES), 0o622)
        os.chmod(os.path.join(inbox, WAKE), 0o666)
        volumes.append(f"{inbox}:{_INBOX_IN_CONTAINER}:z")
        variables[INBOX_VARIABLE] = _INBOX_IN_CONTAINER
    volumes.append(f"{_container_cache(control, plugin)}:{_PLUGIN_IN_CONTAINER}/{_CACHE}:z")
    if settings.plan:
        volumes.append(f"{settings.plan}:{_PLAN_IN_CONTAINER}:ro,z")
        settings = settings._replace(plan=_PLAN_IN_CONTAINER)
    variables |= option_variables(settings, {})
    return [
        *(f"--volume={volume}" for volume in volumes),
        *(f"--env={name}={value}" for name, value in variables.items()),
    ]


def _loading_variables(plugin: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make any Python start the hook from this folder."""
    return {"PYTHONPATH": _with_plugin(environ.get("PYTHONPATH", ""), plugin)}


def _with_plugin(python_path: str, plugin: str) -> str:
    """Puts the folder first, since Python runs only the first `sitecustomize` on its path."""
    entries = python_path.split(":") if python_path else []
    return ":".join([plugin, *(entry for entry in entries if entry != plugin)])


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
    """Copies the plugin into the control folder. Returns the path for PYTHONPATH."""
    plugin = _copy_modules(control)
    _renew_bundle(plugin, os.path.join(plugin, _CACHE))
    return plugin


def _copy_modules(control: str) -> str:
    """Copies the modules that are missing from the control folder or differ, and returns their folder."""
    plugin = os.path.join(control, "plugin")
    files: dict[str, bytes] = {}
    for target, source in _sources_by_target().items():
        if not _is_copy(os.path.join(plugin, target), source):
            files |= _module_files(source, target)
    for folder in sorted({"", *map(os.path.dirname, files)}):
        os.makedirs(os.path.join(plugin, folder), exist_ok=True)
        os.chmod(os.path.join(plugin, folder), 0o755)
    draft = os.path.join(control, f"draft-{os.getpid()}")
    for name, content in files.items():
        _write_atomically(os.path.join(plugin, name), content, draft)
    return plugin


def _container_cache(control: str, plugin: str) -> str:
    """Makes the folder in which a container's Python keeps the hook's bytecode, and returns its path.

    Without it, any other version of Python would compile `sitecustomize.py` at each start, which doubles the
    hook's cost. The host never runs what is in this folder, since a container can write there.
    """
    private = os.path.dirname(os.path.join(control, INBOX))
    os.makedirs(private, mode=0o700, exist_ok=True)
    cache = os.path.join(private, "bytecode")
    os.makedirs(cache, exist_ok=True)
    os.chmod(cache, 0o755)
    _renew_bundle(plugin, cache)
    return cache


def _renew_bundle(plugin: str, cache: str) -> None:
    """Replaces the hook's bytecode in a folder, which an earlier release of ci-gpu may have left there."""
    for pattern in ("bundle.*", "sitecustomize.*"):
        for path in Path(cache).glob(pattern):
            path.unlink(missing_ok=True)
    make_bundle(plugin, cache)


def _sources_by_target() -> dict[str, str]:
    """Returns each file to copy, by its relative path in the copy, in the order in which to write them."""
    root = Path(__file__).parents[1]
    sources = {}
    for package in _COPIED_PACKAGES:
        for name in os.listdir(root / package):
            if name.endswith(".py") and name not in _MOVED_FILES:
                sources[f"{MODULE}/{package}/{name}"] = f"{root}/{package}/{name}"
    for name, target in _MOVED_FILES.items():
        sources[target] = f"{root}/pytest_plugin/{name}"
    return sources


def _is_copy(path: str, source: str) -> bool:
    return os.path.isfile(path) and read_bytes(path) == read_bytes(source)


def _module_files(source: str, target: str) -> dict[str, bytes]:
    """Returns a module's copy and its bytecode, which a job cannot write if the folder is read-only."""
    text = read_bytes(source)
    folder, name = os.path.split(target.removesuffix(".py"))
    code = SourceFileLoader(name, source).get_code(name)  # from ci-gpu's own cache
    bytecode = MAGIC_NUMBER + _CHECKED_BY_HASH + source_hash(text) + marshal.dumps(code)
    cached = os.path.join(folder, _CACHE, f"{name}.{sys.implementation.cache_tag}.pyc")
    return {cached: bytecode, target: text}


def _write_atomically(path: str, content: bytes, draft: str) -> None:
    """Replaces a file atomically. Another process may be importing it, and a partial file would fail it."""
    with open(draft, "wb") as stream:
        stream.write(content)
    os.chmod(draft, 0o644)
    os.replace(draft, path)
