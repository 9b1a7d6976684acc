"""Keeps the job's own files from being imported in place of the standard library's."""

import os
import sys

_FOLDER = os.path.dirname(os.__file__)


class StandardLibraryFirst:
    """Within this context, a file of the job such as `signal.py` cannot be imported in a library's place."""

    def __enter__(self) -> None:
        self._path = sys.path
        sys.path = [_FOLDER, f"{_FOLDER}/lib-dynload", *self._path]

    def __exit__(self, *_: object) -> None:
        sys.path = self._path
