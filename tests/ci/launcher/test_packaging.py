"""These install from the package index that the machine is set up for."""

import json
import re
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ci.launcher.checkout import copy_checkout, index_settings
from tests.support.program import ROOT, need_program


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_away_from_the_checkout(simulated, origin):
    checkout, environment = copy_checkout(simulated.folder / "source"), simulated.folder / "environment"
    uv = need_program("uv")

    installing = simulated.env | index_settings()

    def call(*words, env=installing, cwd=checkout):
        return subprocess.check_output(words, env=env, cwd=cwd, text=True)

    if origin == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "--target", "wheel")
        package = next(checkout.glob("dist/*.whl"))
    else:
        git = [need_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "All"]):
            call(*git, *words, env=simulated.env)
        package = f"git+{checkout.as_uri()}"
    call(uv, "venv", "--quiet", "--python", sys.executable, environment)
    call(uv, "pip", "install", "--quiet", "--python", environment, package)
    checkout.rename(simulated.folder / "gone")

    def ci_gpu(*args):
        return call(environment / "bin/ci-gpu", *args, env=simulated.env, cwd=simulated.cwd)

    ci_gpu("start")
    simulated.wait_for_samples()
    ci_gpu("stop")
    name = json.loads(ci_gpu("report", "--format", "json"))["devices"][0]["name"]
    assert name in ci_gpu("report", "--format", "html")


def test_the_locks_pin_every_dependency_by_hash_and_name_no_index():
    locks = {lock.stem: lock.read_text() for lock in (ROOT / "requirements").iterdir()}
    assert not re.search("://|index|find-links", "".join(locks.values()))
    text = locks["base"] + locks["export"]  # what the launcher installs
    pins = dict(re.findall(r"(?m)^([\w.-]+)==(\S+).*\\\n +--hash=sha256:", text))
    assert len(pins) == text.count("==")
    for needed in map(Requirement, requires("ci-gpu")):
        assert needed.marker or pins[canonicalize_name(needed.name)] in needed.specifier
    assert "opentelemetry" not in locks["base"]
