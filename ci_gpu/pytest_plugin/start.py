"""Starts ci-gpu's hook, and then runs the job's own `sitecustomize`, which ci-gpu's hides.

This is the body of `sitecustomize.py`, which runs it among its own globals: `folder`, and `modules` if there
is a bundle. It is valid in every version of Python.
"""

import sys

_PACKAGE = "ci_gpu_pytest"


def _start_hook(folder, modules):  # type: ignore[no-untyped-def]
    """Loads the hook's modules from their bundle, as `import` would from their files, and starts the hook."""
    if modules is None:
        modules = __import__(_PACKAGE + ".bundle").bundle.make_bundle(folder, folder + "/__pycache__")
    for name, file, code in modules:
        parent, _, own_name = name.rpartition(".")
        module = sys.modules.setdefault(name, type(sys)(name))
        module.__file__ = folder + file
        is_package = file.endswith("/__init__.py")
        module.__spec__ = type(sys.__spec__)(name, None, is_package=is_package)
        # As `import` sets these two, they spare each import of the module an exception and a call.
        vars(module.__spec__)["_initializing"] = False
        module.__package__ = name if is_package else parent
        if is_package:
            module.__path__ = [module.__file__.rpartition("/")[0]]
        if parent:
            setattr(sys.modules[parent], own_name, module)
        exec(code, vars(module))
    module.start(_PACKAGE + ".pytest_plugin")


def _run_own_sitecustomize(folder):  # type: ignore[no-untyped-def]
    """If the job has none, `site` gets the ImportError that it would get without ci-gpu, and ignores it."""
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
