"""One group of a plan that `ci-gpu plan --json` has made: a size, or a shard."""

from __future__ import annotations

import json
from binascii import crc32
from typing import Any, NamedTuple

from .ids import stable_key

PLAN_VARIABLE = "CI_GPU_PLAN"
GROUP_VARIABLE = "CI_GPU_PLAN_GROUP"
FORMAT = 1
KIND = "ci-gpu plan"
REST = "rest"


class PlanError(Exception):
    """The plan cannot be followed."""


class _PlanFile(NamedTuple):
    """What a plan says of its tests. Groups go by their normalized names."""

    sizes: dict[str, list[str]]
    shards: dict[str, list[str]]
    moves_only_whole_passes: bool


class PlanGroup:
    """The tests of one group of a plan. `name in group` says whether it runs a test.

    A test that the plan does not know is in `rest`, and in the shard that its id's checksum gives.
    """

    def __init__(self, path: str, name: str) -> None:
        """Reads the group `name` from the plan at `path`. Raises PlanError."""
        sizes, shards, moves_only_whole_passes = _read(path)
        # A plan of an earlier release may have moved an expected failure, or a test that skips a subtest.
        self.moves_only_whole_passes = moves_only_whole_passes
        self._name = _normalized(name)
        self._shard_count = len(shards) if self._name in shards else 0
        if self._name not in {**sizes, **shards}:
            raise PlanError(f"the plan {path} has no group {name!r}, only {', '.join([*sizes, *shards])}")
        groups = shards if self._shard_count else sizes
        self._by_test = {stable_key(test): group for group, tests in groups.items() for test in tests}
        is_smaller = not self._shard_count and self._name != REST
        # The keys of the tests that the plan moved off the baseline's machine. A shard moves none.
        self.moved = {key for key, group in self._by_test.items() if is_smaller and group == self._name}

    def __contains__(self, name: str) -> bool:
        key = stable_key(name)
        if key in self._by_test or not self._shard_count:
            return self._by_test.get(key, REST) == self._name
        return str(crc32(key.encode(errors="replace")) % self._shard_count + 1) == self._name

    def moved_tests_in(self, name: str) -> list[str]:
        """Returns the tests of a folder, a file or a class that the plan moved into this group."""
        return [key for key in self.moved if key.startswith((f"{name}/", f"{name}::"))]


def _normalized(name: str) -> str:
    return " ".join(name.lower().split())


def _tests_by_group(groups: list[dict[str, Any]]) -> dict[str, list[str]]:
    return {_normalized(group["name"]): list(map(str, group["tests"])) for group in groups}


def _read(path: str) -> _PlanFile:
    """Reads a plan. Raises PlanError."""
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
