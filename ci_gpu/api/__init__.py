"""The Python API. Users import these names from the top-level `ci_gpu` package."""
