"""Talks with GitHub's runner, through the Action's inputs and the files that a step may append to."""

import os
from collections.abc import Mapping

from ci_gpu.ci.integration.options import option
from ci_gpu.command.invocation import Invocation

RESTORED_ENDING = "-from-cache.json"


def job_status(call: Invocation) -> str:
    """Gives the job's status so far: success, failure or cancelled. It is empty if it is unknown."""
    return option(call, "github-job-status").lower()


def wants_cached_baseline(call: Invocation) -> bool:
    """Whether the job's baseline is kept in GitHub's cache."""
    if "GITHUB_ACTIONS" not in call.environ:
        return False
    text = option(call, "baseline")
    # Later steps are given the path that it was restored to.
    return text.lower() == "true" or text.endswith(RESTORED_ENDING)


def export_variables(call: Invocation, variables: Mapping[str, str]) -> None:
    """Sets variables for the job's later steps."""
    _append(call, "GITHUB_ENV", _assignments(variables))


def set_outputs(call: Invocation, outputs: Mapping[str, object]) -> None:
    """Sets the step's outputs. None becomes an empty text."""
    _append(call, "GITHUB_OUTPUT", _assignments(outputs))


def add_to_summary(call: Invocation, markdown: str) -> None:
    """Adds to the job's page."""
    _append(call, "GITHUB_STEP_SUMMARY", markdown)


def _assignments(values: Mapping[str, object]) -> str:
    delimiter = os.urandom(16).hex()  # so that no value can close its own block
    blocks = []
    for name, value in values.items():
        text = "" if value is None else value
        blocks.append(f"{name}<<{delimiter}\n{text}\n{delimiter}\n")
    return "".join(blocks)


def _append(call: Invocation, file_variable: str, text: str) -> None:
    with open(call.environ[file_variable], "a", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
