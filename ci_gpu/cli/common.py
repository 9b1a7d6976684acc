"""The groups of settings, for the tests that import them from here."""

from ci_gpu.command.definition import SAMPLER_GROUPS

__all__ = ["SAMPLER_GROUPS"]
