"""How names, counts and lists are written in any sentence."""

import re

from ci_gpu.model.plain_text import plain

SHORT_NAME_CHARACTERS = 160  # for a title or a label, which nobody copies
WHOLE_NAME_CHARACTERS = 2000  # as much as a recording keeps of a test's id
QUOTED_NAME = re.compile(r'("[^"]*"|“[^”]*”)')  # what `quoted` returns
_ELLIPSIS = "..."


def shorten(name: str, most: int = SHORT_NAME_CHARACTERS) -> str:
    """Returns the name as plain text of at most `most` characters.

    The middle is cut out, because test ids usually differ at the end.
    """
    if len(name) > most:
        kept_length = most - len(_ELLIPSIS)
        head_length = kept_length // 3
        tail_length = kept_length - head_length
        name = name[:head_length] + _ELLIPSIS + name[-tail_length:]
    return plain(name)


def whole(name: str) -> str:
    """Returns the name as plain text, uncut if it can be a test's id, so that a reader can copy it."""
    return shorten(name, WHOLE_NAME_CHARACTERS)


def word(name: str, most: int = 20) -> str:
    """Sanitizes a one-word name, such as a host name, so that it can appear in a sentence without quotes."""
    return re.sub(r"[^\w.-]", "?", shorten(name, most), flags=re.ASCII)


def quoted(name: str) -> str:
    """Wraps a whole name in double quotes, by which a format finds the name in a sentence and styles it.

    A name that has straight double quotes of its own gets curly ones, so that it can be copied as it is.
    """
    name = whole(name)
    if '"' not in name:
        return f'"{name}"'
    return "“" + name.replace("”", '"') + "”"


def split_at_names(sentence: str) -> list[str]:
    """Splits a sentence into words and names, by turns. The names have odd indexes, and keep their quotes."""
    return QUOTED_NAME.split(sentence)


def count(number: int, noun: str, plural: str = "") -> str:
    """Formats a count, as "1 test" or "1,200 tests". Pass `plural` for an irregular noun."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural}" if plural else f"{number:,} {noun}s"


def cores(number: float | None) -> str:
    """Formats a number of CPU cores, as "0.25 cores". A non-zero value is never shown as 0."""
    if number is None:
        return "unknown"
    if 0 < number < 0.005:
        return "<0.01 cores"
    decimals = 1 if number >= 0.95 else 2
    figure = f"{round(number, decimals):g}"
    return "1 core" if figure == "1" else f"{figure} cores"


def listing(items: list[str], most: int = 3, total: int = 0) -> str:
    """Lists the first `most` items, as "a, b and 5 more". Pass `total` if `items` is already truncated."""
    more = max(total, len(items)) - most
    if more > 0:
        items = [*items[:most], f"{more:,} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
