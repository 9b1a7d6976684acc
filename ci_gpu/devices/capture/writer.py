"""Writes the file of `ci-gpu doctor --capture`."""

import json
import re
import threading
import time
from collections.abc import Mapping
from functools import partial

from ci_gpu.devices.capture.files import SavedFiles, save_files
from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.devices.capture.tool_runs import SavedRun, ToolRecorder, installed_tools
from ci_gpu.model.devices import MASK_VARIABLES
from ci_gpu.model.errors import UserError
from ci_gpu.settings import timeouts
from ci_gpu.version import __version__

FORMAT = 1
_MASK = re.compile(MASK_VARIABLES)


def write_capture(path: str, environ: Mapping[str, str], sysroot: str) -> None:
    """Writes the tools' output and the drivers' files to `path` as JSON, with private text taken out.

    Whatever has not answered by the deadline is left out, and the capture is then marked as incomplete.
    """
    scrubber = Scrubber(environ)
    runs: list[SavedRun] = []
    files: SavedFiles = {}
    deadline_s = time.monotonic() + timeouts.CAPTURE_S

    recorders = [ToolRecorder(tool, environ, scrubber, deadline_s, runs) for tool in installed_tools(environ)]
    tasks = [recorder.run_all for recorder in recorders]
    tasks.append(partial(save_files, sysroot, scrubber, files))
    # Use threads, because a sysfs read can hang in the driver just as a tool can.
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline_s + 1 - time.monotonic())

    capture = {
        "format": FORMAT,
        "version": __version__,
        "complete": not any(thread.is_alive() for thread in threads),
        "masks": {name: scrubber.text(value) for name, value in environ.items() if _MASK.fullmatch(name)},
        "runs": sorted(runs, key=lambda run: run["tool"]),
        "files": dict(files),
    }
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(json.dumps(capture, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
