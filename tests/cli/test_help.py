import re

import pytest

from ci_gpu.cli.main import COMMANDS, main


def test_the_overview_has_each_command_once_under_a_purpose(capsys):
    assert main(["--help"], {}) == 0
    text = capsys.readouterr().out.partition("example:")[0]
    assert re.findall(r"(?m)^  (\S+)", text) == list(COMMANDS)
    assert re.search(r"Gate a job:\n  wait .*\n  pick .*\n  check .*\n\n", text)


def test_a_long_help_begins_with_the_common_flags(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"], {})
    common = capsys.readouterr().out.partition("common settings")[2].partition("\n\n")[0]
    flags = re.findall(r"(?m)^  --(\S+)", common)
    assert flags == ["dir", "interval", "job-name", "tests", "endpoint", "baseline"]


def test_the_flags_for_a_failed_job_stand_together(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"], {})
    section = capsys.readouterr().out.partition("failures, hangs and timeouts:")[2].partition("\n\n")[0]
    flags = set(re.findall(r"(?m)^  --(\S+)", section))
    assert {"logs", "stall-after", "kill-on-stall", "time-limit", "exit-on-node-fault"} <= flags


@pytest.mark.parametrize(("name", "words"), [("github-later", "in this version"), ("reprot", "--help")])
def test_an_unknown_command_is_bad_usage(program, name, words):
    assert words in program.run(name, status=2).stderr
