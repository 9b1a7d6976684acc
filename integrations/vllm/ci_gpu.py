"""Takes the place of the file of this name in vLLM's .buildkite/scripts/ci-otel/. See docs/vllm.md.

Their shell runs `python3 ci_gpu.py PID`. This file hides the package of the same name, so it cannot import
it: it becomes `ci-gpu watch PID` instead, under the same pid, which is the one that their shell signals.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys


def find_program() -> str | None:
    """Finds ci-gpu on PATH, or else the launcher of the checkout that this file is in or links into."""
    checkout = os.path.realpath(__file__).rsplit(os.sep, 3)[0]
    return shutil.which("ci-gpu") or shutil.which(os.path.join(checkout, "scripts", "ci-gpu"))


def receiver() -> tuple[str | None, str | None]:
    """Gives the address and OIDC audience of vLLM's receiver. Their ci_otel.py holds the defaults."""
    endpoint = os.getenv("CI_INFRA_OTEL_ENDPOINT")
    audience = os.getenv("CI_INFRA_OTEL_AUDIENCE")
    if endpoint and audience:
        return endpoint, audience
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    try:
        import ci_otel

        return ci_otel.ENDPOINT, ci_otel.AUDIENCE
    except Exception:  # their module, in whatever state: the spool still works
        return None, None


def live_upload(program: str) -> dict[str, str]:
    """Gives the settings that send each batch as it closes. Without them, all wait in vLLM's spool."""
    if os.getenv("CI_GPU_ENDPOINT") or not os.getenv("BUILDKITE_AGENT_ACCESS_TOKEN"):
        return {}
    endpoint, audience = receiver()
    if not (endpoint and audience):
        return {}
    return {
        "CI_GPU_ENDPOINT": endpoint,
        "CI_INFRA_OTEL_ENDPOINT": endpoint,  # the spool goes there too, so a sent batch can leave it
        "CI_GPU_PROTOCOL": "http/protobuf",
        "CI_GPU_HEADERS": "",
        "CI_GPU_TOKEN_COMMAND": shlex.join([program, "buildkite-token", "--audience=" + audience]),
    }


def main() -> None:
    """Becomes `ci-gpu watch`. If it cannot, it says so and ends without failing the job."""
    program = find_program()
    if program is None:
        print("ci-gpu: not on PATH; nothing is sampled", file=sys.stderr)
        return
    environ = dict(os.environ, **live_upload(program))
    environ.pop("PYTHONPATH", None)  # it may lead back to this file, or to the job's own protobuf
    try:
        os.execve(program, [program, "watch", *sys.argv[1:]], environ)
    except OSError as error:
        print(f"ci-gpu: cannot run {program}: {error.strerror}; nothing is sampled", file=sys.stderr)


if __name__ == "__main__":
    main()
