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
        """Marks the test's start, runs the command with these variables too, and gives its status."""

    def mark_end(self, outcome: str | None = None) -> None:
        """Marks the test's end, by default with the outcome that its status gives."""

    def was_told_to_end(self) -> bool:
        """Whether a signal has come to end the test."""


def run_packed(inbox: str, command: TestCommand) -> int:
    """Runs the command once its memory fits, and again alone if it was refused memory beside another.

    Returns the last attempt's status. That attempt's end is left for the caller to mark.
    """
    folder = folder_to_join(inbox)
    if folder is None:
        return command.run({})
    await_history(folder)  # by then the devices are known, which the booker needs
    expected = look_up(folder, stable_key(command.name))
    try:
        booker = Booker(folder, command.process, moves_each_test=True)
    except OSError:
        return command.run({})

    def run(packing: Packing) -> int:
        return command.run(
            booker.mask,
            packing=packing,
            booked_need_bytes=expected.largest_need_bytes,
            first_uuid=booker.uuid_if_not_first(booker.first_position),
        )

    booker.book(expected, HeldMemory(), gives_up=command.was_told_to_end)
    if booker.is_alone:
        return run("alone")
    output = OutputWatch()
    with output.watching():
        status = run("beside")
    if status == 0 or command.was_told_to_end():
        return status
    earns_repeat = output.has_seen_refusal and booker.ran_concurrently()
    if not earns_repeat:
        return status
    command.mark_end("rerun")
    held = HeldMemory(last_need_bytes=None)
    booker.book(ExpectedUsage(), held, goes_first=True, gives_up=command.was_told_to_end)
    return run("again")
