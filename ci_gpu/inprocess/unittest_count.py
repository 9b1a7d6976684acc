"""Counts the tests that unittest's runner is about to run, so that a timeout can say how far it got."""

from __future__ import annotations

import sys
import unittest
from contextlib import suppress
from traceback import walk_stack

from .sender import Sender


def send_test_count(sender: Sender) -> None:
    """Sends the size of the suite that the calling `TextTestRunner` runs, if there is such a caller."""
    with suppress(Exception):
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_code is unittest.TextTestRunner.run.__code__:
                process = sender.identity()
                sender.send(
                    "collected", "", process, test_count=_count(frame.f_locals["test"]), session=process
                )
                return


def _count(test: object) -> int:
    """Raises TypeError for a custom suite, since iterating over one could run the job's own code."""
    if isinstance(test, unittest.TestCase):
        return 1
    if type(test) is not unittest.TestSuite:
        raise TypeError
    return sum(map(_count, test))
