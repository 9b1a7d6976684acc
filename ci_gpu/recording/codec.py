"""Converts a record to one line of JSON, and back."""

import json
from binascii import crc32
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, Mark, MemoryReads, Record, RunStart, Sample, Unknown
from ci_gpu.recording.fields import object_reader, row_reader

FORMAT = 1
MAX_LINE_BYTES = 1 << 20

_CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_BYTES = len(_CHECKSUM % 0)
_SAMPLE = b'{"n":%d,"type":"sample","time_ns":%d,"duration_ns":%d,"readings":%s'
_HOST = b'{"n":%d,"type":"host","time_ns":%d,"values":%s'
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode
_SOURCES_WITHOUT_FAULTS = ("ixml", "ixsmi", "mthreads-gmi", "xpu-smi", "cnmon", "mx-smi")
_new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class Entry(NamedTuple):
    """A record and its number within its segment."""

    number: int  # Starts at 0.
    record: Record


class NewerFormat(UserError):
    """Raised for a recording that a later release made, in a format that this one would misread."""


def seal(fields: Mapping[str, object]) -> bytes:
    """Returns a line of JSON with a checksum, so that corruption loses the line rather than alter a value."""
    return _sealed(_to_json(fields).encode().removesuffix(b"}"))


def _sealed(body: bytes) -> bytes:
    """Appends the checksum and the closing brace to the text of an unclosed JSON object."""
    return body + _CHECKSUM % crc32(body) + b"\n"


def is_intact(line: bytes) -> bool:
    """Whether a line, without its line end, has the right checksum."""
    return line[-_CHECKSUM_BYTES:] == _CHECKSUM % crc32(line[:-_CHECKSUM_BYTES])


def unseal(line: bytes) -> dict[str, Any] | None:
    """Returns the fields of a line that `seal` made, or None if it is torn or damaged."""
    line = line.strip().removeprefix(BOM_UTF8)
    if not is_intact(line):
        return None
    try:
        fields: dict[str, Any] = _from_json(line.decode())[0]
    except (ValueError, RecursionError):
        return None
    return fields


def encode(number: int, record: Record) -> bytes:
    """Encodes a record and its number as one line. The frequent record types have fast paths."""
    if isinstance(record, Sample):
        return _encode_sample(number, record)
    if isinstance(record, HostSample):
        return _sealed(_HOST % (number, record.time_ns, _to_json(record[1:]).encode()))
    if isinstance(record, Mark):
        return _encode_mark(number, record)
    head: dict[str, object] = {"n": number, "type": _NAMES[type(record)]}
    if isinstance(record, RunStart):
        columns = {"reading_columns": Reading._fields, "host_columns": HostSample._fields[1:]}
        head = {"format": FORMAT, **head, **columns}
    return seal(head | _by_name(record))


def _encode_sample(number: int, sample: Sample) -> bytes:
    """Encodes each reading as a row of values, omitting trailing unknown values."""
    rows = []
    for reading in sample.readings:
        has_usual_end = reading[_USUAL_COLUMNS - 1 :] == _USUAL_END  # saves the loop in `_trimmed`
        rows.append(reading[:_USUAL_COLUMNS] if has_usual_end else _trimmed(reading))
    return _sealed(_SAMPLE % (number, sample.time_ns, sample.duration_ns, _to_json(rows).encode()))


def _encode_mark(number: int, mark: Mark) -> bytes:
    """Leaves out the fields that have their defaults, which halves the cost of a suite of quick tests."""
    fields: dict[str, object] = {"n": number, "type": "mark"}
    for name, value, default in zip(Mark._fields, mark, _MARK_DEFAULTS, strict=True):
        if value is not default:
            fields[name] = value
    if mark.counters:
        fields["counters"] = [device_counters._asdict() for device_counters in mark.counters]
    return seal(fields)


def decode(line: bytes) -> Entry | None:
    """Returns a line's record. None if it is torn, fails its checksum, or has a value of a wrong type."""
    if b'"format"' in line[:16]:
        _refuse_newer_format(line)
    fields = unseal(line)
    if fields is None:
        return None
    try:
        if type(fields["n"]) is not int or type(fields["type"]) is not str:
            return None
        record = _DECODERS.get(fields["type"], _unknown)(fields)
        entry: Entry = _new_tuple(Entry, (fields["n"], record))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return entry


def _unknown(fields: dict[str, Any]) -> Unknown:
    """Returns a placeholder for a record whose type was added by a later release."""
    unknown: Unknown = _read_unknown({"time_ns": 0} | fields)
    return unknown


def _refuse_newer_format(line: bytes) -> None:
    # This runs before the checksum is verified, because a newer format may compute it differently.
    try:
        version = json.loads(line)["format"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormat(f"recording format {version} is newer than format {FORMAT}: upgrade ci-gpu")


def _trimmed(reading: Reading) -> tuple[object, ...]:
    """Returns a reading's values without its trailing unknown values."""
    length = len(reading)
    while reading[length - 1] is None:
        length -= 1
    return reading[:length]


def _by_name(value: Any) -> Any:
    """Converts named tuples to dictionaries, at any depth."""
    if hasattr(value, "_asdict"):
        return {name: _by_name(field) for name, field in value._asdict().items()}
    if isinstance(value, tuple):
        return [_by_name(item) for item in value]
    return value


def _host_sample(fields: dict[str, Any]) -> HostSample:
    sample: HostSample = _read_host_row([fields["time_ns"], *fields["values"]])
    return sample


def _devices(fields: dict[str, Any]) -> Devices:
    record: Devices = _read_devices(fields)
    if "watches_mask" in fields:  # Earlier releases did not write this field.
        return record
    return record._replace(devices=tuple(map(_of_earlier_release, record.devices)))


def _of_earlier_release(device: Device) -> Device:
    """Corrects `reports_faults` in a device that an earlier release recorded.

    Release 0.1.0 did not record the field. Release 897173d set it for nvidia-smi, which misses XID errors.
    """
    inventory = device.inventory.copy()
    inventory.setdefault("reports_faults", device.source not in _SOURCES_WITHOUT_FAULTS)
    if device.source == "nvidia-smi":
        inventory["reports_faults"] = False
    return device._replace(inventory=inventory)


_read_devices = object_reader(Devices)
_read_host_row = row_reader(HostSample)
_read_unknown = object_reader(Unknown)
_MARK_DEFAULTS = [Mark._field_defaults.get(name) for name in Mark._fields]
_COLUMNS = len(Reading._fields)
_USUAL_COLUMNS = Reading._fields.index("throttle_reasons") + 1
# How most readings end: no throttle reasons, and no value in any later column.
_USUAL_END = ((), *[None] * (_COLUMNS - _USUAL_COLUMNS))
_NAMES = {kind: kind.__name__.lower() for kind in get_args(Record)}
_NAMES |= {RunStart: "run", MemoryReads: "memory", HostSample: "host"}
_DECODERS: dict[str, Callable[[dict[str, Any]], Record]]
_DECODERS = {name: object_reader(kind) for kind, name in _NAMES.items() if kind is not Unknown}
_DECODERS["host"] = _host_sample
_DECODERS["devices"] = _devices
