"""Finds the job's container from outside, through the `docker` or `podman` command."""

import json
import os
from collections.abc import Mapping

from ci_gpu.ci.buildkite.identity import container_label
from ci_gpu.ci.own_container import own_container
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings

_ENGINES = ("docker", "podman")
_LABEL = "label="


def wanted_container(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """A container's name or id, or `label=KEY=VALUE`."""
    if settings.container:
        return settings.container
    label = container_label(environ)
    # The plugins can pass the job's variables into the container, but not the agent's own.
    if label is None or ("BUILDKITE_AGENT_PID" not in environ and own_container()):
        return None
    return _LABEL + label if _engines(environ) else None


def inspect_container(
    wanted: str,
    environ: Mapping[str, str],
    sysroot: str = "/",
    deadline_s: float = timeouts.CONTAINER_ENGINE_S,
) -> Container | None:
    """None while no engine has it. It is an error only if no engine answers."""
    from ci_gpu.ci.grants import read_container

    engines = _engines(environ)
    warnings = []
    for engine in engines:
        try:
            for inspected in json.loads(_inspect(engine, wanted, environ, deadline_s) or "[]"):
                # One that has ended may be an earlier job's, whose name this job will take.
                if inspected["State"]["Status"] not in ("exited", "dead", "removing"):
                    return read_container(inspected, sysroot)
        except UserError as error:
            warnings.append(f"{os.path.basename(engine)} {error}")
        except (ValueError, LookupError, TypeError, AttributeError):
            warnings.append(f"{os.path.basename(engine)} did not describe a container")
    if len(warnings) == len(engines):
        reason = "; ".join(warnings) or "neither docker nor podman is on PATH"
        raise UserError(f"cannot inspect the container {wanted}: {reason}")
    return None


def _engines(environ: Mapping[str, str]) -> list[str]:
    folders = environ.get("PATH", os.defpath).split(":")
    found = ([os.path.join(folder, name) for folder in folders] for name in _ENGINES)
    usable = ([p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)] for paths in found)
    return [paths[0] for paths in usable if paths]


def _inspect(engine: str, wanted: str, environ: Mapping[str, str], deadline_s: float) -> str:
    if wanted.startswith(_LABEL):
        newest_first = _ask(
            [engine, "ps", "--all", "--quiet", "--filter", wanted], environ, deadline_s
        ).split()
        if not newest_first:
            return ""
        wanted = newest_first[0]
    return _ask([engine, "container", "inspect", "--", wanted], environ, deadline_s)


def _ask(command: list[str], environ: Mapping[str, str], deadline_s: float) -> str:
    """The engine's output, which is empty if there is no such container."""
    import subprocess

    try:
        answer = subprocess.run(
            command,
            env=without_tokens(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=deadline_s,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"did not answer in {deadline_s:g} s") from None
    except OSError as error:
        raise UserError(f"could not be run ({error.strerror})") from None
    if answer.returncode == 0:
        return answer.stdout
    if any(words in answer.stderr.lower() for words in ("no such container", "no such object")):
        return ""
    last_line = answer.stderr.strip().rpartition("\n")[2]
    raise UserError(f"failed: {last_line[:300] or f'exit status {answer.returncode}'}")
