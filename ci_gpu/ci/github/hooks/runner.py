"""Communicates with GitHub's runner, through the Action's inputs and the runner's environment files."""

import os
from collections.abc import Mapping

from ci_gpu.ci.integration.options import option
from ci_gpu.command.invocation import Invocation

RESTORED_ENDING = "-from-cache.json"  # the suffix of a baseline file that was restored from the cache


def job_status(call: Invocation) -> str:
    """Returns the job's status so far: success, failure or cancelled. It is empty if it is unknown."""
    return option(call, "github-job-status").lower()


def wants_cached_baseline(call: Invocation) -> bool:
    """Whether the job's baseline is kept in GitHub's cache."""
    if "GITHUB_ACTIONS" not in call.environ:
        return False
    text = option(call, "baseline")
    # In later steps the option holds the path of the restored file.
    return text.lower() == "true" or text.endswith(RESTORED_ENDING)


def export_variables(call: Invocation, variables: Mapping[str, str]) -> None:
    """Sets variables for the job's later steps."""
    _append(call, "GITHUB_ENV", _assignments(variables))


def set_outputs(call: Invocation, outputs: Mapping[str, object]) -> None:
    """Sets the step's outputs. None becomes an empty string."""
    _append(call, "GITHUB_OUTPUT", _assignments(outputs))


def add_to_summary(call: Invocation, markdown: str) -> None:
    """Appends Markdown to the job summary."""
    _append(call, "GITHUB_STEP_SUMMARY", markdown)


def _assignments(values: Mapping[str, object]) -> str:
    delimiter = os.urandom(16).hex()  # random, so that no value can contain the delimiter
    blocks = []
    for name, value in values.items():
        text = "" if value is None else value
        blocks.append(f"{name}<<{delimiter}\n{text}\n{delimiter}\n")
    return "".join(blocks)


def _append(call: Invocation, file_variable: str, text: str) -> None:
    with open(call.environ[file_variable], "a", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
