"""The Python API. The way in is the package `ci_gpu` itself, which exports its public names."""
