"""Reads CSV and TSV rows as records, and finds the context and response columns of a record."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import DELIMITERS, Record, format_columns, parse_rows
from divgen_fairseq.fileio.text import iter_lines

CONTEXT_NAMES = {
    *("context", "contexts", "src", "source", "sources", "query", "queries", "question", "questions"),
    *("prompt", "prompts", "instruction", "input", "inputs", "post", "posts", "tweet", "tweets"),
}
RESPONSE_NAMES = {
    *("response", "responses", "tgt", "trg", "target", "targets", "reply", "replies", "answer", "answers"),
    *("output", "outputs", "completion", "completions"),
}
COLUMN_HINT = "Select the columns with --context-column and --response-column."
_HEADER_NAMES = CONTEXT_NAMES | RESPONSE_NAMES | {"speaker", "role", "text", "utterance", "message"}
_MAX_TITLE_ROWS, _BATCH_LINE_COUNT = 20, 100_000


class Columns(NamedTuple):
    """The values of --context-column and --response-column: a name, a number from 1, or "" if unset."""

    context: str = ""
    response: str = ""


@lru_cache
def find_columns(names: tuple[str, ...], columns: Columns) -> tuple[str, str] | None:
    """Return the names of the context and response columns, or None if either is missing or ambiguous.

    Args:
        names: The record's column names, in lowercase.
        columns: The user's selection. An unset column is matched against the default names.
    """
    matches = []
    for column, defaults in zip(columns, (CONTEXT_NAMES, RESPONSE_NAMES), strict=True):
        if column.isdecimal() and column not in names:
            column = dict(enumerate(names, 1)).get(int(column), column)
        matches.append([name for name in names if (name == column.lower() if column else name in defaults)])
    if sorted(matches[0]) == ["input", "instruction"]:
        matches[0] = ["instruction"]
    is_unique = len(matches[0]) == len(matches[1]) == 1 and matches[0] != matches[1]
    return (matches[0][0], matches[1][0]) if is_unique else None


def iter_table(path: Path, file_format: str, columns: Columns, allow_headerless: bool) -> Iterator[Record]:
    """Yield the data rows of a table as dictionaries, keyed by lowercase column name.

    Args:
        path: The table's file.
        file_format: csv or tsv.
        columns: The columns that the table must contain.
        allow_headerless: Whether a first row that names no known column is read as data.
    """
    rows = (row for row in _iter_rows(path, DELIMITERS[file_format]) if any(map(str.strip, row.value)))
    if not (first_rows := list(islice(rows, _MAX_TITLE_ROWS))):
        return
    first_row = next((row for row in first_rows if sum(map(bool, row.value)) > 1), first_rows[0])
    names = tuple(cell.strip().lower() or str(number) for number, cell in enumerate(first_row.value, 1))
    is_numbered = all(map(str.isdecimal, columns))
    header = first_row.value if find_columns(names, Columns() if is_numbered else columns) else None
    if header:
        first_rows = first_rows[first_rows.index(first_row) + 1 :]
    elif allow_headerless and is_numbered:
        names = tuple(map(str, range(1, len(names) + 1)))
    elif (
        allow_headerless
        and not (any(columns) or any(first_row.value[2:]))
        and _HEADER_NAMES.isdisjoint(names)
    ):
        names = ("context", "response")
    else:
        raise InputError(
            f"{path}, line {first_row.line_number}: the first row may be a header, but does not identify one "
            f"context and one response column: {format_columns(first_row.value)}. {COLUMN_HINT} If it is "
            f"data, pass --format {file_format} and column numbers, by default 1 and 2."
        )
    for line_number, cells in chain(first_rows, rows):
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}, line {line_number}: has {len(cells)} columns, but {len(names)} are expected. "
                "Quote each cell that contains the delimiter or a line break."
            )
        if cells != header:  # Concatenated files repeat the header.
            yield Record(line_number, dict(zip(names, cells, strict=False)))


def _iter_rows(path: Path, delimiter: str) -> Iterator[Record]:
    """Parse in batches to bound memory. After an odd number of quotation marks, a cell is still open."""
    lines, offset = iter_lines(path), 0
    while batch := list(islice(lines, _BATCH_LINE_COUNT)):
        if not offset and delimiter == "," and "," not in batch[0] and ";" in batch[0]:
            delimiter = ";"
        quote_count = sum(line.count('"') for line in batch)
        while quote_count % 2 and (line := next(lines, None)) is not None:
            batch.append(line)
            quote_count += line.count('"')
        name = f"{path} after line {offset}" if offset else str(path)
        yield from (Record(offset + number, cells) for number, cells in parse_rows(batch, name, delimiter))
        offset += len(batch)
