"""These install from the package index that the machine is set up for."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ci.launcher.checkout import copy_checkout, index_settings
from tests.support.program import ROOT, need_program


def call(*words, env, cwd):
    return subprocess.check_output(words, env=env, cwd=cwd, text=True)


def install(program, package):
    """Returns a new environment that has the package."""
    environment = program.folder / "environment"
    uv = need_program("uv")
    where = {"env": program.env | index_settings(), "cwd": program.cwd}
    call(uv, "venv", "--quiet", "--python", sys.executable, environment, **where)
    call(uv, "pip", "install", "--quiet", "--python", environment, package, **where)
    return environment


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a checkout that is then deleted."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = copy_checkout(folder / "source")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=checkout, check=True)
    shutil.rmtree(checkout)
    return next(folder.glob("*.whl"))


def test_the_wheel_installs_and_runs_away_from_the_checkout(simulated, wheel):
    environment = install(simulated, wheel)

    def ci_gpu(*args):
        return call(environment / "bin/ci-gpu", *args, env=simulated.env, cwd=simulated.cwd)

    ci_gpu("start")
    simulated.wait_for_samples()
    ci_gpu("stop")
    name = json.loads(ci_gpu("report", "--format", "json"))["devices"][0]["name"]
    assert name in ci_gpu("report", "--format", "html")


def test_an_install_from_git_has_the_wheels_files_and_runs_away_from_the_checkout(program, wheel):
    checkout = copy_checkout(program.folder / "source")
    git = [need_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "All"]):
        call(*git, *words, env=program.env, cwd=checkout)
    environment = install(program, f"git+{checkout.as_uri()}")
    checkout.rename(program.folder / "gone")

    [site] = environment.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert "ci_gpu/cli/main.py" in names
        assert [name for name in names if (site / name).read_bytes() != archive.read(name)] == []
    version = call(environment / "bin/ci-gpu", "--version", env=program.env, cwd=program.cwd)
    assert version.startswith("ci-gpu ")


def test_the_locks_pin_every_dependency_by_hash_and_name_no_index():
    locks = {lock.stem: lock.read_text() for lock in (ROOT / "requirements").iterdir()}
    assert not re.search("://|index|find-links", "".join(locks.values()))
    text = locks["base"] + locks["export"]  # what the launcher installs
    pins = dict(re.findall(r"(?m)^([\w.-]+)==(\S+).*\\\n +--hash=sha256:", text))
    assert len(pins) == text.count("==")
    for needed in map(Requirement, requires("ci-gpu")):
        assert needed.marker or pins[canonicalize_name(needed.name)] in needed.specifier
    assert "opentelemetry" not in locks["base"]
