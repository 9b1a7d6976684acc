"""The `__init__.py` of the package that `inject.py` copies into the job's Python.

The hook imports the package before pytest can rewrite its assertions. This word keeps pytest from warning:
PYTEST_DONT_REWRITE
"""
