"""The name in a `step` mark, which lists all the steps of the CI system that are running."""

from collections.abc import Iterable

_SEPARATOR = " + "  # no step's id has a plus sign


def joint_name(step_names: Iterable[str]) -> str:
    """Names the steps together, in the same way whichever started first. Empty names are left out."""
    return _SEPARATOR.join(sorted(set(step_names) - {""}))


def overlapping_steps(name: str) -> list[str]:
    """Lists the steps in a joint name. The list is empty unless there are several."""
    return name.split(_SEPARATOR) if _SEPARATOR in name else []
