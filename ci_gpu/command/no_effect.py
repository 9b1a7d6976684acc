"""Says so when a setting has no effect where it is given. That fails nothing, even under --strict."""

from collections.abc import Collection, Iterable

from ci_gpu.command.invocation import Invocation
from ci_gpu.settings.declarations import SETTINGS, Setting, changed_settings, resolve_settings
from ci_gpu.system.messages import say

_CREDENTIALS = ("headers", "token-command")


def tell_unused_test_settings(call: Invocation, command_name: str) -> None:
    """Names the variables about tests, for a command that samples but does not start the job's pytest."""
    if call.settings.disabled:
        return
    test_settings = resolve_settings(call.environ, {}, ("tests",), lambda _: None)
    why = f"'{command_name}' cannot reach the job's pytest; use 'run', or 'pytest --ci-gpu'"
    for setting, _ in changed_settings(test_settings):
        if call.environ.get(setting.variable):  # else another setting has implied it
            _tell(call, setting, why)


def tell_unused_sampler_settings(call: Invocation) -> None:
    """Names the sampler's settings that lack another setting, or are overridden by one."""
    if call.settings.disabled:
        return
    reasons = {}
    if not call.settings.endpoint:
        reasons = dict.fromkeys(_CREDENTIALS, "it is only for CI_GPU_ENDPOINT, which is not set")
    if call.settings.devices:
        reasons["all-devices"] = "the devices are named"
    for setting, _ in changed_settings(call.settings):
        if setting.name in reasons:
            _tell(call, setting, reasons[setting.name])


def tell_unused_finding_flags(call: Invocation, why: str, but: Collection[str] = ()) -> None:
    """Names the flags about findings, for a command that makes none. `but` names those that it does use."""
    unused = [setting for setting in SETTINGS if setting.group == "findings" and setting.name not in but]
    for setting in unused:
        if _is_given_as_flag(call, setting):
            _tell(call, setting, why)


def tell_unheeded_settings(call: Invocation, settings: Iterable[Setting]) -> None:
    """Names the settings that a command was given, and that the sampler which it has joined was not."""
    for setting in settings:
        _tell(call, setting, "the job's sampler was started without it")


def _is_given_as_flag(call: Invocation, setting: Setting) -> bool:
    return bool(getattr(call.args, setting.field, None))


def _tell(call: Invocation, setting: Setting, why: str) -> None:
    name = setting.flag if _is_given_as_flag(call, setting) else setting.variable
    say(f"{name} has no effect here: {why}")
