"""The manual's links lead somewhere, it lists the report's real keys, and help stays short at the top."""

import re

import pytest
from markdown_it import MarkdownIt

from ci_gpu.cli.main import COMMANDS
from ci_gpu.model.findings import FINDING_LEVELS
from ci_gpu.settings.declarations import SETTINGS
from tests.support.program import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
KEYED_BY_DATA = (
    "causes_s",
    "inventory",
    "scopes",
    "idle_causes_s",
    "throttled_s_by_reason",
    "memory_needs_bytes",
    "memory_held_by_uuid",
)


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    tokens = blocks(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each as its file and its anchor."""
    for token in (child for block in blocks(page) for child in block.children or ()):
        target = token.attrGet("href") or token.attrGet("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    links = relative_links(page)
    return [(file, at) for file, at in links if not file.exists() or (at and at not in anchors(file))]


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `job`'s GPUs\n\n[a](#the-jobs-gpus) [b](#gone)\n\n| x |\n|---|\n| ![c](gone.png) |\n"
    )
    assert [(file.name, at) for file, at in broken_links(page)] == [("page.md", "gone"), ("gone.png", "")]


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} <= {file for file, _ in relative_links(README)}


def test_the_docs_name_every_setting_and_command():
    settings_page = (ROOT / "docs/settings.md").read_text()
    commands_page = (ROOT / "docs/commands.md").read_text()
    assert [s.variable for s in SETTINGS if f"`{s.variable}`" not in settings_page] == []
    assert [name for name in COMMANDS if f"`ci-gpu {name}" not in commands_page] == []


def test_the_docs_list_every_finding_under_its_level():
    listed = {}
    for table in (ROOT / "docs/findings.md").read_text().split("\n\n| ")[1:]:
        level = table.split()[0].lower()
        listed |= dict.fromkeys(re.findall(r"(?m)^\| `(\w+)`", table), level)
    assert listed == FINDING_LEVELS


def keys_of(value):
    """Every key at any depth, except in mappings whose keys are data."""
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item)
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            if key not in KEYED_BY_DATA:
                yield from keys_of(item)


def test_the_json_page_names_every_key_of_a_real_report(simulated):
    (simulated.cwd / "test_it.py").write_text("def test_it(): pass")
    simulated.run("run", "--tests", "--", "sh", "-c", "ci-gpu mark tests && pytest")
    simulated.run("baseline", "add", "main.json", simulated.recording)
    keys = set(keys_of(simulated.report("--baseline", "main.json")))
    assert {"memory_own_bytes", "busy_s", "baseline_runs"} <= keys
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/json.md").read_text())
    assert keys - set(documented) == set()


@pytest.mark.parametrize(
    "usage",
    [
        "run [options] -- CMD...",
        "watch [options] PID",
        "report [options] [DIR...]",
        "rank [options] PATH...",
        "pick [options] --count N [-- CMD...]",
    ],
)
def test_help_begins_with_one_line_of_usage(program, usage):
    assert program.run("help", usage.split()[0]).stdout.startswith(f"usage: ci-gpu {usage}\n\n")
