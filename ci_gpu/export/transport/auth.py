"""Gets the bearer token that CI_GPU_TOKEN_COMMAND prints."""

import base64
import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts
from ci_gpu.system.clock import Clock

_MAX_OUTPUT_BYTES = 1 << 16
_ASSUMED_LIFETIME_S = 300  # for a token that does not state its expiry
_LONGEST_LIFETIME_S = 86_400
_USED_SHARE_OF_LIFETIME = 0.8  # a token is renewed after this share of its lifetime
_POLL_MS = 50
_SCHEME = re.compile(r"^bearer( |$)", re.IGNORECASE)
_TOKEN = re.compile(r"[!-~]+")  # one word of printable ASCII


class BearerToken:
    """A token that a command prints. The command is run again before the token expires."""

    def __init__(self, command: str, environ: Mapping[str, str], clock: Clock) -> None:
        self._command = command
        self._environ = environ
        self._clock = clock
        self._token = ""
        self._renew_at_ns = 0
        self._is_abandoned = False
        self._process: subprocess.Popen[bytes] | None = None

    def get(self) -> str:
        """Returns a valid token. Raises UserError, with a message that omits the command and its output."""
        if self._clock.now_ns() >= self._renew_at_ns:
            asked_ns = self._clock.now_ns()
            self._token = _token_in(self._run())
            used_for_s = _lifetime_s(self._token) * _USED_SHARE_OF_LIFETIME
            self._renew_at_ns = asked_ns + round(used_for_s * NS_PER_S)
        return self._token

    def forget(self) -> None:
        """Makes the next `get` run the command again."""
        self._renew_at_ns = 0

    def abandon(self) -> None:
        """Kills the command and prevents new runs, so that none outlives ci-gpu. Any thread may call this."""
        self._is_abandoned = True
        self._kill_command()

    def _kill_command(self) -> None:
        process = self._process
        if process and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run(self) -> bytes:
        """Runs the command, and returns what it printed."""
        if self._is_abandoned:
            raise UserError("the token command did not end in time")
        deadline = time.monotonic() + timeouts.TOKEN_COMMAND_S
        try:
            process = subprocess.Popen(
                self._command,
                shell=True,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise UserError(f"cannot run the token command: {error.strerror}") from None
        self._process = process
        with process:
            try:
                output = _read_output(process, deadline)
                status = process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise UserError(
                    f"the token command did not end within {timeouts.TOKEN_COMMAND_S:g} s"
                ) from None
            finally:
                self._kill_command()
        if status:
            raise UserError(f"the token command failed with status {status}")
        return output


def _read_output(process: subprocess.Popen[bytes], deadline: float) -> bytes:
    """Reads output until the command exits.

    Waiting for end-of-file could hang, because a background child of the command may keep the pipe open.
    """
    assert process.stdout
    output = b""
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None
        if poller.poll(0 if has_ended else _POLL_MS):
            chunk = os.read(process.stdout.fileno(), _MAX_OUTPUT_BYTES)
            output += chunk
            if len(output) > _MAX_OUTPUT_BYTES:
                raise UserError("the token command printed more than 64 KiB")
            if not chunk:
                break
        elif has_ended:
            break
    return output


def _token_in(output: bytes) -> str:
    """Extracts the token from the command's output, dropping any "Bearer" prefix."""
    text = " ".join(output.decode(errors="replace").split())
    token = _SCHEME.sub("", text)
    if not _TOKEN.fullmatch(token):
        raise UserError("the token command must print one token and nothing else")
    return token


def _lifetime_s(token: str) -> float:
    """The remaining lifetime of a JSON Web Token, or an assumed lifetime for any other token."""
    try:
        payload = token.split(".")[1]
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        left_s = float(claims["exp"]) - time.time()
        return max(0.0, min(left_s, _LONGEST_LIFETIME_S))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        return _ASSUMED_LIFETIME_S
