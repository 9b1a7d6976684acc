"""Builds a command's argparse parser: settings as flags, and help with the common ones first."""

import argparse
from collections.abc import Collection, Iterable
from typing import NoReturn

from ci_gpu.model.plain_text import plain
from ci_gpu.settings.declarations import SETTINGS, Setting

_AS_VARIABLES = "each is also a variable: --foo-bar is CI_GPU_FOO_BAR"
_MOST_IN_ONE_SECTION = 10
# The headings of a longer list.
_COMMON = f"common settings ({_AS_VARIABLES})"
_COMMON_SETTINGS = ("dir", "interval", "job-name", "tests", "baseline", "endpoint")
_TOPICS = {  # by group of settings
    "sampling": "sampling",
    "devices": "which devices",
    "tests": "tests",
    "findings": "findings",
    "endpoint": "OpenTelemetry",
    "spans": "OpenTelemetry",
}
_OTHER = "other settings"


def new_parser(name: str, description: str, example: str) -> argparse.ArgumentParser:
    """Makes the parser of the command `name`, as yet without arguments."""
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
    if len(settings) > _MOST_IN_ONE_SECTION:
        sections = _divide(settings)
    for heading, members in sections.items():
        section = parser.add_argument_group(heading)  # --help leaves out an empty one
        for setting in members:
            _add_flag(section, setting)


def _divide(settings: list[Setting]) -> dict[str, list[Setting]]:
    """Gives the settings by heading: the common ones, then those of each topic, then the rest."""
    headings = (_COMMON, *_TOPICS.values(), _OTHER)
    sections: dict[str, list[Setting]] = {heading: [] for heading in headings}
    for setting in settings:
        heading = _COMMON if setting.name in _COMMON_SETTINGS else _TOPICS.get(setting.group, _OTHER)
        sections[heading].append(setting)
    return sections


def _add_flag(section: "argparse._ArgumentGroup", setting: Setting) -> None:
    """Adds `--name VALUE`, or `--name` and `--no-name` for a switch. Each gives text, like a variable."""
    field = setting.field
    if setting.metavar:
        section.add_argument(setting.flag, dest=field, metavar=setting.metavar, help=setting.description)
        return
    section.add_argument(setting.flag, dest=field, action="store_const", const="on", help=setting.description)
    off_help = "turn that off" if setting.default else argparse.SUPPRESS
    section.add_argument(f"--no-{setting.name}", dest=field, action="store_const", const="off", help=off_help)


class _CommandParser(argparse.ArgumentParser):
    """A parser whose errors cannot act on a CI log, although they repeat what was typed."""

    def error(self, message: str) -> NoReturn:
        super().error(plain(message))


class _OneLineUsageFormatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the usage, which also heads every error, to one line. argparse's would list every setting."""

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
