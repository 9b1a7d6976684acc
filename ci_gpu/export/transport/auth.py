"""The bearer token that CI_GPU_TOKEN_COMMAND prints."""

import base64
import contextlib
import json
import os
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
_ASSUMED_LIFETIME_S = 300  # of a token that does not say
_USED_SHARE_OF_LIFETIME = 0.8


class BearerToken:
    """Runs the command again before the token expires."""

    def __init__(self, command: str, environ: Mapping[str, str], clock: Clock) -> None:
        self._command = command
        self._environ = environ
        self._clock = clock
        self._token = ""
        self._renew_at_ns = 0
        self._is_abandoned = False
        self._process: subprocess.Popen[bytes] | None = None

    def get(self) -> str:
        """Raises UserError, whose message holds neither the command nor its output."""
        if self._clock.now_ns() >= self._renew_at_ns:
            asked_ns = self._clock.now_ns()
            self._token = _token_in(self._run())
            self._renew_at_ns = asked_ns + round(
                _lifetime_s(self._token) * _USED_SHARE_OF_LIFETIME * NS_PER_S
            )
        return self._token

    def forget(self) -> None:
        self._renew_at_ns = 0

    def abandon(self) -> None:
        """Any thread may call it, so that a command that hangs does not outlive ci-gpu."""
        self._is_abandoned = True
        self._kill_command()

    def _kill_command(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run(self) -> bytes:
        if self._is_abandoned:
            raise UserError("the token command did not end in time")
        deadline = time.monotonic() + timeouts.TOKEN_COMMAND_S
        try:
            self._process = process = subprocess.Popen(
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
    """Stops when the command ends, since a helper that it leaves behind can keep the pipe open."""
    assert process.stdout
    output = b""
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None
        if poller.poll(0 if has_ended else 50):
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
    words = output.decode(errors="replace").split()
    if words and words[0].lower() == "bearer":
        del words[0]
    if len(words) != 1 or not (words[0].isascii() and words[0].isprintable()):
        raise UserError("the token command must print one token and nothing else")
    return words[0]


def _lifetime_s(token: str) -> float:
    """What is left of a JSON Web Token's life."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return max(0.0, min(float(claims["exp"]) - time.time(), 86400))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        return _ASSUMED_LIFETIME_S
