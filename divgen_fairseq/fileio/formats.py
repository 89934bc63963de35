"""Distinguishing plain text from tables, JSON and formats that cannot be scored."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import get_suffix_format

PLAIN_TEXT_HINT = "If each whole line is a segment, add --plain-text."
_SAMPLE_LINE_COUNT = 200
_TIMESTAMPS = r"(?:\d+:)?\d\d:\d\d[.,]\d{3} +--> +(?:\d+:)?\d\d:\d\d[.,]\d{3}"
# Each pattern matches the start of the file, without its blank lines.
_UNSUPPORTED_FORMATS = {
    "WebVTT subtitles": re.compile(r"WEBVTT\b"),
    "SubRip (SRT) subtitles": re.compile(rf"\d+\s*\n{_TIMESTAMPS}"),
    "SubStation Alpha subtitles": re.compile(r"\[Script Info\]"),
    "SubViewer (SBV) subtitles": re.compile(r"\d+:\d\d:\d\d\.\d{3},\d+:\d\d:\d\d\.\d{3}\n"),
    "a transcript with timestamps": re.compile(rf"(?:.*\n){{0,5}}\[?{_TIMESTAMPS}"),
    "XML or SGML": re.compile(r"<(?:\?xml|!DOCTYPE|(?:mteval|refset|srcset|tstset|tt|tmx|xliff)[ >])"),
    "Python literals, not JSON": re.compile(r"\[?\{'[^'\n]+': |\['.*', '.*'\]$"),
}
_JSON_START = re.compile(r'\[?\s*\{\s*"[^"\n]*"\s*:|\[\n\s*["\[]|\[+"(?:[^"\\\n]|\\.)*"(?:, ?"|\]+(?:\n|$))')
_COLUMN_NAME = re.compile(r"[\w:-]+(?:[ ./][\w:-]+){0,2}|")
_TEXT_COLUMN_WORDS = (  # noqa: SIM905
    "answer caption completion context generated generation gold hyp hypotheses hypothesis input label mt "
    "output pred predict predicted prediction predictions prompt question ref reference references reply "
    "response sentence source src summary target text tgt transcript transcription translation"
).split()


def detect_format(lines: Sequence[str], name: str, column: str | None) -> str | None:
    """Return json, jsonl or a table's delimiter, or None for plain text. Reject unsupported formats.

    Args:
        lines: The file's lines.
        name: The file's name, whose suffix counts as evidence.
        column: The column that the user selected, which also counts as evidence.
    """
    sample = list(islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT))
    if not sample:
        return None
    prefix = "\n".join(sample[:10]).lstrip()
    suffix_format = get_suffix_format(name)
    if suffix_format in ("json", "jsonl") or _is_json(sample, prefix):
        is_array = prefix[0] == "[" and (len(sample) == 1 or sample[0].strip() == "[")
        return "jsonl" if not is_array and (suffix_format == "jsonl" or _is_json_value(sample[0])) else "json"
    for description, pattern in _UNSUPPORTED_FORMATS.items():
        if pattern.match(prefix):
            raise InputError(
                f"{name} is {description}, which is not supported. Convert it to plain text with one segment "
                f"per line, CSV, TSV, JSON or JSON Lines. {PLAIN_TEXT_HINT}"
            )
    for delimiter in "\t" if suffix_format == "tsv" else "\t,;":
        rows = _split_sample(sample, delimiter)
        column_count, row_count = Counter(map(len, rows)).most_common(1)[0]
        if column_count < 2 or len(rows) < 2:
            continue
        has_header = len(rows[0]) == column_count and is_known_header(rows[0]) and 2 * row_count > len(rows)
        is_rectangular = row_count >= 0.9 * len(rows)
        if delimiter == "\t":
            # Indentation and trailing tabs make no second column.
            is_table = has_header or (is_rectangular and any("\t" in line.strip() for line in sample))
        elif suffix_format or column:
            is_table = has_header or is_rectangular
        else:
            # Prose has a space after a comma, and a CSV header has none.
            has_header = has_header or (len(rows) > 3 and is_possible_header(rows))
            is_table = has_header and is_rectangular and f"{delimiter} " not in sample[0]
        if is_table:
            return delimiter
    return {"csv": ",", "tsv": "\t"}.get(suffix_format or "")


def is_text_column_name(name: str) -> bool:
    """Return whether a column name contains a word that commonly names a text column.

    Args:
        name: The column name, in any letter case.
    """
    return any(word in _TEXT_COLUMN_WORDS for word in re.split(r"[\W_\d]+", name.lower()))


def is_known_header(cells: Sequence[str]) -> bool:
    """Return whether all cells are valid column names, and one is a common name of a text column.

    Args:
        cells: The first row of a table.
    """
    names = [cell.strip() for cell in cells]
    return all(map(_COLUMN_NAME.fullmatch, names)) and any(
        is_text_column_name(name) and " " not in name for name in names
    )


def is_possible_header(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row consists of identifiers, unlike most of the other rows.

    Args:
        rows: The cells of each row of a table.
    """

    def has_only_names(cells: Sequence[str]) -> bool:
        return all(
            cell.isascii() and " " not in cell.strip() and _COLUMN_NAME.fullmatch(cell.strip())
            for cell in cells
        )

    return has_only_names(rows[0]) and 2 * sum(map(has_only_names, rows[1:])) < len(rows) - 1


def _split_sample(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    rows = [line.split(delimiter) for line in sample]
    if len(set(map(len, rows))) == 1 and delimiter == "\t":
        return rows
    try:
        return list(csv.reader(sample, delimiter=delimiter))
    except csv.Error:
        return rows


def _is_json(sample: Sequence[str], prefix: str) -> bool:
    """Return whether the file starts as JSON, and is indented or has mostly lines that start as JSON."""
    json_line_count = sum(line.lstrip().startswith(tuple('{}[]"')) for line in sample)
    is_indented = sample[0].strip() in ("[", "{", "[{")
    return _JSON_START.match(prefix) is not None and (is_indented or 2 * json_line_count > len(sample))


def _is_json_value(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
