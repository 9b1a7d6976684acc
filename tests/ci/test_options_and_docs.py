import re

import pytest
import yaml

from ci_gpu.settings.declarations import SETTINGS
from tests.support.program import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]
PLUGIN = yaml.safe_load((ROOT / "buildkite-hooks/plugin.yml").read_text())["configuration"]["properties"]
NOT_OFFERED = {"strict", "lock-dir"}  # only a budget may fail a job, and neither integration runs `pick`
BUDGETS = {"max-memory", "max-test-memory", "min-utilization", "fail-on", "min-coverage"}
BUDGETS |= {"max-memory-growth", "max-time-growth"}


def examples(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


@pytest.mark.parametrize(
    ("declared", "own", "page"),
    [
        (
            ACTION,
            {
                "command",
                "github-check-run-id",
                "github-job-status",
                "github-matrix",
                "reports",
                "save-baseline",
            },
            "github-actions.md",
        ),
        (PLUGIN, {"artifact", "oidc-audience", "save-baseline"}, "buildkite.md"),
    ],
)
def test_options_mirror_the_settings_and_the_rest_are_documented(declared, own, page):
    assert set(declared) == {setting.name for setting in SETTINGS} - NOT_OFFERED | BUDGETS | own
    assert not any(option.get("required") for option in declared.values())
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in BUDGETS | own if f"`{name}`" not in text] == []
    used = re.findall(r"(?m)(?:with|#main):\n((?: {4,}[\w-]+: .*\n)+)", "".join(examples(page, "yaml")))
    names = {name for block in used for name in yaml.safe_load(block)} - {"name", "path"}  # upload-artifact's
    assert names
    assert names <= set(declared)


def test_the_plugins_switches_are_booleans():
    switches = {setting.name for setting in SETTINGS if not setting.metavar} - NOT_OFFERED
    assert {name for name in PLUGIN if PLUGIN[name]["type"] == "boolean"} == switches | {
        "artifact",
        "save-baseline",
    }
