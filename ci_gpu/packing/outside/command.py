"""Runs the command of `ci-gpu test` in a job that packs its tests."""

from collections.abc import Mapping
from typing import Protocol

from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.records import Packing
from ci_gpu.packing.booker import Booker, HeldMemory
from ci_gpu.packing.feed import ExpectedUsage, await_history, look_up
from ci_gpu.packing.ledger import folder_to_join
from ci_gpu.packing.outside.output_watch import OutputWatch


class TestCommand(Protocol):
    """A command that is recorded as one test."""

    name: str
    process: str  # `procfs.identity` of the process that runs it

    def run(self, variables: Mapping[str, str], **booking: str | int | None) -> int:
        """Marks the test's start, runs the command with these extra variables, and returns its status."""

    def mark_end(self, outcome: str | None = None) -> None:
        """Marks the test's end. By default the outcome is derived from the exit status."""

    def was_told_to_end(self) -> bool:
        """Whether a signal to terminate the test has been received."""


def run_packed(inbox: str, command: TestCommand) -> int:
    """Runs the command once its memory fits, and returns the exit status of the last attempt.

    If the command runs out of GPU memory while another test is running, it is run again alone. The caller
    must mark the end of the last attempt.
    """
    folder = folder_to_join(inbox)
    if folder is None:
        return command.run({})
    await_history(folder)  # This also waits for the list of devices, which the booker needs.
    expected = look_up(folder, stable_key(command.name))
    try:
        booker = Booker(folder, command.process, rotates_per_test=True)
    except OSError:
        return command.run({})

    def run(packing: Packing) -> int:
        return command.run(
            booker.mask,
            packing=packing,
            booked_need_bytes=expected.largest_need_bytes,
            first_uuid=booker.uuid_if_not_first(booker.first_device_position),
        )

    booker.book(expected, HeldMemory(), should_give_up=command.was_told_to_end)
    if booker.is_alone:
        return run("alone")
    output = OutputWatch()
    with output.watching():
        status = run("beside")
    if status == 0 or command.was_told_to_end():
        return status
    needs_repeat = output.has_seen_oom and booker.ran_concurrently()
    if not needs_repeat:
        return status
    command.mark_end("rerun")
    held = HeldMemory(last_need_bytes=None)
    booker.book(ExpectedUsage(), held, has_priority=True, should_give_up=command.was_told_to_end)
    return run("again")
