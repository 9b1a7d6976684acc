"""The commands, flags, variables and API names that the user docs show are there."""

import argparse
import dataclasses
import re
from unittest import mock

import pytest
import yaml

import ci_gpu
from ci_gpu.cli.main import main
from ci_gpu.settings.declarations import SETTINGS
from tests.compatibility.interface import SAMPLE, command_lines, user_docs
from tests.support.program import ROOT

SOURCES = ("*.py", "ci_gpu/**/*.py", "scripts/*", "integrations/*/*.py", "clickhouse/*.yaml")


def flags_of(command):
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with pytest.raises(SystemExit):
            main([command], {})
    parser = parse.call_args.args[0]
    return {flag for action in parser._actions for flag in action.option_strings}


def test_only_ci_gpus_own_flags_are_taken_from_a_command_line():
    text = "`ci-gpu run --tests -- pytest --lf` and\n```sh\nci-gpu rank a \\\n --by cost | jq --tab\n```"
    assert sorted(command_lines(text)) == [("rank", ["--by"]), ("run", ["--tests"])]


def test_each_command_takes_the_flags_that_it_is_shown_with():
    shown = {}
    for command, flags in command_lines(user_docs()):
        shown.setdefault(command, set()).update(flags)
    assert "--tests" in shown["run"]
    refused = {command: flags - flags_of(command) for command, flags in shown.items()}
    assert {command: flags for command, flags in refused.items() if flags} == {}


def test_each_variable_is_read():
    files = [path for pattern in SOURCES for path in ROOT.glob(pattern) if path.is_file()]
    source = "".join(path.read_text() for path in files)
    plugin = yaml.safe_load((ROOT / "buildkite-hooks/plugin.yml").read_text())["configuration"]
    read = set(re.findall(r"\bCI_\w+", source))
    read |= {setting.variable for setting in SETTINGS}
    read |= {"CI_GPU_" + option.upper().replace("-", "_") for option in plugin["properties"]}
    shown = set(re.findall(r"\bCI_(?:GPU|INFRA)_[A-Z_]*[A-Z]\b", user_docs()))
    assert "CI_GPU_ENDPOINT" in shown
    assert shown - read == set()


def test_each_name_of_the_api_is_there():
    page = (ROOT / "docs/python.md").read_text()
    assert set(re.findall(r"\bci_gpu\.(\w+)", page)) <= set(ci_gpu.__all__)
    names = {*ci_gpu.__all__, *dir(ci_gpu.load(SAMPLE / "recording"))}
    names |= {"ci_gpu", "None", "run"}  # the page's other words in code, such as its example's variable
    for name in ci_gpu.__all__:
        value = getattr(ci_gpu, name)
        names.update(dir(value))
        if dataclasses.is_dataclass(value):
            names.update(field.name for field in dataclasses.fields(value))
    names.update(ci_gpu.record.__annotations__)
    shown = set(re.findall(r"`(?!CI_GPU_)(\w+)(?:\(\w*\))?`", page))
    assert "memory_peak_bytes" in shown
    assert shown - names == set()
