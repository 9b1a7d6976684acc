"""Puts the bytecode of the start-up hook into one file, the bundle, which `sitecustomize.py` loads.

Importing the modules one by one would take twice as long, and compiling them five times as long. ci-gpu
writes the bundle for its own version of Python. In any other version, the job's first process writes one.
A container gets a writable folder for that, in which only its root and the job's own user can write.
"""

import marshal
import os
import sys

TYPE_CHECKING = False  # A job's process imports this module at its start, so `typing` must stay out.
if TYPE_CHECKING:
    from types import CodeType

MODULE = "ci_gpu_pytest"  # the copy's name, which `sitecustomize.py` and `start.py` have too
_MAGIC_NUMBER = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER  # `importlib` is not loaded yet
# The header of a bytecode file that Python takes without reading the source (PEP 552).
_NEVER_CHECKED = (0b01).to_bytes(4, "little") + bytes(8)
# In an order in which each needs only those before it.
_FILES = (
    "__init__",
    "inprocess/__init__",
    "inprocess/constants",
    "inprocess/imports",
    "inprocess/mailbox",
    "inprocess/stack_dump",
    "inprocess/endings",
    "inprocess/hook",
)


def make_bundle(folder: str, cache: str) -> "list[tuple[str, str, CodeType]]":
    """Returns each module's name, file and code from the copy in `folder`, and tries to save them.

    `cache` is the folder that the job sees as `__pycache__`. It also gets the bytecode of `sitecustomize.py`,
    whatever the job says of bytecode for its own files.
    """
    modules = []
    for path in _FILES:
        name = f"{MODULE}/{path}".replace("/__init__", "").replace("/", ".")
        file = f"/{MODULE}/{path}.py"
        modules.append((name, file, _code_of(folder + file)))
    bundle = marshal.dumps((_code_of(f"{folder}/{MODULE}/start.py"), modules))
    starter = _MAGIC_NUMBER + _NEVER_CHECKED + marshal.dumps(_code_of(f"{folder}/sitecustomize.py"))
    version = sys.implementation.cache_tag
    try:
        os.makedirs(cache, exist_ok=True)
        _save(cache, f"sitecustomize.{version}.pyc", starter)
        _save(cache, f"bundle.{version}", bundle)
    except OSError:
        pass  # The next process tries again.
    return modules


def _save(cache: str, name: str, content: bytes) -> None:
    draft = f"{cache}/draft-{os.urandom(8).hex()}"
    with open(draft, "xb") as stream:
        os.fchmod(stream.fileno(), 0o644)
        stream.write(content)
    os.replace(draft, f"{cache}/{name}")


def _code_of(path: str) -> "CodeType":
    """Compiles a file without its docstrings, which are a fifth of the bundle."""
    with open(path, "rb") as stream:
        return compile(stream.read(), path, "exec", dont_inherit=True, optimize=2)
