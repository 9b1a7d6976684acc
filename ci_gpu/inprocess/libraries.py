"""Attaches ci-gpu to a library that the job has just imported.

Many processes import none of these libraries, so the start-up hook imports this module at the first of them.
"""

import sys

from .imports import ImportWatcher, call_safely

TYPE_CHECKING = False  # Importing `typing` would take longer than `multiprocessing` itself.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Protocol

    import pytest

    from .child_endings import ChildProcess
    from .framework_events import FrameworkEvents
    from .mailbox import Mailbox

    class Reporter(Protocol):
        """What the libraries need of `hook.ProcessReporter`."""

        mailbox: Mailbox
        imports: ImportWatcher
        frameworks: FrameworkEvents | None

        def introduce(self) -> None:
            """Sends the process's record again, if its rank has changed."""

        def test_process(self) -> str | None:
            """The identity of the process above this one that runs tests, if there is one."""

        def on_error(self, error: BaseException) -> None:
            """Reports the exception that ends the process."""


def attach_to_runner(module: "ModuleType", inbox: str, pytest_plugin: str) -> None:
    """Has the tests of `_pytest.config` or `unittest` measured. `pytest_plugin` is a module's name."""
    if module.__name__ == "unittest":
        from .unittest_adapter import install

        install(inbox)
    else:
        _add_to_pytest(module, pytest_plugin)


def attach_reporter(module: "ModuleType", reporter: "Reporter") -> None:
    """Follows what the process does with `multiprocessing.process`, or else with a GPU framework."""
    if module.__name__ == "multiprocessing.process":
        _watch_children(module.BaseProcess, reporter)
        return
    from .stack_file import hold_for_framework

    hold_for_framework()
    if module.__name__ in ("torch.cuda", "jax"):
        _watch_frameworks(reporter)


def _add_to_pytest(module: "ModuleType", plugin_name: str) -> None:
    """Registers the plugin right after pytest's own, whatever the job's options and variables say."""
    __import__(plugin_name)
    plugin = sys.modules[plugin_name]
    make_config = module.get_config

    def get_config(*args: object, **kwargs: object) -> "pytest.Config":
        config: pytest.Config = make_config(*args, **kwargs)
        call_safely(config.pluginmanager.register, plugin, plugin_name)
        return config

    vars(module)["get_config"] = get_config


def _watch_children(process_class: "type[ChildProcess]", reporter: "Reporter") -> None:
    from .child_endings import ChildWatcher

    def on_start(process: "ChildProcess") -> None:
        if reporter.frameworks:
            reporter.frameworks.on_child_start(process)

    ChildWatcher(on_start, reporter.on_error).install(process_class)


def _watch_frameworks(reporter: "Reporter") -> None:
    from .framework_events import FrameworkEvents

    if reporter.frameworks is None:
        inbox = reporter.mailbox.inbox
        reporter.frameworks = FrameworkEvents(
            inbox, reporter.imports, reporter.test_process, reporter.introduce
        )
        reporter.frameworks.install()
