"""Extracting the segments to score from plain text, or from one column of a table or JSON file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.formats import (
    PLAIN_TEXT_HINT,
    detect_format,
    is_known_header,
    is_possible_header,
    is_text_column_name,
)
from divgen_fairseq.fileio.records import Record, Table, build_table, format_columns, parse_rows, parse_table

_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
_HEADER_SAMPLE_ROW_COUNT = 200


@dataclass(frozen=True)
class FormatOptions:
    """The flags --plain-text and --header or --no-header. By default both are detected per file."""

    plain_text: bool = False
    header: bool | None = None


def parse_records(
    lines: Sequence[str], name: str, column: str | None, options: FormatOptions
) -> Table | None:
    """Return the records of a table or JSON file, or None if it is plain text.

    Args:
        lines: The file's lines.
        name: The file's name.
        column: The name or number of a column that will be selected, if any.
        options: The flags that override detection.
    """
    file_format = None if options.plain_text else detect_format(lines, name, column)
    if file_format is None:
        return None
    try:
        if file_format in ("json", "jsonl"):
            return parse_table(lines, name, file_format)
        rows = _normalize_blank_lines(parse_rows(lines, name, file_format))
        table = build_table(rows, name, has_header=False)
    except InputError as error:
        raise InputError(f"{error} {PLAIN_TEXT_HINT}") from None
    has_header = _detect_header(table, column) if options.header is None else options.header
    return build_table(rows, name, has_header) if has_header else table


def select_segments(table: Table, column: str | None, flag: str) -> list[str]:
    """Return one text for each record. The parameters are those of `select_alternatives`."""
    records = _select_records(table, column, flag)
    for line_number, texts in records:
        if len(texts) > 1:
            raise InputError(
                f"{table.name}, line {line_number}: {flag} needs one text, but the value is a list of "
                f"{len(texts)}. Write one record per segment."
            )
    return [texts[0] for _, texts in records]


def select_alternatives(table: Table, column: str | None, flag: str) -> list[list[str]]:
    """Return the sets of references in a column of texts or lists. A short list repeats its last text.

    Args:
        table: The file's records.
        column: A column's name or number, or None for the only text column.
        flag: The option that selects `column`, for error messages.
    """
    values = [texts for _, texts in _select_records(table, column, flag)]
    return [[texts[min(index, len(texts) - 1)] for texts in values] for index in range(max(map(len, values)))]


def _select_records(table: Table, column: str | None, flag: str) -> list[Record]:
    if not table.records:
        raise InputError(f"{table.name} has no records. Write one record per segment.")
    records = table.records
    if table.list_columns():
        records = table.select_column(_find_text_column(table, flag) if column is None else column, flag)
    return [
        Record(line_number, _convert_value(value, table.name, line_number, flag))
        for line_number, value in records
    ]


def _convert_value(value: Any, name: str, line_number: int, flag: str) -> list[str]:
    texts = value if isinstance(value, list) and value else [value]
    if any(type(text) not in (str, int, float) for text in texts):
        description = "null" if value is None else repr(value)[:60]
        raise InputError(
            f"{name}, line {line_number}: the value {description} is not text. Select a text column with "
            f'{flag}, and write an empty segment as "".'
        )
    # Lone surrogates, which JSON can escape, cannot be printed.
    return [" ".join(str(text).splitlines()).encode(errors="replace").decode() for text in texts]


def _find_text_column(table: Table, flag: str) -> str:
    columns = table.list_columns()
    text_columns = set(filter(is_text_column_name, columns))
    for _, value in table.records:
        cells = dict(zip(columns, value, strict=False)) if isinstance(value, list) else value
        if isinstance(cells, dict):
            text_columns.update(name for name, cell in cells.items() if _is_text(cell))
    if len(columns) > 1 and len(text_columns) != 1:
        raise InputError(
            f"{table.name} has {len(text_columns)} text columns. Select one by name or number with {flag}. "
            f"Its columns are: {format_columns(columns)}. {PLAIN_TEXT_HINT}"
        )
    return text_columns.pop() if text_columns else columns[0]


def _is_text(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell.strip()) and not _NUMBER.fullmatch(cell.strip())
    return isinstance(cell, list | dict)


def _detect_header(table: Table, column: str | None) -> bool:
    rows = [cells for _, cells in table.records[:_HEADER_SAMPLE_ROW_COUNT]]
    if column is not None and not column.isdecimal():
        return True
    first_row, *other_rows = rows
    # A column of numbers below a cell that is not a number: an id, an index or a score.
    has_named_numbers = other_rows and any(
        not _NUMBER.fullmatch(cell) and all(_NUMBER.fullmatch(row[index]) for row in other_rows)
        for index, cell in enumerate(first_row)
    )
    if has_named_numbers or is_known_header(first_row):
        return True
    is_possible_name = [is_text_column_name(cell) and len(cell.split()) <= 2 for cell in first_row]
    if is_possible_header(rows) or all(is_possible_name):
        raise InputError(
            f"{table.name}, line {table.records[0].line_number}: may be a header or a segment "
            f"({format_columns(first_row)}). Select the column by name, or add --header or --no-header."
        )
    return False


def _normalize_blank_lines(rows: list[Record]) -> list[Record]:
    """Keep blank lines as empty segments if the table has one column, and otherwise remove them."""
    if any(len(cells) > 1 for _, cells in rows):
        return [row for row in rows if len(row.value) > 1 or row.value[0].strip()]
    restored_rows: list[Record] = []
    next_line_number = 1
    for row in rows:
        restored_rows += [Record(number, [""]) for number in range(next_line_number, row.line_number)]
        restored_rows.append(row)
        next_line_number = row.line_number + row.value[0].count("\n") + 1
    return restored_rows
