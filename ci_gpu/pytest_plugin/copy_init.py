"""A copy of the parts of ci-gpu that run in the job's Python. This file becomes the copy's `__init__.py`.

PYTEST_DONT_REWRITE
"""
