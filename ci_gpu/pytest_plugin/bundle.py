"""Puts the bytecode of the start-up hook into one file, the bundle, which `sitecustomize.py` loads.

This is the fast path for each start of Python. The hook's modules run in one namespace, without their imports
of each other, their docstrings and their annotations. That takes a third of the time of importing them. So no
two of the modules may define the same name, and they import each other only as `from .module import name`.

ci-gpu writes the bundle for its own version of Python. In any other version, the job's first process does. A
container gets a writable folder for that, in which only its root and the job's own user can write.
"""

import _ast  # `ast` would import more than a job's process has loaded at its start
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

MODULE = "ci_gpu_pytest"  # the copy's name, which `sitecustomize.py` and `start.py` have too
# The modules of `inprocess`, in an order in which each needs only those before it.
BUNDLED = ("constants", "imports", "mailbox", "stack_dump", "endings", "hook")
_MAGIC_NUMBER = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER  # `importlib` is not loaded yet
# The header of a bytecode file that Python takes without reading the source (PEP 552).
_NEVER_CHECKED = (0b01).to_bytes(4, "little") + bytes(8)


def make_bundle(folder: str, cache: str) -> "dict[str, CodeType]":
    """Returns each module's code by its name, from the copy in `folder`, and tries to save them all.

    `cache` is the folder that the job sees as `__pycache__`. It also gets the bytecode of `sitecustomize.py`,
    whatever the job says of bytecode for its own files.
    """
    modules = {name: _code_of(f"{folder}/{MODULE}/inprocess/{name}.py") for name in BUNDLED}
    bundle = marshal.dumps((_code_of(f"{folder}/{MODULE}/start.py"), modules))
    sitecustomize = _MAGIC_NUMBER + _NEVER_CHECKED + marshal.dumps(_code_of(f"{folder}/sitecustomize.py"))
    version = sys.implementation.cache_tag
    try:
        os.makedirs(cache, exist_ok=True)
        _save(cache, f"sitecustomize.{version}.pyc", sitecustomize)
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
    """Compiles a file without its relative imports at the top level, its annotations and its docstrings."""
    with open(path, "rb") as stream:
        tree = compile(stream.read(), path, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, _ast.Module)
    tree.body = [statement for statement in tree.body if not _is_relative_import(statement)]
    _drop_annotations(tree.body)
    return compile(tree, path, "exec", dont_inherit=True, optimize=2)


def _is_relative_import(statement: _ast.stmt) -> bool:
    return isinstance(statement, _ast.ImportFrom) and statement.level > 0


def _drop_annotations(statements: "list[_ast.stmt]") -> None:
    for statement in statements:
        if isinstance(statement, _ast.FunctionDef):
            statement.returns = None
            for parameter in statement.args.posonlyargs + statement.args.args:
                parameter.annotation = None
        if isinstance(statement, (_ast.FunctionDef, _ast.ClassDef)):
            _drop_annotations(statement.body)
