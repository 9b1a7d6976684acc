"""Parses the ASCII tables that vendors' tools print, using their headings.

Each device takes as many lines as the header does. `|` divides a line into cells, and a cell holds one value
for each heading above it. Columns are not reliably aligned, so the values in a cell are separated by matching
a regular expression for each, called its shape.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import CAPTURE_ADVICE, UnknownLayout

# The shapes of values, as patterns. A pair is like `512MiB / 16384MiB` or `512MiB(16384MiB)`.
_AMOUNT = r"(?:N/A|[^\s/()]+(?: ?(?:W|[KMG]i?[Bb]))?)"
WORD = r"\S+"
PHRASE = r"\S.*?"
PAIR = rf"(?:{_AMOUNT}\s*[/(]\s*{_AMOUNT}\)?|N/?A|-)"

# A phrase that ends at two spaces. It is used when the shape of the next value is unknown.
_LONE_PHRASE = r"\S+(?: \S+)*(?=\s\s|$)"
_HALVES = re.compile(rf"({_AMOUNT})\s*[/(]\s*({_AMOUNT})\)?")
_MAX_LINE_LENGTH = 400
_PROCESS_HEADING = re.compile(r"\bProcess(es)?(:| id\b)|\bPID\b", re.IGNORECASE)
_NO_PROCESS = re.compile(r"\bno (running )?process(es)? found", re.IGNORECASE)

Record = Mapping[str, str]  # one device's values, by field
_Block = list[list[str]]  # the lines between two horizontal rules, each split into cells


class Column(NamedTuple):
    """Describes the values under one heading: the field that they are stored in, and their shape."""

    field: str | None = None  # None for an unused column that shares a cell with a used one
    shape: str = WORD


class TableContents(NamedTuple):
    """The parsed contents of one table."""

    records: list[Record]
    fields: frozenset[str]  # the fields whose headings were found
    unknown_headings: tuple[str, ...]
    missing_metrics: tuple[str, ...]  # the expected metrics for which no heading was found

    @property
    def warnings(self) -> tuple[str, ...]:
        """A warning for the user if an expected metric has no heading, and otherwise empty."""
        if not self.missing_metrics:
            return ()
        names = " or ".join(self.missing_metrics)
        return (f"printed a table with no known heading for {names}; {CAPTURE_ADVICE}",)


class _Cell(NamedTuple):
    """How to parse the values under one cell of the header."""

    pattern: re.Pattern[str]
    unknown_headings: str = ""


_HeaderCells = list[list[_Cell]]  # for each line of the header


class TableReader(NamedTuple):
    """Reads one vendor's table, tolerating unknown columns and other tables in the same output."""

    columns: Mapping[str, Column]  # by heading
    key: str  # the field that identifies a row; it must be in the header's first line
    metrics: Mapping[str, tuple[str, ...]]  # the expected metrics, each with the fields that can supply it

    def read(self, text: str) -> TableContents:
        """Finds the table in a tool's output and reads its rows. Raises UnknownLayout if it cannot."""
        device_lines, _ = split_at_processes(text)
        blocks = _blocks(device_lines)
        header, layout = self._find_header(blocks)
        fields = _fields_of(layout)
        if repeated := sorted({field for field in fields if fields.count(field) > 1}):
            raise UnknownLayout(f"more than one heading for {', '.join(repeated)}")
        records = []
        is_our_table = True
        for block in blocks:
            if _begins_table(block, header):
                is_our_table = block == header
            elif is_our_table:
                for start in range(0, len(block), len(layout)):
                    records.append(_record(block[start : start + len(layout)], layout))
        unknown = tuple(cell.unknown_headings for line in layout for cell in line if cell.unknown_headings)
        return TableContents(records, frozenset(fields), unknown, self._missing_metrics(fields))

    def _find_header(self, blocks: Iterator[_Block]) -> tuple[_Block, _HeaderCells]:
        """Consumes blocks up to the header, and returns the header and the layout of its rows.

        The header is the first block that has headings for the key and for at least one expected metric.
        """
        known_columns = tuple(self.columns.items())
        for header in blocks:
            layout = [[_cell(headings, known_columns) for headings in line] for line in header]
            has_key = self.key in _fields_of(layout[:1])
            has_metric = len(self._missing_metrics(_fields_of(layout))) < len(self.metrics)
            if has_key and has_metric:
                return header, layout
        raise UnknownLayout("no table with known headings")

    def _missing_metrics(self, fields: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name, own_fields in self.metrics.items() if set(own_fields).isdisjoint(fields))


@lru_cache(maxsize=256)  # a tool prints the same header at each tick
def _cell(headings: str, known_columns: tuple[tuple[str, Column], ...]) -> _Cell:
    """Builds the pattern for the values under one cell of the header.

    Known headings are matched from both ends, so unknown headings in the middle may have any number of words.
    """
    words = tuple(headings.lower().split())
    boundaries = _certain_boundaries(headings)
    known = {tuple(heading.lower().split()): column for heading, column in known_columns}
    left, left_word_count = _leading_columns(words, known, boundaries)

    # Match from the right in the same way, by reversing the remaining words.
    known_backwards = {heading[::-1]: column for heading, column in known.items()}
    boundaries_backwards = {len(words) - boundary for boundary in boundaries}
    right, right_word_count = _leading_columns(
        words[left_word_count:][::-1], known_backwards, boundaries_backwards
    )

    columns = [*left, *reversed(right)]
    fields = [column.field for column in columns if column.field]
    if len(set(fields)) < len(fields):
        return _Cell(re.compile(".*"), headings)  # a field repeats, so the cell is ambiguous and is skipped
    unknown = " ".join(words[left_word_count : len(words) - right_word_count])
    shapes = [_shape(column, is_beside_unknown=bool(unknown)) for column in columns]
    if unknown:
        shapes.insert(len(left), PHRASE)
    return _Cell(re.compile(r"\s+".join(shapes)), unknown)


def _fields_of(layout: _HeaderCells) -> list[str]:
    return [field for line in layout for cell in line for field in cell.pattern.groupindex]


def _certain_boundaries(headings: str) -> set[int]:
    """Returns the word indexes at which one heading certainly ends and the next begins.

    A single space is not a certain boundary, because `Temp` means something else in `Max Temp` or `Temp
    Limit`. A unit in parentheses, or two spaces, does end a heading.
    """
    words = list(re.finditer(r"\S+", headings))
    boundaries = {0, len(words)}
    for count, word in enumerate(words, 1):
        if word[0].endswith(")") or headings.startswith("  ", word.end()):
            boundaries.add(count)
    return boundaries


def _leading_columns(
    words: tuple[str, ...], known: Mapping[tuple[str, ...], Column], boundaries: Collection[int]
) -> tuple[list[Column], int]:
    """Returns the leading known columns, up to the last certain boundary, and how many words they span."""
    columns: list[Column] = []
    index = 0
    certain_column_count = 0
    certain_word_count = 0
    while fitting := [heading for heading in known if words[index : index + len(heading)] == heading]:
        heading = max(fitting, key=len)
        columns.append(known[heading])
        index += len(heading)
        if index in boundaries:
            certain_column_count = len(columns)
            certain_word_count = index
    return columns[:certain_column_count], certain_word_count


def _shape(column: Column, is_beside_unknown: bool) -> str:
    """Returns the pattern for a column's value, as a named group if the value is wanted."""
    shape = _LONE_PHRASE if is_beside_unknown and column.shape == PHRASE else column.shape
    return f"(?P<{column.field}>{shape})" if column.field else shape


def _begins_table(block: _Block, header: _Block) -> bool:
    """Whether a block is a title or a header, and not rows of devices."""
    all_text = " ".join(cell for line in block for cell in line)
    if not re.search(r"(?<![^\s|])[0-9]", all_text):
        return True  # every row has a word that begins with a digit: its device's number
    texts = [cell for cell in block[0] if cell]
    if not "".join(texts)[:1].isalpha():
        return False
    return len(texts) == 1 or len(block[0]) != len(header[0])


def is_rule(line: str) -> bool:
    """Whether a line is a horizontal rule, such as `+-----+-----+`."""
    return ("---" in line or "===" in line) and not line.strip("+-=| \t")


def _blocks(lines: Sequence[str]) -> Iterator[_Block]:
    """Yields the cells of the lines between one rule and the next."""
    block: _Block = []
    for line in lines:
        if is_rule(line):
            if block:
                yield block
            block = []
        elif "|" in line and len(line) <= _MAX_LINE_LENGTH:
            block.append([cell.strip() for cell in line.split("|")])
    if block:
        yield block


def _record(lines: _Block, layout: _HeaderCells) -> Record:
    """Reads the lines of one device."""
    if [len(line) for line in lines] != [len(line) for line in layout]:
        raise UnknownLayout("a row does not fit the table's header")
    record = {}
    for line, cells in zip(lines, layout, strict=True):
        for text, cell in zip(line, cells, strict=True):
            record.update(_values_in(text, cell))
    return record


def _values_in(text: str, cell: _Cell) -> dict[str, str]:
    """Parses one cell of a row.

    Raises UnknownLayout if all of the cell's headings are known but its numbers do not match them.
    """
    if match := cell.pattern.fullmatch(quantities.with_plain_placeholders(text)):
        return match.groupdict()
    if cell.unknown_headings or not cell.pattern.groupindex:
        return {}
    if re.search("[0-9]", text):
        raise UnknownLayout(f"{text!r} does not fit its headings")
    return {}


def split_at_processes(text: str) -> tuple[list[str], list[str]]:
    """Splits a tool's output into the lines before its table of processes, and the rest.

    Process rows begin with numbers, just as device rows do, and must not be mistaken for device rows.
    """
    lines = text.splitlines()
    first_rule = next((index for index, line in enumerate(lines) if is_rule(line)), len(lines))
    for index in range(first_rule + 1, len(lines)):
        if _PROCESS_HEADING.search(lines[index]):
            return lines[:index], lines[index:]
    return lines, []


def process_lines(text: str) -> tuple[str, list[str]]:
    """Returns the process table's headings and its rows. Both are empty if it is missing or cut short."""
    _, lines = split_at_processes(text)
    lines = _before_next_table([line for line in lines if line.strip()])
    rules = _rule_positions(lines)
    if len(rules) < 2:
        return "", []
    after_last_rule = lines[rules[-1] + 1 :]
    if any("|" in line or line[0].isdigit() for line in after_last_rule):
        return "", []
    body = [line for line in lines[rules[0] : rules[-1]] if not is_rule(line)]
    rows = [line[:_MAX_LINE_LENGTH] for line in body if not _NO_PROCESS.search(line)]
    return " ".join(lines[: rules[0]]), rows


def _rule_positions(lines: Sequence[str]) -> list[int]:
    return [index for index, line in enumerate(lines) if is_rule(line)]


def _before_next_table(lines: list[str]) -> list[str]:
    """Removes any table after the process table. Two consecutive rules and a title start a new table."""
    for earlier, later in pairwise(_rule_positions(lines)[1:]):
        if later != earlier + 1:
            continue
        below = "".join(lines[later + 1 : later + 2]).strip("| ")
        if below[:1].isalpha() and not _NO_PROCESS.search(below):
            return lines[:later]
    return lines


def halves(pair: str | None) -> tuple[str, str]:
    """Splits a pair such as `70W / 300W`. Returns two empty strings if the text is not a pair."""
    match = _HALVES.fullmatch(pair or "")
    return (match[1], match[2]) if match else ("", "")


def used_and_total_bytes(pair: str | None) -> tuple[int | None, int | None]:
    """Parses a pair of sizes, such as `512MiB / 16384MiB`."""
    used, total = halves(pair)
    unit = total.lstrip("0123456789. ") or "mib"  # as in 826/65536 MiB
    return quantities.size_bytes(used, unit), quantities.size_bytes(total)


def version_after(label: str, text: str) -> str | None:
    """Returns the version that follows a label in the text. The label is a pattern."""
    match = re.search(rf"{label}:?[ \t]*v?([0-9][\w.-]*)[\s|]", text)
    return match[1] if match else None
