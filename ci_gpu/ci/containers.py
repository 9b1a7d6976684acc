"""Finds the job's container from the host, through the `docker` or `podman` command."""

import json
import os
from collections.abc import Mapping

from ci_gpu.ci.systems import SYSTEMS
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.devices import Container
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings

_ENGINE_NAMES = ("docker", "podman")
_LABEL_PREFIX = "label="
_ENDED_STATUSES = ("exited", "dead", "removing")


def wanted_container(settings: Settings, environ: Mapping[str, str]) -> str | None:
    """Returns the container whose devices should be sampled, as a name, an id or `label=KEY=VALUE`.

    A container that the user names comes first. The default is the container in which the CI system will run
    the job's command, if any.
    """
    if settings.container:
        return settings.container
    for system in SYSTEMS:
        if label := system.container_label(environ):
            return _LABEL_PREFIX + label if _find_engines(environ) else None
    return None


def inspect_container(
    wanted: str,
    environ: Mapping[str, str],
    sysroot: str = "/",
    deadline_s: float = timeouts.CONTAINER_ENGINE_S,
) -> Container | None:
    """Asks each container engine for a container and its devices.

    Returns None if no engine has the container yet. Raises UserError if no engine answers.
    """
    from ci_gpu.ci.grants import read_container

    engines = _find_engines(environ)
    failures = []
    for engine in engines:
        try:
            for inspected in json.loads(_inspect(engine, wanted, environ, deadline_s) or "[]"):
                # Skip an exited container. It may belong to an earlier job that used the same name.
                if inspected["State"]["Status"] not in _ENDED_STATUSES:
                    return read_container(inspected, sysroot)
        except UserError as error:
            failures.append(f"{os.path.basename(engine)} {error}")
        except (ValueError, LookupError, TypeError, AttributeError):
            failures.append(f"{os.path.basename(engine)} did not describe a container")
    if len(failures) == len(engines):
        reason = "; ".join(failures) if engines else "neither docker nor podman is on PATH"
        raise UserError(f"cannot inspect the container {wanted}: {reason}")
    return None


def _find_engines(environ: Mapping[str, str]) -> list[str]:
    """Returns the paths of the engines on PATH.

    Avoids `shutil.which`, which imports compression libraries.
    """
    folders = environ.get("PATH", os.defpath).split(":")
    engines = []
    for name in _ENGINE_NAMES:
        for folder in folders:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                engines.append(path)
                break
    return engines


def _inspect(engine: str, wanted: str, environ: Mapping[str, str], deadline_s: float) -> str:
    """Returns the engine's JSON for a container, or "" if there is no such container."""
    if wanted.startswith(_LABEL_PREFIX):
        listing = _run_engine([engine, "ps", "--all", "--quiet", "--filter", wanted], environ, deadline_s)
        ids_newest_first = listing.split()
        if not ids_newest_first:
            return ""
        wanted = ids_newest_first[0]
    return _run_engine([engine, "container", "inspect", "--", wanted], environ, deadline_s)


def _run_engine(command: list[str], environ: Mapping[str, str], deadline_s: float) -> str:
    """Returns the output of an engine's command, which is empty if there is no such container."""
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
    reason = last_line[:300] or f"exit status {answer.returncode}"
    raise UserError(f"failed: {reason}")
