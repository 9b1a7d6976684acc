"""A script is said to go past a command only if the real shell does."""

import os
import subprocess
import sys

import pytest

from ci_gpu.inprocess.shell_script import goes_past

# `probe a` exits with 7. Whatever goes past it ends with another status.
FAILS_WITH_IT = [
    "probe a",
    "cd / && X=1 probe a > /dev/null 2>&1 # || true\n",
    "set -e; probe a; false",
    "set -euo pipefail\nprobe \\\n  'a' |\n cat\nfalse",
    "set -o errexit; true || true; probe a; false",
    "probe a && true && false",
    "probe a || exit 7; false",
    "probe a || { echo no; exit 7; }; false",
    "probe a; exit $?; false",
    "probe a; status=$?; echo; exit $status",
    "probe a || status=$?\nexit $status",
    'set -e; probe b || true; P=probe; "$P" x || true; probe "${A:-a}" || exit; false',
    "set -e; for i in 1 2; do probe a; done; false",
    "set -e; if true; then probe a; else false; fi; false",
    "set -e; case x in y) false;; x) probe a;; esac; false",
    "set -e; main() {\n probe a\n false\n}\nmain; false",
    "set -e; (cd /; probe a); false",
    "set -e; cat <<EOF\nit's (\nEOF\nprobe a; false",
    "trap 'true; true' INT; probe a",
    "trap 'exit 7' ERR; probe a; false",
    "probe a || FAILED=7; echo; exit $FAILED",
    "if ! probe a; then exit 7; fi",
    "if probe a; then echo; else FAILED=7; fi; exit $FAILED",
    "probe a; if [ $? -ne 0 ]; then exit 7; fi",
    "probe a 2>&1 | tee /dev/null; exit ${PIPESTATUS[0]}",
    "P=probe; set -e; $P a; false",
    "die() { exit 7; }; probe a || die",
    "check() { probe a; return; }; check",
    "probe a & wait $!",
    "source <(echo set -e); probe a; false",
    "set -e; source <(echo probe a); false",
    "set -e; x=$(probe a); false",
    "probe a || probe a",
    "echo probe a; probe a",
    "set -e; cleanup() { set +e; true; }; trap cleanup EXIT; probe a; false",
    "set -e; (set +e; true); probe a; false",
    "main() { probe a; false; }; set -e; main",
    "main() { probe a | cat; false; }; set -eo pipefail; main",
    "probe a; ((all |= $?)); exit $all",
    "probe a; all=$((all + $?)); exit $all",
    "if probe a; then exit 0; fi; exit 7",
    "for i in 1 2; do probe a && exit 0; done; exit 7",
]
GOES_PAST = [
    "probe a || true; false",
    "probe a || :; exit 1",
    "probe a || { echo none; true; }; false",
    "probe a; false",
    "probe a; exit 1",
    "set -e; probe a ||\n echo no; false",
    "set -e; true install probe; probe a || true; false",
    "set -e; probe a && true; false",
    "set -e; probe a && true || true; false",
    "set -e; set +e; probe a; false",
    "set -e; probe a | cat; false",
    "set -eo pipefail; probe a | cat || true; false",
    "set -e; if probe a; then FOUND=1; fi; false",
    "set -e; if ! probe a; then echo none; fi; false",
    "set -e; if true && probe a\nthen true; fi; false",
    "set -e; while probe a; do true; done; false",
    "set -e; { probe a; } || true; false",
    "set -e; (probe a) || true; false",
    "set -e; check() { probe a; }; check || true; false",
    "set -e; function check { probe a; }; check || true; false",
    "set -e; check() { probe a; }; if check; then true; fi; false",
    "for i in 1; do probe a; done; false",
    "echo set -e; probe a; false",
    "set -e; main() { set +e; probe a; false; }; main",
    "probe a; set -e; false",
]


@pytest.mark.parametrize("script", FAILS_WITH_IT + GOES_PAST)
def test_whether_a_script_goes_past_a_command(script):
    status = subprocess.run(
        ["bash", "-c", f"probe() {{ return 7; }}\n{script}"], capture_output=True
    ).returncode
    assert (status == 7) == (script in FAILS_WITH_IT)
    assert goes_past(script, [], ["/usr/bin/python3", "/venv/bin/probe", "a"]) == (script in GOES_PAST)


ASK = "from ci_gpu.inprocess.calling_scripts import is_ignored_by_script as ask; print(ask())"
CALLS = {
    "no shell": ("timeout 60 {ask}", False),
    "GitHub's step": ("bash --noprofile -eo pipefail step.sh", False),
    "the same without -e": ("bash step.sh", True),
    "dash": ("sh -e step.sh", False),
    "a script that another goes past": ("sh -c 'sh -e step.sh || true; false'", True),
    "a script that another fails with": ("sh -ec 'sh -e step.sh; false'", False),
    "through a wrapper": ("sh -c 'timeout 60 {ask} || true; false'", True),
    "a subshell": ("sh -ec '({ask}; false); false'", False),
    "a wrapper under -e": ("bash -ec 'timeout 10m {ask}; false'", False),
    "a sourced script, as Buildkite's hooks are": ("bash -ec '. ./step.sh; false'", False),
    "commands from a pipe": ("sh -e < step.sh", False),
}


@pytest.mark.parametrize(("call", "is_ignored"), CALLS.values(), ids=CALLS)
def test_a_process_finds_the_scripts_above_it(tmp_path, call, is_ignored):
    ask = f"{sys.executable} {tmp_path}/ask.py"
    (tmp_path / "ask.py").write_text(ASK)
    (tmp_path / "step.sh").write_text(f"cd /\n{ask}\nfalse\n")
    # The first `timeout` stands for `ci-gpu run`: it lacks the hook's variable, so the job begins below it.
    command = f"exec timeout 60 env CI_GPU_INBOX=/nowhere {call.format(ask=ask)}"
    variables = {"PATH": os.defpath, "PYTHONPATH": os.getcwd()}
    done = subprocess.run(command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout == f"{is_ignored}\n", done.stderr
