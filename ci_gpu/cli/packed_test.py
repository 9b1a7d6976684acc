"""`ci-gpu test` in a job that packs its tests."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

from ci_gpu.inprocess.ids import stable_key
from ci_gpu.packing.booker import Booker, Holdings
from ci_gpu.packing.bookings import Company
from ci_gpu.packing.feed import Expected, folder_of, read_history
from ci_gpu.sidecar.job_command import JobCommand


class Attempt(Protocol):
    """Runs and records the command once. `excuses` is asked after a failure."""

    def __call__(
        self, variables: Mapping[str, str], excuses: Callable[[], bool], **booking: str | int | None
    ) -> int: ...


def run_packed(inbox: str, name: str, process: str, job: JobCommand, attempt: Attempt) -> int:
    """Returns the status of the attempt that counts."""
    folder = folder_of(inbox)
    if not folder:
        return attempt({}, bool)
    # The history comes once the sampler has found the devices, which the booker needs to know.
    needs_bytes = Expected(*read_history(folder).get(stable_key(name), ())).needs_bytes
    try:
        booker = Booker(folder, process)
    except OSError:
        return attempt({}, bool)
    is_excused = False

    def excuses() -> bool:
        nonlocal is_excused
        with contextlib.suppress(Exception):
            is_excused = not job.was_told_to_end() and booker.has_had_company()
        return is_excused

    def book_and_run(company: Company) -> int:
        mask: dict[str, str] = {}
        with contextlib.suppress(Exception):
            may_rotate = company == "beside"
            mask = booker.book(
                needs_bytes or (), company, Holdings(), may_rotate=may_rotate, gives_up=job.was_told_to_end
            )
        job.follow_ending()
        return attempt(
            mask,
            bool if is_excused else excuses,
            packing=booker.packing(is_again=is_excused),
            booked_need_bytes=max(needs_bytes) if needs_bytes else None,
            first_uuid=booker.first_uuid if mask else None,
        )

    status = book_and_run("alone" if needs_bytes is None else "beside")
    return book_and_run("last") if is_excused else status
