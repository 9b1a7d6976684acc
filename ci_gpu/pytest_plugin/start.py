"""Starts ci-gpu's hook, and then runs the job's own `sitecustomize`, which ci-gpu's hides.

This is the body of `sitecustomize.py`, which runs it among its own globals: `folder`, and `modules` if there
is a bundle. It is valid in every version of Python.
"""

import sys

_PACKAGE = "ci_gpu_pytest"


def _start_hook(folder, modules):  # type: ignore[no-untyped-def]
    """Runs the modules of the bundle as one module, which has all their names, and starts the hook.

    That saves the search and the import of each. `bundle.py` explains the bundle.
    """
    if modules is None:  # This version of Python has no bundle yet.
        modules = __import__(_PACKAGE + ".bundle").bundle.make_bundle(folder, folder + "/__pycache__")
    package = _add_package(_PACKAGE, folder)  # type: ignore[no-untyped-call]
    package.inprocess = _add_package(_PACKAGE + ".inprocess", folder)  # type: ignore[no-untyped-call]
    # `type(sys)` is ModuleType and `type(sys.__spec__)` is ModuleSpec, which saves importing them.
    hook = type(sys)(_PACKAGE + ".inprocess.hook")
    hook.__spec__ = type(sys.__spec__)(hook.__name__, None)
    for name, code in modules.items():
        exec(code, vars(hook))
        sys.modules[_PACKAGE + ".inprocess." + name] = hook
        setattr(package.inprocess, name, hook)
    hook.start(_PACKAGE + ".pytest_plugin")


def _add_package(name, folder):  # type: ignore[no-untyped-def]
    """Does what `import` would do for a package of the copy, whose `__init__.py` is only a docstring."""
    package = sys.modules.setdefault(name, type(sys)(name, "PYTEST_DONT_REWRITE"))
    package.__spec__ = type(sys.__spec__)(name, None, is_package=True)
    package.__path__ = [folder + "/" + name.replace(".", "/")]
    package.__file__ = package.__path__[0] + "/__init__.py"
    return package


def _run_own_sitecustomize(folder):  # type: ignore[no-untyped-def]
    """Imports the `sitecustomize` that Python would have found without ci-gpu's folder on its path.

    If the job has none, `site` gets the ImportError that it would get without ci-gpu, and ignores it.
    """
    if folder not in sys.path:
        return
    place = sys.path.index(folder)
    # Keep a reference, because Python 2 empties a module that has none.
    globals()["_this_module"] = sys.modules.pop("sitecustomize", None)
    while folder in sys.path:
        sys.path.remove(folder)
    try:
        __import__("sitecustomize")
    finally:
        sys.path.insert(place, folder)


def _main(given):  # type: ignore[no-untyped-def]
    # A job within a job has two copies of the hook on its path, and needs only the first.
    if sys.version_info >= (3, 8) and _PACKAGE not in sys.modules:
        try:  # noqa: SIM105
            _start_hook(given["folder"], given.pop("modules", None))  # type: ignore[no-untyped-call]
        except Exception:
            pass
    _run_own_sitecustomize(given["folder"])  # type: ignore[no-untyped-call]


if __name__ == "sitecustomize":
    _main(globals())  # type: ignore[no-untyped-call]
