import base64
import json
import os
import time

import psutil
import pytest

from ci_gpu.export.transport import auth
from ci_gpu.model.errors import UserError
from tests.export.rig import SECRET, SetClock
from tests.support.waiting import wait_for


def counting(tmp_path, prefix="token"):
    """A command that prints another token each time, and the environment that it needs."""
    return f'echo >> "$COUNT"; echo "{prefix}.$(wc -l < "$COUNT")"', {
        **os.environ,
        "COUNT": str(tmp_path / "count"),
    }


def test_a_401_gets_a_new_token_at_once(either_receiver, rig_for, tmp_path):
    command, environ = counting(tmp_path)
    either_receiver.play(401)
    rig = rig_for(either_receiver, environ, token_command=command, headers="Authorization=old,x-team=ml")
    rig.sample()
    rig.finish()
    sent = [(r.headers["authorization"], r.headers["x-team"]) for r in either_receiver.requests]
    assert sent == [("Bearer token.1", "ml"), ("Bearer token.2", "ml")]
    assert rig.warnings == []


@pytest.mark.parametrize("lifetime_s", [3600, None])
def test_a_token_is_kept_until_shortly_before_it_expires(tmp_path, lifetime_s):
    claims = json.dumps({"exp": time.time() + lifetime_s} if lifetime_s else {}).encode()
    command, environ = counting(
        tmp_path, "Bearer head." + base64.urlsafe_b64encode(claims).decode().rstrip("=")
    )
    clock = SetClock()
    token = auth.BearerToken(command, environ, clock)
    runs = []
    for share in (0, 0.5, 0.9):
        clock.skipped_ns = round((lifetime_s or 300) * share * 1e9)
        runs.append(token.get()[-1])
    assert runs == ["1", "1", "2"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"echo {SECRET}; echo {SECRET} >&2; exit 3", "status 3"),
        (f"echo two {SECRET}", "one token"),
        ("true", "one token"),
        (f"yes {SECRET}", "64 KiB"),
    ],
)
def test_nothing_is_sent_without_a_token(receiver, rig_for, command, cause, capfd):
    rig = rig_for(receiver, dict(os.environ), token_command=command)
    rig.sample()
    rig.finish()
    (warning,) = rig.warnings
    assert cause in warning
    assert SECRET not in warning + capfd.readouterr().err
    assert (receiver.requests, rig.on_disk().unsent) == ([], 1)


def test_a_command_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr("ci_gpu.settings.timeouts.TOKEN_COMMAND_S", 0.2)
    with pytest.raises(UserError, match="did not end"):
        auth.BearerToken("sleep 600", os.environ, SetClock()).get()


def test_a_command_that_hangs_does_not_outlive_the_export(receiver, rig_for, tmp_path):
    pid_file = tmp_path / "pid"
    rig = rig_for(receiver, dict(os.environ), token_command=f"echo $$ >> {pid_file}; exec sleep 600")
    rig.sample()
    wait_for(lambda: pid_file.exists() and pid_file.read_text())
    rig.finish(timeout_s=0.1)
    time.sleep(0.2)  # in which a second one would start
    wait_for(
        lambda: not any(psutil.pid_exists(int(pid)) for pid in pid_file.read_text().split()), timeout_s=8
    )
