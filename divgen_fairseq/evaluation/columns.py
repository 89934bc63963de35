"""Reading references, sources and labels from their own files, or from the columns of an output file."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.fairseq_log import is_hypothesis_record
from divgen_fairseq.evaluation.segments import (
    FormatOptions,
    parse_records,
    select_alternatives,
    select_segments,
)
from divgen_fairseq.evaluation.system_output import SystemOutput
from divgen_fairseq.fileio.records import Table
from divgen_fairseq.fileio.text import get_display_name


class Column(NamedTuple):
    """One value per segment of the test set, and the display name of its file."""

    file_name: str
    lines: list[str]


def read_column(path: str, lines: Iterable[str]) -> Column:
    """Read the `lines` of the file at `path`, which must not be a fairseq log."""
    column = Column(get_display_name(path), list(lines))
    if any(map(is_hypothesis_record, column.lines)):
        raise InputError(
            f"{column.file_name} is a fairseq log, which is accepted only as a system output. References, "
            "sources and labels must be plain text, in the order of the test set."
        )
    return column


def select_columns(
    files: Sequence[Column],
    selectors: Sequence[str],
    flag: str,
    outputs: Sequence[SystemOutput],
    options: FormatOptions,
) -> list[Column]:
    """Select the reference or source columns. A plain text file is one column.

    Args:
        files: The unparsed lines of the reference or source files.
        selectors: The columns' names or numbers. If empty, each table's only text column is selected.
        flag: The option that specified `selectors`: --ref-column or --source-column.
        outputs: The system outputs, from which the columns are selected if `files` is empty.
        options: The flags that override format detection.
    """
    if selectors and not files:
        first_table, *other_tables = get_output_tables(outputs, flag)
        first_columns = _select_table_columns(first_table, selectors, flag)
        for other_table in other_tables:
            if _have_different_lines(first_columns, _select_table_columns(other_table, selectors, flag)):
                raise InputError(
                    f"{flag}: {first_table.name} and {other_table.name} differ in that column. Pass the "
                    "outputs of one test set, with their records in the same order."
                )
        return first_columns
    first_selector = selectors[0] if selectors else None
    tables = [parse_records(file.lines, file.file_name, first_selector, options) for file in files]
    if selectors and not any(tables):
        raise _build_not_table_error(flag, files[0].file_name)
    columns = []
    for file, table in zip(files, tables, strict=True):
        if table:
            columns += _select_table_columns(table, selectors, flag)
        else:
            columns.append(Column(file.file_name, list(file.lines)))
    return columns


def get_output_tables(outputs: Sequence[SystemOutput], flag: str) -> list[Table]:
    """Return the tables of the outputs, longest first.

    Args:
        outputs: The system outputs, of which at least one must be a table or JSON.
        flag: The option that requires a table, for the error message.
    """
    tables = [output.table for output in outputs if output.table]
    if not tables:
        raise _build_not_table_error(flag, outputs[0].name)
    return sorted(tables, key=lambda table: -len(table.records))


def _build_not_table_error(flag: str, file_name: str) -> InputError:
    return InputError(f"{flag}: {file_name} is not a table or JSON. Remove the flag, or pass such a file.")


def _select_table_columns(table: Table, selectors: Sequence[str | None], flag: str) -> list[Column]:
    selectors = selectors or [None]
    if flag == "--source-column":
        return [Column(table.name, select_segments(table, selectors[0], flag))]
    return [
        Column(table.name, lines)
        for selector in selectors
        for lines in select_alternatives(table, selector, flag)
    ]


def _have_different_lines(columns: Sequence[Column], other_columns: Sequence[Column]) -> bool:
    """Compare the common prefix only. `find_common_ids` reports a difference in length."""
    return any(
        line.split() != other_line.split()
        for column, other_column in zip(columns, other_columns, strict=False)
        for line, other_line in zip(column.lines, other_column.lines, strict=False)
    )
