"""Reads the ruled tables that vendors' tools print, by their headings.

A device takes as many lines as the header does. `|` divides a line into cells, and a cell holds one
value for each heading above it. Blanks can't be trusted to line up, so values are told apart by shape.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.rows import UnknownLayout

_AMOUNT = r"(?:N/A|[^\s/()]+(?: ?(?:W|[KMG]i?[Bb]))?)"
WORD = r"\S+"
PHRASE = r"\S.*?"
PAIR = rf"(?:{_AMOUNT}\s*[/(]\s*{_AMOUNT}\)?|N/?A|-)"

_LONE_PHRASE = r"\S+(?: \S+)*(?=\s\s|$)"
_HALVES = re.compile(rf"({_AMOUNT})\s*[/(]\s*({_AMOUNT})\)?")
_MAX_LINE_LENGTH = 400
_PROCESS_HEADING = re.compile(r"\bProcess(es)?(:| id\b)|\bPID\b", re.IGNORECASE)
_NO_PROCESS = re.compile(r"\bno (running )?process(es)? found", re.IGNORECASE)

Record = Mapping[str, str]


class Column(NamedTuple):
    """What stands under one heading."""

    field: str | None = None  # None: of no interest, but it shares a cell with one that is
    shape: str = WORD


class Contents(NamedTuple):
    """What one table holds."""

    records: list[Record]
    fields: frozenset[str]  # those that have a heading
    unknown_headings: tuple[str, ...]
    lost: tuple[str, ...]  # the usual metrics that have none

    @property
    def warnings(self) -> tuple[str, ...]:
        advice = "`ci-gpu doctor --capture FILE` saves it for a bug report"
        lost = " or ".join(self.lost)
        return (f"printed a table with no known heading for {lost}; {advice}",) if lost else ()


class _Cell(NamedTuple):
    """How to read what stands under one cell of the header."""

    pattern: re.Pattern[str]
    unknown_headings: str = ""


class Table(NamedTuple):
    """How to read one vendor's table. An unknown column, or another table, costs only itself."""

    columns: Mapping[str, Column]  # by heading
    key: str  # the field that names a row, in the header's first line
    metrics: Mapping[str, tuple[str, ...]]  # the usual ones, each with the fields that can give it

    def read(self, text: str) -> Contents:
        blocks = _blocks(split_at_processes(text)[0])
        for header in blocks:
            layout = [[self._cell(headings) for headings in line] for line in header]
            fields = [field for line in layout for cell in line for field in cell.pattern.groupindex]
            lost = tuple(name for name, givers in self.metrics.items() if set(givers).isdisjoint(fields))
            if any(self.key in cell.pattern.groupindex for cell in layout[0]) and len(lost) < len(
                self.metrics
            ):
                break
        else:
            raise UnknownLayout("no table with known headings")
        if repeated := sorted({field for field in fields if fields.count(field) > 1}):
            raise UnknownLayout(f"more than one heading for {', '.join(repeated)}")
        records = []
        is_ours = True
        for block in blocks:
            texts = list(filter(None, block[0]))
            is_title = "".join(texts)[:1].isalpha() and (len(texts) == 1 or len(block[0]) != len(header[0]))
            if is_title or _is_heading(" ".join(cell for line in block for cell in line)):
                is_ours = block == header
            elif is_ours:
                starts = range(0, len(block), len(layout))
                records += [_record(block[start : start + len(layout)], layout) for start in starts]
        unknown = tuple(cell.unknown_headings for line in layout for cell in line if cell.unknown_headings)
        return Contents(records, frozenset(fields), unknown, lost)

    def _cell(self, headings: str) -> _Cell:
        """Known headings are counted from both ends, so that unknown ones may take any number of words."""
        words = [(match[0].lower(), match.end()) for match in re.finditer(r"\S+", headings)]
        known = {tuple(heading.lower().split()): column for heading, column in self.columns.items()}
        names = tuple(word for word, _ in words)
        # `Temp` is another thing in `Max Temp` or `Temp Limit`. A unit or two blanks surely end one.
        sure_ends = {0, len(words)} | {
            at + 1
            for at, (word, end) in enumerate(words)
            if word.endswith(")") or headings.startswith("  ", end)
        }
        first, start = _leading_columns(names, known, sure_ends)
        backwards = {heading[::-1]: column for heading, column in known.items()}
        last, count = _leading_columns(names[start:][::-1], backwards, {len(words) - at for at in sure_ends})
        unknown = " ".join(names[start : len(names) - count])
        fields = [column.field for column in (*first, *last) if column.field]
        if len(set(fields)) < len(fields):
            return _Cell(re.compile(".*"), headings)
        shapes = [_shape(column, bool(unknown)) for column in (*first, *reversed(last))]
        if unknown:
            shapes.insert(len(first), PHRASE)
        return _Cell(re.compile(r"\s+".join(shapes)), unknown)


def _leading_columns(
    words: tuple[str, ...], known: Mapping[tuple[str, ...], Column], sure_ends: Collection[int]
) -> tuple[list[Column], int]:
    """The columns whose headings the words begin with, and how many words those take."""
    columns: list[Column] = []
    at = 0
    sure = (0, 0)
    while fitting := [heading for heading in known if words[at : at + len(heading)] == heading]:
        heading = max(fitting, key=len)
        columns.append(known[heading])
        at += len(heading)
        if at in sure_ends:
            sure = len(columns), at
    return columns[: sure[0]], sure[1]


def _shape(column: Column, is_beside_unknown: bool) -> str:
    shape = _LONE_PHRASE if is_beside_unknown and column.shape == PHRASE else column.shape
    return f"(?P<{column.field}>{shape})" if column.field else shape


def _is_heading(text: str) -> bool:
    """Every row has at least its device's number."""
    return not re.search(r"(?<![^\s|])[0-9]", text)


def is_rule(line: str) -> bool:
    return ("---" in line or "===" in line) and not line.strip("+-=| \t")


def _blocks(lines: Sequence[str]) -> Iterator[list[list[str]]]:
    """The cells of the lines between one rule and the next."""
    block: list[list[str]] = []
    for line in (*lines, "---"):
        if not is_rule(line):
            if "|" in line and len(line) <= _MAX_LINE_LENGTH:
                block.append([cell.strip() for cell in line.split("|")])
        elif block:
            yield block
            block = []


def _record(lines: list[list[str]], layout: list[list[_Cell]]) -> Record:
    if [len(line) for line in lines] != [len(line) for line in layout]:
        raise UnknownLayout("a row does not fit the table's header")
    record = {}
    for line, cells in zip(lines, layout, strict=True):
        for text, (pattern, unknown_headings) in zip(line, cells, strict=True):
            if match := pattern.fullmatch(quantities.with_plain_placeholders(text)):
                record.update(match.groupdict())
            elif pattern.groupindex and not unknown_headings and re.search("[0-9]", text):
                raise UnknownLayout(f"{text!r} does not fit its headings")
    return record


def split_at_processes(text: str) -> tuple[list[str], list[str]]:
    """Process rows begin with numbers, as device rows do, so they must never be read as such."""
    lines = text.splitlines()
    ruled = False
    for at, line in enumerate(lines):
        if ruled and _PROCESS_HEADING.search(line):
            return lines[:at], lines[at:]
        ruled = ruled or is_rule(line)
    return lines, []


def process_lines(text: str) -> tuple[str, list[str]] | None:
    """The process table's headings and its rows. None if it is missing or cut short."""
    lines = [line for line in split_at_processes(text)[1] if line.strip()]
    rules = [at for at, line in enumerate(lines) if is_rule(line)]
    for before, at in pairwise(rules[1:]):
        below = "".join(lines[at + 1 : at + 2]).strip("| ")
        if at == before + 1 and below[:1].isalpha() and not _NO_PROCESS.search(below):  # another table begins
            lines = lines[:at]
            rules = rules[: rules.index(at)]
            break
    if len(rules) < 2 or any("|" in line or line[0].isdigit() for line in lines[rules[-1] + 1 :]):
        return None
    body = lines[rules[0] : rules[-1]]
    rows = [line[:_MAX_LINE_LENGTH] for line in body if not is_rule(line) and not _NO_PROCESS.search(line)]
    return " ".join(lines[: rules[0]]), rows


def halves(pair: str | None) -> tuple[str, str]:
    match = _HALVES.fullmatch(pair or "")
    return (match[1], match[2]) if match else ("", "")


def used_and_total_bytes(pair: str | None) -> tuple[int | None, int | None]:
    used, total = halves(pair)
    unit = total.lstrip("0123456789. ") or "mib"  # as in 826/65536 MiB
    return quantities.size_bytes(used, unit), quantities.size_bytes(total)


def version_after(label: str, text: str) -> str | None:
    match = re.search(rf"{label}:?[ \t]*v?([0-9][\w.-]*)[\s|]", text)
    return match[1] if match else None
