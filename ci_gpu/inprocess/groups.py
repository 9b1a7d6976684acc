"""Reads one group of a plan made by `ci-gpu plan --json`. A group is either a machine size or a shard."""

from __future__ import annotations

import json
from binascii import crc32
from typing import Any, NamedTuple

from .constants import PLAN_VARIABLE
from .ids import stable_key

FORMAT = 1
KIND = "ci-gpu plan"
REST = "rest"  # the group of the tests that stay on the baseline's machine


class PlanError(Exception):
    """The plan cannot be followed."""


class _PlanFile(NamedTuple):
    """The tests of each size and each shard of a plan, keyed by the group's normalized name."""

    sizes: dict[str, list[str]]
    shards: dict[str, list[str]]
    moves_only_whole_passes: bool


class PlanGroup:
    """The tests of one group of a plan. `test_name in group` says whether the group runs that test.

    A test that the plan does not list belongs to the size `rest`, and to a shard chosen by its id's checksum.
    """

    def __init__(self, path: str, name: str) -> None:
        """Reads the group `name` from the plan at `path`. Raises PlanError if either cannot be found."""
        sizes, shards, moves_only_whole_passes = _read(path)
        # True if the plan moves only tests that passed completely. Plans from earlier releases may also have
        # moved an expected failure, or a test that skips a subtest.
        self.moves_only_whole_passes = moves_only_whole_passes
        self._name = _normalized(name)
        self._shard_count = len(shards) if self._name in shards else 0
        if self._name not in {**sizes, **shards}:
            raise PlanError(f"the plan {path} has no group {name!r}, only {', '.join([*sizes, *shards])}")
        groups = shards if self._shard_count else sizes
        self._group_by_test = {stable_key(test): group for group, tests in groups.items() for test in tests}
        is_smaller_machine = not self._shard_count and self._name != REST
        # The keys of the tests that the plan moved off the baseline's machine into this group. The set is
        # empty for a shard and for `rest`.
        self.moved = {
            key for key, group in self._group_by_test.items() if is_smaller_machine and group == self._name
        }

    def __contains__(self, name: str) -> bool:
        key = stable_key(name)
        if key in self._group_by_test or not self._shard_count:
            return self._group_by_test.get(key, REST) == self._name
        return str(crc32(key.encode(errors="replace")) % self._shard_count + 1) == self._name

    def moved_tests_in(self, name: str) -> list[str]:
        """Returns the tests of a folder, a file or a class that the plan moved into this group."""
        return [key for key in self.moved if key.startswith((f"{name}/", f"{name}::"))]


def _normalized(name: str) -> str:
    return " ".join(name.lower().split())


def _tests_by_group(groups: list[dict[str, Any]]) -> dict[str, list[str]]:
    return {_normalized(group["name"]): list(map(str, group["tests"])) for group in groups}


def _read(path: str) -> _PlanFile:
    """Reads a plan file. Raises PlanError if the file is missing, malformed or from a later release."""
    if not path:
        raise PlanError(f"a group is named, but no plan: give --plan or {PLAN_VARIABLE}")
    try:
        with open(path, "rb") as file:
            plan = json.load(file)
        if plan["kind"] != KIND:
            raise ValueError
        if plan["format"] > FORMAT:
            raise PlanError(f"the plan {path} was made by a later ci-gpu: upgrade this one")
        sizes = _tests_by_group(plan["sizes"])
        shards = _tests_by_group(plan["shards"])
        return _PlanFile(sizes, shards, moves_only_whole_passes="rest_reasons" in plan)
    except OSError as error:
        raise PlanError(f"cannot read the plan {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PlanError(f"{path} is not what 'ci-gpu plan --json' prints") from None
