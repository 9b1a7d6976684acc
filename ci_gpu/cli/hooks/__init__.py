"""The commands behind the GitHub Action, the Buildkite hooks, `pytest --ci-gpu` and vLLM's file.

They are not for users, and the overview leaves them out. But an Action or a hook of one release calls the
`ci-gpu` on PATH, which may be of another, so their names and flags must not change.
"""

from collections.abc import Mapping, Sequence

from ci_gpu.ci.buildkite import hooks as buildkite
from ci_gpu.ci.buildkite import oidc
from ci_gpu.ci.github import hooks as github
from ci_gpu.cli.hooks import pytest_option
from ci_gpu.system.messages import say

_COMMANDS = {
    "github-start": github.start,
    "github-early-stop": github.early_stop,
    "github-stop": github.stop,
    "github-overview": github.build_overview,
    "buildkite-start": buildkite.start,
    "buildkite-stop": buildkite.stop,
    "pytest-start": pytest_option.start,
    "buildkite-token": oidc.token,
}


def execute(name: str, argv: Sequence[str], environ: Mapping[str, str]) -> int:
    if name not in _COMMANDS:
        say(f"there is no command {name!r} in this version")
        return 2
    if name.startswith("buildkite-"):
        environ = {**environ, **buildkite.option_variables(environ)}
    # Only a budget may fail a job.
    return _COMMANDS[name].execute(name, "for a CI integration", argv, {**environ, "CI_GPU_STRICT": ""})
