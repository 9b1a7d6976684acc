"""ci-gpu's own child processes, and the messages to them."""

import os

import pytest

from ci_gpu.model.records import Note, RunStart
from ci_gpu.system.spawn import MessageReader, send_message
from tests.support.program import ROOT


def test_the_sidecar_is_of_the_same_release_as_its_command(simulated):
    """The command is the one on PYTHONPATH, and another is installed."""
    package = simulated.folder / "other" / "ci_gpu"
    package.mkdir(parents=True)
    for path in (ROOT / "ci_gpu").iterdir():
        if path.name not in ("version.py", "__pycache__"):
            (package / path.name).symlink_to(path)
    (package / "version.py").write_text('__version__ = "9.9"')
    simulated.run("run", "--", "true", PYTHONPATH=package.parent)
    assert [run.version for run in simulated.records(RunStart)] == ["9.9"]


def test_messages_arrive_whole_and_in_order_until_the_sender_is_gone():
    reading_end, writing_end = os.pipe()
    messages = [None, (1, "plain"), Note(1, "a record")]
    for message in messages:
        send_message(writing_end, message)
    os.close(writing_end)
    reader = MessageReader(reading_end)
    received = [reader.read_one() for _ in messages]
    assert received == messages
    assert type(received[-1]) is Note
    with pytest.raises(EOFError):
        reader.read_one()
    os.close(reading_end)
