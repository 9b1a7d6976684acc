"""Reads the options of an action or a plugin, which reach the hooks as CI_GPU_ variables."""

from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import parse_switch


def variable_for(option_name: str) -> str:
    """Returns the name of an option's variable: CI_GPU_FOO_BAR for foo-bar."""
    return "CI_GPU_" + option_name.upper().replace("-", "_")


def option(call: Invocation, name: str) -> str:
    """Returns an option's text, which is empty if it is not set."""
    return call.environ.get(variable_for(name), "").strip()


def is_on(call: Invocation, name: str, *, default: bool = False) -> bool:
    """Reads a boolean option. An invalid value causes a warning, and counts as off."""
    text = option(call, name)
    if not text:
        return default
    try:
        return parse_switch(text)
    except UserError as error:
        call.warn(f"{name}: {error}; leaving it off")
        return False
