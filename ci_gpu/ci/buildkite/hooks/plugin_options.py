"""Turns the plugin's options into CI_GPU_ variables."""

import json
import shlex
from collections.abc import Mapping

from ci_gpu.ci.buildkite.hooks.token import LIFETIME_S
from ci_gpu.ci.integration.options import variable_for
from ci_gpu.gates.budget import BUDGET_OPTIONS
from ci_gpu.settings.declarations import SETTINGS

_OWN_OPTIONS = ("artifact", "oidc-audience", "save-baseline")
_KNOWN_VARIABLES = {setting.variable for setting in (*SETTINGS, *BUDGET_OPTIONS)}
_KNOWN_VARIABLES |= set(map(variable_for, _OWN_OPTIONS))
_AUDIENCE_VARIABLE = variable_for("oidc-audience")


def option_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns a variable for each option that is set, plus a token command if an OIDC audience is set."""
    texts = {variable_for(name): _as_text(value) for name, value in _read_options(environ).items()}
    variables = {name: text for name, text in texts.items() if text and name in _KNOWN_VARIABLES}
    audience = variables.get(_AUDIENCE_VARIABLE, environ.get(_AUDIENCE_VARIABLE, "")).strip()
    if audience:
        request = f"buildkite-agent oidc request-token --audience {shlex.quote(audience)}"
        variables.setdefault("CI_GPU_TOKEN_COMMAND", f"{request} --lifetime {LIFETIME_S}")
    return variables


def unknown_options(environ: Mapping[str, str]) -> list[str]:
    """Returns the names of the configured options that the plugin does not recognize."""
    return [name for name in _read_options(environ) if variable_for(name) not in _KNOWN_VARIABLES]


def _read_options(environ: Mapping[str, str]) -> dict[str, object]:
    """Reads the plugin's options from their JSON variable.

    The agent also sets one variable per option, but their names depend on the plugin's URL.
    """
    try:
        options = json.loads(environ.get("BUILDKITE_PLUGIN_CONFIGURATION", ""))
    except ValueError:  # the variable is unset when ci-gpu runs from the agent's own hooks
        return {}
    return options if isinstance(options, dict) else {}


def _as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value)
