"""Reading CSV, TSV, JSON and JSON Lines into records, and selecting their columns."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from divgen_fairseq.errors import InputError

DELIMITERS = {"csv": ",", "tsv": "\t"}
_SUFFIX_FORMATS = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_JSON_SEPARATOR = re.compile(r"[\s,]*")
# A writer that quotes cells never leaves a quotation mark inside an unquoted cell.
_LITERAL_QUOTE = re.compile(r'(?:^|\t)[^"\t][^\t"]*"')
_MAX_CELL_LENGTH = 2**31 - 1


class Record(NamedTuple):
    """A row (a list of strings) or a JSON value, with the number of its first line, counted from 1."""

    line_number: int
    value: Any


@dataclass(frozen=True)
class Table:
    """The records of the file `name`: lists, or dictionaries keyed by column name."""

    name: str
    records: Sequence[Record]

    def list_columns(self) -> list[str]:
        """Return the column names in order of appearance, or the column numbers if there are no names."""
        columns: dict[str, None] = {}
        for _, value in self.records:
            if isinstance(value, dict):
                columns.update(dict.fromkeys(value))
            elif isinstance(value, list):
                columns.update(dict.fromkeys(map(str, range(1, len(value) + 1))))
        return list(columns)

    def select_column(self, column: str, flag: str) -> list[Record]:
        """Return each record's value in one column.

        Args:
            column: A column name in any letter case, or a column number from 1. A name takes precedence.
            flag: The option that specified `column`, for error messages.
        """
        columns = self.list_columns()
        matches = [name for name in columns if name.lower() == column.lower()]
        if len(matches) == 1:
            column = matches[0]
        if column not in columns:
            if not (column.isdecimal() and 1 <= int(column) <= len(columns)):
                raise InputError(
                    f"{flag}: {self.name} has no column {column!r}. Its columns are: "
                    f"{format_columns(columns)}."
                )
            column = columns[int(column) - 1]
        column_records = []
        for line_number, value in self.records:
            if isinstance(value, list):
                value = {str(number): cell for number, cell in enumerate(value, 1)}
            if not isinstance(value, dict) or column not in value:
                raise InputError(
                    f"{self.name}, line {line_number}: the record has no column {column!r} ({flag}). "
                    "Add that column to every record."
                )
            column_records.append(Record(line_number, value[column]))
        return column_records


def format_columns(columns: Sequence[str]) -> str:
    """Return a short numbered list of columns for an error message.

    Args:
        columns: The column names.
    """
    entries = [f"{number} {column[:40]!r}" for number, column in enumerate(columns[:20], 1)]
    return ", ".join(entries) + (", ..." if len(columns) > len(entries) else "")


def get_suffix_format(name: str) -> str | None:
    """Return csv, tsv, json or jsonl if a file has that suffix, or else None.

    Args:
        name: The file name. A final .gz is ignored.
    """
    return _SUFFIX_FORMATS.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def parse_table(lines: Sequence[str], name: str, file_format: str, has_header: bool = True) -> Table:
    """Parse a file into a table. Blank lines are not records.

    Args:
        lines: The file's lines, without line endings.
        name: The file's name, for error messages.
        file_format: csv, tsv, json (one array) or jsonl.
        has_header: Whether the first row of a CSV or TSV file contains the column names.
    """
    if file_format == "json":
        return Table(name, parse_json_array(lines, name))
    if file_format == "jsonl":
        return Table(name, list(iter_json_lines(lines, name)))
    rows = parse_rows(lines, name, DELIMITERS[file_format])
    return build_table(rows, name, has_header)


def build_table(rows: Sequence[Record], name: str, has_header: bool) -> Table:
    """Check that all rows have the same number of cells, and key their cells by the header.

    Args:
        rows: The result of `parse_rows`.
        name: The file's name, for error messages.
        has_header: Whether the first row contains the column names. A repeated name gets its number appended.
    """
    for line_number, cells in rows:
        if len(cells) != len(rows[0].value):
            raise InputError(
                f"{name}, line {line_number}: has {len(cells)} columns, but line {rows[0].line_number} has "
                f"{len(rows[0].value)}. Remove any title line, and quote cells that contain the delimiter."
            )
    if not (has_header and rows):
        return Table(name, rows)
    header = [cell.strip() for cell in rows[0].value]
    header = [f"{cell}.{index + 1}" if cell in header[:index] else cell for index, cell in enumerate(header)]
    return Table(name, [Record(number, dict(zip(header, cells, strict=True))) for number, cells in rows[1:]])


def parse_rows(lines: Sequence[str], name: str, delimiter: str) -> list[Record]:
    """Split delimited text into rows, which may differ in length. Blank lines are not rows.

    Quoted cells may span lines. Tab-separated files are also written with no quoting at all, so in those
    quotation marks are text unless the whole file is validly quoted.

    Args:
        lines: The file's lines, without line endings.
        name: The file's name, for error messages.
        delimiter: The character between cells.
    """
    if delimiter != "\t":
        return list(_iter_quoted_rows(lines, name, delimiter))
    literal_rows = [Record(number, line.split("\t")) for number, line in enumerate(lines, 1) if line]
    is_rectangular = len({len(row.value) for row in literal_rows}) == 1
    try:
        quoted_rows = list(_iter_quoted_rows(lines, name, delimiter))
    except InputError:
        return literal_rows
    if is_rectangular and (len(quoted_rows) != len(literal_rows) or any(map(_LITERAL_QUOTE.search, lines))):
        return literal_rows
    return quoted_rows


def _iter_quoted_rows(lines: Iterable[str], name: str, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(_MAX_CELL_LENGTH)
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if cells:
                yield Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line_number}: invalid CSV ({error}). Close each quoted cell, and double the "
            "quotation marks inside it."
        ) from None


def iter_json_lines(lines: Iterable[str], name: str) -> Iterator[Record]:
    """Yield the JSON value on each line that is not blank.

    Args:
        lines: The file's lines, without line endings.
        name: The file's name, for error messages.
    """
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            yield Record(line_number, _load_json(line, name, line_number))


def parse_json_array(lines: Sequence[str], name: str) -> list[Record]:
    """Return the elements of a file that is one JSON array.

    Args:
        lines: The file's lines, without line endings.
        name: The file's name, for error messages.
    """
    text = "\n".join(lines)
    values = _load_json(text, name, 1)
    if not isinstance(values, list):
        keys = f" Its keys are: {format_columns(list(values))}." if isinstance(values, dict) else ""
        raise InputError(f"{name} is JSON, but not an array. Pass an array of records, or JSON Lines.{keys}")
    # `json` reports no positions, so a second pass finds the line on which each element starts.
    decoder, records = json.JSONDecoder(), []
    line_number, previous_start, end = 1, 0, text.index("[") + 1
    for value in values:
        start = _JSON_SEPARATOR.match(text, end).end()  # type: ignore[union-attr]
        line_number += text.count("\n", previous_start, start)
        records.append(Record(line_number, value))
        previous_start, end = start, decoder.raw_decode(text, start)[1]
    return records


def _load_json(text: str, name: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{name}, line {line_number}: invalid JSON ({getattr(error, 'msg', error)}). Repair that line, "
            "or copy the file again if it is truncated."
        ) from None
