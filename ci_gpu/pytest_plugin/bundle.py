"""Puts the bytecode of the start-up hook into one file, the bundle, which `sitecustomize.py` loads.

Importing the modules one by one would take twice as long, and compiling them five times as long. ci-gpu
writes the bundle for its own version of Python. In any other version, the job's first process writes one:
beside the hook, or in the inbox if that folder is read-only. In a container, only root can do the latter.
"""

import marshal
import os
import sys

TYPE_CHECKING = False  # A job's process imports this module at its start, so `typing` must stay out.
if TYPE_CHECKING:
    from types import CodeType

PREFIX = "bundle."  # followed by the version of Python
# In an order in which each needs only those before it.
_FILES = (
    "__init__",
    "inprocess/__init__",
    "inprocess/constants",
    "inprocess/imports",
    "inprocess/mailbox",
    "inprocess/ranks",
    "inprocess/stack_dump",
    "inprocess/endings",
    "inprocess/hook",
)


def make_bundle(package: str, cache: str) -> "list[tuple[str, CodeType]]":
    """Returns each module's file and code from the copy at `package`, and tries to save them in `cache`."""
    modules = [(file, _code_of(f"{package}/{file}.py")) for file in _FILES]
    content = marshal.dumps((_code_of(f"{package}/start.py"), modules))
    draft = f"{cache}/draft-{os.urandom(8).hex()}"
    try:
        with open(draft, "xb") as stream:
            stream.write(content)
        os.chmod(draft, 0o644)
        os.replace(draft, f"{cache}/{PREFIX}{sys.implementation.cache_tag}")
    except OSError:
        pass  # The next process tries again.
    return modules


def compile_start(folder: str) -> None:
    """Saves the bytecode of `sitecustomize.py`, whatever the job says of bytecode for its own files."""
    was_not_writing = sys.dont_write_bytecode
    sys.dont_write_bytecode = False
    try:
        _code_of(f"{folder}/sitecustomize.py")
    finally:
        sys.dont_write_bytecode = was_not_writing


def _code_of(path: str) -> "CodeType":
    loader_class = sys.modules["_frozen_importlib_external"].SourceFileLoader  # `importlib` is not loaded yet
    code: CodeType = loader_class("module", path).get_code("module")
    return code
