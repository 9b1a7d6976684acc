"""`ci-gpu devices`: lists the job's devices and their current state."""

import argparse
import sys
import time
from collections.abc import Iterator

from ci_gpu.cli.output.devices import device_json, device_lines
from ci_gpu.command.definition import command
from ci_gpu.command.invocation import Invocation
from ci_gpu.model.plain_text import json_text, plain
from ci_gpu.sampler.supervisor.snapshot import Snapshot, SnapshotReader


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    parser.add_argument("--watch", action="store_true", help="show them again at each interval, until Ctrl-C")


@command("ci-gpu devices --json | jq '.devices[].memory_free_bytes'", ("tick", "devices"), _add_arguments)
def main(call: Invocation) -> int:
    """Prints the devices once or, with --watch, at every interval."""
    with SnapshotReader(call.settings, call.environ) as reader:
        snapshot = reader.look()
        for problem in snapshot.problems:
            call.warn(problem)
        may_have_devices = bool(snapshot.devices) or not snapshot.complete
        if call.args.watch and may_have_devices:
            _watch(_snapshots(reader, snapshot, call.settings.interval_s), call.args.json)
        elif call.args.json:
            print(json_text(_document(snapshot)))
        elif snapshot.devices:
            print("\n\n".join("\n".join(device_lines(state)) for state in snapshot.devices))
    return 0


def _document(snapshot: Snapshot) -> dict[str, object]:
    return {"devices": [device_json(state) for state in snapshot.devices]}


def _snapshots(reader: SnapshotReader, first: Snapshot, interval_s: float) -> Iterator[Snapshot]:
    yield first
    while True:
        time.sleep(interval_s)
        yield reader.look()


def _frame(snapshot: Snapshot) -> str:
    """Returns the text of one round of --watch."""
    lines = [line for state in snapshot.devices for line in device_lines(state, with_inventory=False)]
    return "\n".join([time.strftime("%H:%M:%S"), *lines, *map(plain, snapshot.problems)])


def _watch(snapshots: Iterator[Snapshot], as_json: bool) -> None:
    if as_json:
        for snapshot in snapshots:
            print(json_text(_document(snapshot), indent=None), flush=True)
    elif sys.stdout.isatty():
        _redraw_in_place(snapshots)
    else:
        for snapshot in snapshots:
            print(_frame(snapshot) + "\n", flush=True)


def _redraw_in_place(snapshots: Iterator[Snapshot]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for snapshot in snapshots:
            live.update(Text(_frame(snapshot)), refresh=True)
