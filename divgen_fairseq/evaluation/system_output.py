"""Reading a system's output from plain text, a table, JSON or a fairseq log."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.fairseq_log import LogParser, is_hypothesis_record, is_other_log_line
from divgen_fairseq.evaluation.segments import FormatOptions, parse_records, select_segments
from divgen_fairseq.fileio.records import Table
from divgen_fairseq.fileio.text import get_display_name, iter_lines
from divgen_fairseq.progress import track_progress
from divgen_fairseq.tokenization.markers import merge_in_place, merge_subwords

# Occurs in captured terminal output and in that of grep --color.
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[\d;]*[mK]")


@dataclass(frozen=True)
class SystemOutput:
    """One file's hypotheses, in the order of the test set.

    Args:
        name: The file's display name.
        ids: Each hypothesis's index in the test set. Only a log's ids can have gaps.
        hypotheses: The hypotheses, with subwords merged.
        is_log: Whether the file is a fairseq log.
        references: A log's T- lines.
        sources: A log's S- lines.
        nbest: All hypotheses of each segment, if the file is a log in which any segment has several.
        incomplete_reason: Why a log does not cover a complete run, or None if it does.
        has_chat_gaps: Whether the log is incomplete only by ids that may be a chat's blank or persona lines.
        table: The records from which the hypotheses were selected, if the file is a table or JSON.
    """

    name: str
    ids: Sequence[int]
    hypotheses: Sequence[str]
    is_log: bool = False
    references: Sequence[str] | None = None
    sources: Sequence[str] | None = None
    nbest: Sequence[Sequence[str]] | None = None
    incomplete_reason: str | None = None
    has_chat_gaps: bool = False
    table: Table | None = None


def read_output(
    path: str,
    keep_sources: bool = False,
    column: str | None = None,
    options: FormatOptions = FormatOptions(),  # noqa: B008 (it is frozen)
    iter_file_lines: Callable[[str], Iterable[str]] = iter_lines,
) -> SystemOutput:
    """Read one system's hypotheses.

    Args:
        path: The file, or - for standard input.
        keep_sources: Whether to keep the S- lines of a log.
        column: The name or number of the hypotheses' column, if the file is a table or JSON.
        options: The flags that override format detection.
        iter_file_lines: Maps `path` to its lines.
    """
    name, lines = get_display_name(path), []
    line_iterator = map(remove_color_codes, track_progress(iter_file_lines(path), "reading"))
    for line in line_iterator:
        lines.append(line)
        if is_hypothesis_record(line):
            parser = LogParser(name, keep_sources)
            for line_number, log_line in enumerate(itertools.chain(lines, line_iterator), 1):
                parser.parse_line(line_number, log_line)
            return _build_log_output(parser)
    if not lines:
        raise InputError(f"{name} is empty. Pass a file with one hypothesis per line, or a fairseq log.")
    if any(map(is_other_log_line, lines)):
        raise InputError(
            f"{name} is a fairseq log without hypotheses (H- or D- lines). The run failed, used --quiet, or "
            "wrote them under --results-path: score that file, or decode again."
        )
    table = parse_records(lines, name, column, options)
    hypotheses = lines if table is None else select_segments(table, column, "--hyp-column")
    merge_in_place(hypotheses)
    return SystemOutput(name, range(len(hypotheses)), hypotheses, table=table)


def remove_color_codes(line: str) -> str:
    """Return `line` without ANSI color codes."""
    return _ANSI_COLOR_CODE.sub("", line) if "\x1b" in line else line


def _build_log_output(parser: LogParser) -> SystemOutput:
    incomplete_reason = parser.finish_parsing()
    ids = sorted(parser.hypotheses)
    if not ids:
        raise InputError(f"{parser.name}: {incomplete_reason}, and no sentence is complete. Decode again.")
    hypotheses, references, sources = (
        [lines_by_id.pop(segment_id) for segment_id in ids] if lines_by_id else []
        for lines_by_id in (parser.hypotheses, parser.references, parser.sources)
    )
    nbest = None
    if parser.nbest:
        nbest = [
            parser.nbest.pop(segment_id, [best]) for segment_id, best in zip(ids, hypotheses, strict=True)
        ]
        merged_lines = iter(merge_subwords(list(itertools.chain.from_iterable(nbest)), references))
        nbest = [list(itertools.islice(merged_lines, len(lines))) for lines in nbest]
    merge_in_place(hypotheses, references)
    merge_in_place(references)
    return SystemOutput(
        name=parser.name,
        ids=range(len(ids)) if ids[-1] == len(ids) - 1 else ids,
        hypotheses=hypotheses,
        is_log=True,
        references=references or None,
        sources=sources or None,
        nbest=nbest,
        incomplete_reason=incomplete_reason,
        has_chat_gaps=parser.has_chat_gaps,
    )
