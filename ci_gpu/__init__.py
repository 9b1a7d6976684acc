"""A sidecar that tells a CI job's owner what its GPUs did.

Only the names in `__all__` are public. Every submodule is private and may change in any release.

PYTEST_DONT_REWRITE: pytest would otherwise warn of a plugin's package that was imported before it ran.
"""

from ci_gpu.version import __version__

__all__ = ["Device", "DeviceUsage", "Error", "Phase", "Recording", "Run", "Stats"]
__all__ += ["__version__", "load", "record", "snapshot"]
# The module in api/ that defines each name. Names that are not listed are defined in `values`.
_MODULES = {"snapshot": "now", "Recording": "results", "load": "results", "Run": "run", "record": "run"}

# Every sidecar and probe imports this file. To keep that cheap, the API is imported on first use, and this
# constant replaces `typing.TYPE_CHECKING`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ci_gpu.api.now import snapshot
    from ci_gpu.api.results import Recording, load
    from ci_gpu.api.run import Run, record
    from ci_gpu.api.values import Device, DeviceUsage, Error, Phase, Stats
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"ci_gpu.api.{_MODULES.get(name, 'values')}"), name)

    def __dir__():
        return __all__
