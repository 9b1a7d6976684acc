"""Reads the settings that the user has given as flags and variables."""

from collections.abc import Collection, Mapping
from typing import Any

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.settings import parsers
from ci_gpu.settings.declarations import SETTINGS, Setting, Settings

_MEMORY_LIMIT_VARIABLES = ("CI_GPU_MAX_MEMORY", "CI_GPU_MAX_TEST_MEMORY", "CI_GPU_MAX_MEMORY_GROWTH")
_FIELDS_THAT_IMPLY_TESTS = ("baseline", "pack", "torch_peak", "plan_group")
_PEAK_INTERVAL_FOR_GATES_S = 0.1


def resolve_settings(
    environ: Mapping[str, str], flags: Mapping[str, str | None], groups: Collection[str], on_bad: Warn
) -> Settings:
    """Reads the settings in `groups` from flags and variables, and adds the values that they imply.

    `flags` maps each setting's field name to the text of its flag. A flag overrides a variable. A setting
    with an invalid value is reported to `on_bad`, and keeps its default.
    """
    values = _parse_given_values(environ, flags, groups, on_bad)
    if environ.get("CI_INFRA_GPU_SAMPLING", "").strip().lower() in parsers.WORDS_FOR_OFF:
        values["disabled"] = True
    # A job with a baseline need not have tests, and a plan's group may be empty.
    if values.get("tests", values.get("pack")) and not values.get("plan_group"):
        values["expects_tests"] = True
    if any(values.get(field) for field in _FIELDS_THAT_IMPLY_TESTS):
        values.setdefault("tests", True)
    if values.get("tests"):
        values.setdefault("python_hook", True)
    is_peak_judged = bool(values.get("baseline")) or _has_memory_budget(environ)
    if is_peak_judged and "sampling" in groups:
        values.setdefault("peak_interval_s", _PEAK_INTERVAL_FOR_GATES_S)
    return Settings(**values)


def _parse_given_values(
    environ: Mapping[str, str], flags: Mapping[str, str | None], groups: Collection[str], on_bad: Warn
) -> dict[str, Any]:
    """Parses the settings that the user gave, and returns their values by field."""
    values = {}
    for setting in SETTINGS:
        if not setting.is_among(groups):
            continue
        given_as, text = _given_text(setting, environ, flags)
        if not text:
            continue
        try:
            values[setting.field] = setting.parse(text)
        except UserError as error:
            # Leave the value out of the message, because it could be a misplaced secret.
            on_bad(f"{given_as}: {error}")
    return values


def _given_text(
    setting: Setting, environ: Mapping[str, str], flags: Mapping[str, str | None]
) -> tuple[str, str]:
    """Returns the name of the flag or variable that sets `setting`, and its text (empty if unset)."""
    flag_text = flags.get(setting.field)
    if flag_text is not None and flag_text.strip():
        return setting.flag, flag_text.strip()
    return setting.variable, environ.get(setting.variable, "").strip()


def _has_memory_budget(environ: Mapping[str, str]) -> bool:
    """Whether a gate will judge the job's peak memory.

    The GitHub Action and the Buildkite plugin pass their budget options on as these variables.
    """
    if "near_oom" in parsers.split_finding_codes(environ.get("CI_GPU_FAIL_ON", "")):
        return True
    return any(environ.get(variable, "").strip() for variable in _MEMORY_LIMIT_VARIABLES)


def changed_settings(settings: Settings) -> list[tuple[Setting, object]]:
    """Returns the settings that are not at their defaults, each with its value."""
    changed = []
    for setting in SETTINGS:
        value = getattr(settings, setting.field)
        if value != Settings._field_defaults[setting.field]:
            changed.append((setting, value))
    return changed
