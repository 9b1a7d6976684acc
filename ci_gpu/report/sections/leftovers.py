"""The section on the processes that --kill-leftovers ended."""

from ci_gpu.model.devices import Process
from ci_gpu.model.phrasing import listing
from ci_gpu.report.blocks import Room, Section, Text
from ci_gpu.report.names import describe_process
from ci_gpu.report.types import Report

_MOST_NAMED = 8


def section(report: Report, _room: Room) -> Section | None:
    """Names the processes."""
    names = [
        describe_process(Process(leftover.pid, leftover.memory_bytes, leftover.name))
        for run in report.runs
        for leftover in run.ended_leftovers
    ]
    if not names:
        return None
    sentence = f"ci-gpu ended what the job had left running on its devices: {listing(names, _MOST_NAMED)}."
    return Section("", [Text(sentence)])
