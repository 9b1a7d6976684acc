"""Prints notices about settings that have no effect. They never fail a command, even under --strict."""

from collections.abc import Collection, Iterable

from ci_gpu.command.invocation import Invocation
from ci_gpu.settings.declarations import SETTINGS, Setting
from ci_gpu.settings.given import changed_settings, resolve_settings
from ci_gpu.system.messages import say

_CREDENTIALS = ("headers", "token-command")


def tell_unused_test_settings(call: Invocation, why: str) -> None:
    """Reports the test-related settings that are given, for a command that cannot pass them to the job."""
    if call.settings.disabled:
        return
    test_settings = resolve_settings(call.environ, vars(call.args), ("tests",), lambda _: None)
    for setting, _ in changed_settings(test_settings):
        is_given = _is_given_as_flag(call, setting) or call.environ.get(setting.variable)
        if is_given:  # and not only implied by another setting
            _tell(call, setting, why)


def tell_unused_sampler_settings(call: Invocation) -> None:
    """Reports sampler settings that depend on an unset setting, or that another setting overrides."""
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
    """Reports finding-related flags given to a command that makes no findings, except the flags in `but`."""
    unused = [setting for setting in SETTINGS if setting.group == "findings" and setting.name not in but]
    for setting in unused:
        if _is_given_as_flag(call, setting):
            _tell(call, setting, why)


def tell_unheeded_settings(call: Invocation, settings: Iterable[Setting]) -> None:
    """Reports settings that the command was given, but that the sampler it joined was started without."""
    for setting in settings:
        _tell(call, setting, "the job's sampler was started without it")


def _is_given_as_flag(call: Invocation, setting: Setting) -> bool:
    return bool(getattr(call.args, setting.field, None))


def _tell(call: Invocation, setting: Setting, why: str) -> None:
    name = setting.flag if _is_given_as_flag(call, setting) else setting.variable
    say(f"{name} has no effect here: {why}")
