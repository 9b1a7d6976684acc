"""Reads and writes JSON an item at a time, so that half a million tests are never all in memory as text."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from ci_gpu.model.plain_text import plain_json
from ci_gpu.model.units import MIB
from ci_gpu.recording.limits import MemoryLimit, TooLarge

# One value is decoded in one step, where each of its items can take 150 bytes of memory.
_MAX_VALUE_CHARACTERS = 32 * MIB
_MAX_VALUE_ITEMS = 2_000_000
_MAX_KEYS = 1000  # of an object that is read a key at a time
_LEAST_READ_CHARACTERS = MIB // 16
_MOST_READ_CHARACTERS = 2 * MIB
_LOOK_AHEAD = 32  # more than a number that is cut off can lack
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # each of several joined files may begin with a byte order mark
_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(allow_nan=False).encode


def write_object(members: Mapping[str, object], stream: TextIO) -> None:
    """A line for each key, and for each item of a list or iterator. None is a command to a CI system."""
    for place, (key, value) in enumerate(members.items()):
        stream.write(f'{"," if place else "{"}\n  "{key}": ')
        if isinstance(value, list | Iterator):
            count = 0
            for count, item in enumerate(value, start=1):
                stream.write((",\n    " if count > 1 else "[\n    ") + plain_json(_encode(item)))
            stream.write("\n  ]" if count else "[]")
        else:
            stream.write(plain_json(_encode(value)))
    stream.write("\n}\n")


class JsonReader:
    """A cursor in a stream of JSON values. Its methods raise TooLarge, or ValueError for what is not JSON."""

    def __init__(self, stream: io.BufferedReader, limit: MemoryLimit) -> None:
        self._limit = limit
        self._stream = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is no space, or none at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    raise ValueError(error.msg.removesuffix(" at").lower()) from None
            else:
                if end + _LOOK_AHEAD < len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def items(self, closer: str = "]") -> Iterator[int]:
        """After the opening bracket. The caller reads an item each time that this yields its place."""
        place = 0
        while not self.take(closer):
            if place and not self.take(","):
                raise ValueError(f"expected ',' or '{closer}'")
            yield place
            place += 1

    def keys(self) -> Iterator[str]:
        """After the opening brace. The caller reads each key's value."""
        for place in self.items("}"):
            if place == _MAX_KEYS:
                raise TooLarge(f"an object in it has over {_MAX_KEYS:,} keys")
            key = self.value()
            if not (isinstance(key, str) and self.take(":")):
                raise ValueError("expected a key and ':'")
            yield key

    def _read_more(self) -> bool:
        unread = self._text[self._at :]
        if len(unread) > _MAX_VALUE_CHARACTERS or sum(map(unread.count, ",[{")) > _MAX_VALUE_ITEMS:
            raise TooLarge(
                f"it is not JSON, or one of its values is larger than {_MAX_VALUE_CHARACTERS // MIB} MiB"
                f" or {_MAX_VALUE_ITEMS:,} items"
            )
        more = self._stream.read(min(max(len(unread), _LEAST_READ_CHARACTERS), _MOST_READ_CHARACTERS))
        self._limit.count(len(more))
        if more:
            self._text = unread + more
            self._at = 0
        return bool(more)
