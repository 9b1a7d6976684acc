"""Starts ci-gpu's hook, and then runs the job's own `sitecustomize`, which ci-gpu's hides.

This is the body of `sitecustomize.py`, which runs it among its own globals: `folder`, `cache`, and `modules`
if `cache` has a bundle. It is valid in every version of Python.
"""

import os
import sys

_PACKAGE = "ci_gpu_pytest"


def _start_hook(folder, cache, modules):  # type: ignore[no-untyped-def]
    """Loads the hook's modules from their bundle, as `import` would from their files, and starts the hook."""
    if modules is None:
        bundle = __import__(_PACKAGE + ".bundle").bundle
        modules = bundle.make_bundle(folder + "/" + _PACKAGE, cache)
        bundle.compile_start(folder)
    for file, code in modules:
        path = _PACKAGE + "/" + file
        name = path.replace("/__init__", "").replace("/", ".")
        module = sys.modules.setdefault(name, type(sys)(name))
        module.__file__ = folder + "/" + path + ".py"
        is_package = file.endswith("__init__")
        module.__spec__ = type(sys.__spec__)(name, None, is_package=is_package)
        if is_package:
            module.__path__ = [os.path.dirname(module.__file__)]
        parent, _, own_name = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own_name, module)
        exec(code, vars(module))
    module.start(_PACKAGE + ".pytest_plugin")


def _run_own_sitecustomize(folder):  # type: ignore[no-untyped-def]
    """If the job has none, `site` gets the ImportError that it would get without ci-gpu, and ignores it."""
    places = [index for index, entry in enumerate(sys.path) if entry == folder]
    if not places:
        return
    # Keep a reference, because Python 2 empties a module that has none.
    globals()["_this_module"] = sys.modules.pop("sitecustomize", None)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__("sitecustomize")
    finally:
        for index in places:
            sys.path.insert(index, folder)


def _main(given):  # type: ignore[no-untyped-def]
    # A job within a job has two copies of the hook on its path, and needs only the first.
    if sys.version_info >= (3, 8) and _PACKAGE not in sys.modules:
        try:  # noqa: SIM105
            _start_hook(given["folder"], given["cache"], given.get("modules"))  # type: ignore[no-untyped-call]
        except Exception:
            pass
    _run_own_sitecustomize(given["folder"])  # type: ignore[no-untyped-call]


if __name__ == "sitecustomize":
    _main(globals())  # type: ignore[no-untyped-call]
