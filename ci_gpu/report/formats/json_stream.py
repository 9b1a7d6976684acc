"""Reads large JSON files within memory limits, by streaming their long lists one item at a time.

webencodings decodes the bytes, and ijson parses the text. A report of half a million tests is a third of a
gigabyte, so neither the whole text nor all the parsed tests may be in memory at once.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import IO, Any

import ijson
import webencodings

from ci_gpu.model.units import MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge

_MAX_STRING_BYTES = 32 * MIB
_MAX_VALUE_ITEMS = 2_000_000
_EVENTS_PER_ITEM = 2  # a key and its value, or a pair of brackets
_STARTS = frozenset(("start_map", "start_array"))
_READ_BYTES = MIB // 4
# Python escapes a non-UTF-8 byte as a lone surrogate. Group 1 matches the look-alikes that must be kept: an
# escaped backslash, and a valid surrogate pair.
_LONE_SURROGATE = re.compile(r"\\(?:(\\|ud[89ab]..\\ud[c-f]..)|ud[89a-f]..)", re.IGNORECASE)
# Matches a member whose value is NaN, Infinity or "", which other tools write in place of null.
_NULL_OF_OTHER_TOOLS = re.compile(r'":(?<=\w":) ?(?:NaN|-?Infinity|"")')

Members = Iterator[tuple[str, Any]]
"""The keys and values of a JSON object, in the order of the file."""


class JsonFile:
    """A file of JSON objects, which come one after another or in a list.

    Lists under the keys in `long_lists` are yielded as iterators. Exhaust each iterator before reading on.
    Any other value is limited to `max_value_items` items.
    """

    def __init__(
        self,
        stream: IO[bytes],
        limit: MemoryLimit,
        long_lists: Collection[str],
        max_value_items: int = _MAX_VALUE_ITEMS,
    ) -> None:
        self._limit = limit
        self._long_lists = long_lists
        self._max_value_items = max_value_items
        self._events_in_value = 0
        self._events = self._parse(stream)

    def objects(self) -> Iterator[Members]:
        """Yields each object. Reading raises TooLarge, or ValueError or RecursionError for bad JSON."""
        for event, _ in self._events:
            if event == "start_map":
                self._events_in_value = 0
                yield self._members()
            elif event not in ("start_array", "end_array"):
                raise ValueError("expected an object")

    def _members(self) -> Members:
        for event, key in self._events:
            if event == "end_map":
                return
            event, scalar = next(self._events)
            if event == "start_array" and key in self._long_lists:
                yield key, self._long_list()
            else:
                yield key, self._value(event, scalar)

    def _long_list(self) -> Iterator[object]:
        for event, scalar in self._events:
            self._events_in_value = 0
            if event == "end_array":
                return
            yield self._value(event, scalar)

    def _value(self, event: str, scalar: object) -> object:
        """Builds the whole value that begins with this event. `ijson.ObjectBuilder` is slower."""
        if event == "start_map":
            members: dict[str, object] = {}
            for event, key in self._events:
                if event == "end_map":
                    return members
                event, scalar = next(self._events)
                # Most values are scalars, so skip the recursive call for them.
                members[key] = self._value(event, scalar) if event in _STARTS else scalar
        if event == "start_array":
            items: list[object] = []
            for event, scalar in self._events:
                if event == "end_array":
                    return items
                items.append(self._value(event, scalar) if event in _STARTS else scalar)
        return scalar

    def _parse(self, stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
        """Yields ijson's events, and checks the limits after each chunk of the file."""
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, use_float=True, multiple_values=True)
        texts, _ = webencodings.iter_decode(iter(partial(stream.read, _READ_BYTES), b""), "utf-8", "strict")
        is_blank = True
        bytes_since_event = 0
        try:
            for text in filter(None, _cut_after_commas(texts)):
                is_blank &= text.isspace()
                data = _as_standard_json(text).encode()
                parser.send(data)
                bytes_since_event = 0 if events else bytes_since_event + len(data)
                self._events_in_value += len(events)
                self._check_limits(len(data), bytes_since_event)
                yield from events
                events.clear()
            if not is_blank:
                parser.close()
        except ijson.JSONError as error:
            raise ValueError(_cause_of(error)) from None
        yield from events

    def _check_limits(self, read_bytes: int, bytes_since_event: int) -> None:
        self._limit.count(read_bytes)
        if bytes_since_event > _MAX_STRING_BYTES:
            raise TooLarge(f"one of its values is larger than {format_size(_MAX_STRING_BYTES)}")
        if self._events_in_value > _EVENTS_PER_ITEM * self._max_value_items:
            raise TooLarge(f"one of its values has over {self._max_value_items:,} items")


def _cause_of(error: Exception) -> str:
    """Returns the first line of ijson's message, which is str or bytes. Later lines quote the file."""
    first_line = error.args[0].splitlines()[0]
    return os.fsdecode(first_line)


def _cut_after_commas(texts: Iterable[str]) -> Iterator[str]:
    """Re-splits the chunks after commas, so that no pattern of `_as_standard_json` spans two chunks."""
    rest = ""
    for text in texts:
        end = text.rfind(",") + 1 if "," in text else len(text)
        yield rest + text[:end]
        rest = text[end:]
    yield rest


def _as_standard_json(text: str) -> str:
    """Rewrites the non-standard JSON that Python and other tools produce, and a strict parser rejects."""
    text = text.replace("\n\ufeff", "\n")  # drop the BOMs left by concatenating files saved on Windows
    text = _NULL_OF_OTHER_TOOLS.sub('":null', text)
    return _LONE_SURROGATE.sub(lambda found: found[0] if found[1] else "?", text)
