"""`ci-gpu buildkite-token`: gets an OIDC token in containers that lack the `buildkite-agent` program."""

import argparse
import json

from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts

_DEFAULT_ENDPOINT = "https://agent.buildkite.com/v3"
LIFETIME_S = 300


def _add_audience(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--audience", required=True, help="who the token is for")


@command("ci-gpu buildkite-token --audience https://example.com", (), _add_audience)
def main(call: Invocation) -> int:
    """Asks Buildkite for an OIDC token of this job, and prints it."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    job_id = call.environ.get("BUILDKITE_JOB_ID")
    access_token = call.environ.get("BUILDKITE_AGENT_ACCESS_TOKEN")
    if not (job_id and access_token):
        raise UserError("an OIDC token needs BUILDKITE_JOB_ID and BUILDKITE_AGENT_ACCESS_TOKEN")
    endpoint = (call.environ.get("BUILDKITE_AGENT_ENDPOINT") or _DEFAULT_ENDPOINT).rstrip("/")
    body = json.dumps({"audience": call.args.audience, "lifetime": LIFETIME_S}).encode()
    try:
        request = Request(f"{endpoint}/jobs/{job_id}/oidc/tokens", body, {"Content-Type": "application/json"})
        request.add_unredirected_header("Authorization", f"Token {access_token}")
        with urlopen(request, timeout=timeouts.OIDC_REQUEST_S) as reply:
            print(json.load(reply)["token"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        # Leave out the error's text, which can contain the Authorization header.
        cause = f"HTTP {error.code}" if isinstance(error, HTTPError) else type(error).__name__
        raise UserError(f"Buildkite gave no OIDC token ({cause})") from None
    return 0
