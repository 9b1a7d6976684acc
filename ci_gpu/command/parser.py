"""Builds a command's argparse parser, with a flag for each setting and the common settings listed first."""

import argparse
from collections.abc import Collection, Iterable
from typing import NoReturn

from ci_gpu.model.plain_text import plain
from ci_gpu.settings.declarations import SETTINGS, Setting

_AS_VARIABLES = "each is also a variable: --foo-bar is CI_GPU_FOO_BAR"
_MAX_SETTINGS_IN_ONE_SECTION = 10
# The section headings that are used when a command has more settings than that.
_COMMON = f"common settings ({_AS_VARIABLES})"
_COMMON_SETTINGS = ("dir", "interval", "job-name", "tests", "baseline", "endpoint")
_TOPICS = {  # the heading for each `Setting.topic`
    "failures": "failures, hangs and timeouts",
    "tests": "tests",
    "sampling": "sampling",
    "devices": "which devices",
    "findings": "findings",
    "endpoint": "OpenTelemetry",
    "spans": "OpenTelemetry",
}
_OTHER = "other settings"


def new_parser(name: str, description: str, example: str) -> argparse.ArgumentParser:
    """Returns a parser for the command `name`, with no arguments added yet."""
    return _CommandParser(
        prog=f"ci-gpu {name}",
        description=description,
        epilog="example:\n  " + example.replace("\n", "\n  "),
        formatter_class=_OneLineUsageFormatter,
        allow_abbrev=False,
    )


def add_settings(parser: argparse.ArgumentParser, groups: Collection[str]) -> None:
    """Adds a flag for each setting in these groups. A long list is divided into sections."""
    settings = [setting for setting in SETTINGS if setting.is_among(groups)]
    sections = {f"settings ({_AS_VARIABLES})": settings}
    if len(settings) > _MAX_SETTINGS_IN_ONE_SECTION:
        sections = _divide(settings)
    for heading, members in sections.items():
        section = parser.add_argument_group(heading)  # --help leaves out an empty one
        for setting in members:
            _add_flag(section, setting)


def _divide(settings: list[Setting]) -> dict[str, list[Setting]]:
    """Groups the settings by heading: common settings first, then each topic, then the rest."""
    headings = (_COMMON, *_TOPICS.values(), _OTHER)
    sections: dict[str, list[Setting]] = {heading: [] for heading in headings}
    for setting in settings:
        heading = _COMMON if setting.name in _COMMON_SETTINGS else _TOPICS.get(setting.topic, _OTHER)
        sections[heading].append(setting)
    return sections


def _add_flag(section: "argparse._ArgumentGroup", setting: Setting) -> None:
    """Adds `--name VALUE`, or `--name` and `--no-name` for a switch.

    Every flag stores a string, so that flags and variables are parsed in the same way.
    """
    field = setting.field
    if setting.metavar:
        section.add_argument(setting.flag, dest=field, metavar=setting.metavar, help=setting.description)
        return
    section.add_argument(setting.flag, dest=field, action="store_const", const="on", help=setting.description)
    off_help = "turn that off" if setting.default else argparse.SUPPRESS
    section.add_argument(f"--no-{setting.name}", dest=field, action="store_const", const="off", help=off_help)


class _CommandParser(argparse.ArgumentParser):
    """A parser that sanitizes its error messages, because they echo user input into a CI log."""

    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


class _OneLineUsageFormatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the usage message, which precedes every error, to one line. By default it lists every flag."""

    def __init__(self, prog: str) -> None:
        # A fixed width keeps argparse from importing shutil and its compression libraries.
        super().__init__(prog, width=80)

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], *_args: object, **_options: object
    ) -> None:
        words = ["%(prog)s [options]"]
        for action in actions:
            is_positional = not action.option_strings
            if is_positional:
                shape = {"*": "[{}...]", "+": "{}..."}.get(str(action.nargs), "{}")
                words.append(shape.format(action.metavar))
            elif action.required:
                words.append(f"{action.option_strings[0]} {action.metavar}")
        super().add_usage(" ".join(words), [], [])
