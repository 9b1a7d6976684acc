"""Tells from a process's variables which CI job it belongs to."""

from collections.abc import Mapping

Environ = Mapping[bytes, bytes]

_JOB_IDS = (b"RUNNER_TRACKING_ID", b"BUILDKITE_JOB_ID", b"CI_JOB_ID")
# The parallel branches of a Jenkins build share its tag.
_JENKINS_IDS = (b"BUILD_TAG", b"NODE_NAME", b"EXECUTOR_NUMBER")


def is_same_job(own: Environ, other: Environ) -> bool | None:
    """Whether two processes belong to one CI job. None unless both have an id from the same CI system."""
    matches = _matches(own, other, _JOB_IDS)
    # Other programs have a BUILD_TAG too.
    if all(environ.get(b"BUILD_TAG", b"").startswith(b"jenkins-") for environ in (own, other)):
        matches.append(all(_matches(own, other, _JENKINS_IDS)))
    return any(matches) if matches else None


def _matches(own: Environ, other: Environ, names: tuple[bytes, ...]) -> list[bool]:
    return [own[name] == other[name] for name in names if own.get(name) and other.get(name)]
