"""Says so when a setting has no effect where it is given. That fails nothing, even under --strict."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from ci_gpu.settings.declarations import SETTINGS, Setting, changed_settings, resolve_settings
from ci_gpu.system.messages import say

if TYPE_CHECKING:
    from ci_gpu.cli.common import Invocation
    from ci_gpu.sidecar.client import Sampling

_CREDENTIALS = ("headers", "token-command")


def tell_unused_by_sampler(call: "Invocation", command: str, groups: Collection[str]) -> None:
    """For the commands that start a sampler, which is what a job's variables are meant for."""
    if call.settings.disabled:
        return
    injects_plugin = "tests" in groups
    for setting, _ in changed_settings(
        resolve_settings(call.environ, {}, () if injects_plugin else ("tests",), lambda _: None)
    ):
        if call.environ.get(setting.variable):
            _tell(
                call, setting, f"'{command}' cannot reach the job's pytest; use 'run', or 'pytest --ci-gpu'"
            )
    for setting, _ in changed_settings(call.settings):
        if setting.name in _CREDENTIALS and not call.settings.endpoint:
            _tell(call, setting, "it is only for CI_GPU_ENDPOINT, which is not set")
        elif setting.name == "all-devices" and call.settings.devices:
            _tell(call, setting, "the devices are named")


def tell_without_findings(call: "Invocation", why: str, but: Collection[str] = ()) -> None:
    for setting in SETTINGS:
        if setting.group == "findings" and setting.name not in but and _is_flag(call, setting):
            _tell(call, setting, why)


def tell_unheeded(call: "Invocation", joined: "Sampling") -> None:
    for setting in joined.unheeded_settings():
        _tell(call, setting, "the job's sampler was started without it")


def _is_flag(call: "Invocation", setting: Setting) -> bool:
    return bool(getattr(call.args, setting.field, None))


def _tell(call: "Invocation", setting: Setting, why: str) -> None:
    name = setting.flag if _is_flag(call, setting) else setting.variable
    say(f"{name} has no effect here: {why}")
