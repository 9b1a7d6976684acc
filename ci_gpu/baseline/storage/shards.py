"""Converts one job's shards to and from the job's JSON object in a baseline file."""

from collections.abc import Sequence
from typing import Any

from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.storage.format_1 import migrated_job_or_phase
from ci_gpu.baseline.storage.tables import pack_tests, unpack_tests
from ci_gpu.report.formats.json_values import from_json

JsonObject = dict[str, Any]
_PLAIN_FIELDS = Shard._fields[: Shard._fields.index("job")]  # The fields before `job` need no conversion.


def shards_to_json(shards: Sequence[Shard]) -> JsonObject:
    """Returns the JSON members for these shards. Tests and fixtures each become one compressed string."""
    return {
        "shards": list(map(_shard_to_json, shards)),
        "tests": pack_tests([shard.tests for shard in shards]),
        "fixtures": pack_tests(list(map(_fixtures_by_worker, shards))),
    }


def shards_from_json(job: JsonObject) -> list[Shard]:
    """Returns the shards of a stored job.

    Raises TooLarge if a limit is exceeded, and ValueError or a similar error if the data is damaged.
    """
    tests = unpack_tests(job["tests"])
    fixtures = unpack_tests(job["fixtures"]) if "fixtures" in job else [{}] * len(tests)
    return [_shard_from_json(*parts) for parts in zip(job["shards"], tests, fixtures, strict=True)]


def _fixtures_by_worker(shard: Shard) -> dict[str, Figures]:
    """Keys each fixture as "NAME WORKER", because the names in a table must be unique."""
    return {f"{name} {fixture.worker}": fixture for name, fixture in shard.fixtures}


def _shard_to_json(shard: Shard) -> JsonObject:
    members = {name: getattr(shard, name) for name in _PLAIN_FIELDS}
    members["job"] = _known_figures(shard.job)
    members["phases"] = {name: _known_figures(phase) for name, phase in shard.phases.items()}
    members["tests"] = len(shard.tests)
    return members


def _known_figures(figures: Figures) -> JsonObject:
    return {name: value for name, value in figures._asdict().items() if value is not None}


def _shard_from_json(members: JsonObject, tests: dict[str, Figures], fixtures: dict[str, Figures]) -> Shard:
    plain = {name: from_json(Shard.__annotations__[name], members.get(name), name) for name in _PLAIN_FIELDS}

    def job_or_phase(stored: object, name: str) -> Figures:
        return migrated_job_or_phase(from_json(Figures, stored, name), is_packed=bool(plain["is_packed"]))

    return Shard(
        **plain,
        job=job_or_phase(members["job"], "job"),
        phases={name: job_or_phase(phase, name) for name, phase in members["phases"].items()},
        tests=tests,
        fixtures=[(name.rpartition(" ")[0], fixture) for name, fixture in fixtures.items()],
    )
