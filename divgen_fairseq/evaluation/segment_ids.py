"""Choice of the segment ids to score, given outputs that may be incomplete, padded or chat logs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.columns import Column
from divgen_fairseq.evaluation.system_output import SystemOutput


class _LengthRange(NamedTuple):
    """A file's number of segments, without and with its trailing blank lines."""

    file_name: str
    min_length: int
    max_length: int


def find_common_ids(
    outputs: Sequence[SystemOutput], columns: Sequence[Column], allow_partial: bool
) -> tuple[Sequence[int], list[str]]:
    """Check that all files cover the same test set, and find the segments to score.

    Args:
        outputs: The system outputs.
        columns: The references, sources and labels, which must cover the whole test set.
        allow_partial: Whether to use the ids that all outputs have if one is incomplete.

    Returns:
        The sorted segment ids, and the warnings to show.
    """
    column_ranges = [_measure_length_range(*column) for column in columns]
    ranges = column_ranges + [
        _LengthRange(output.name, output.ids[-1] + 1, output.ids[-1] + 1)
        if output.is_log
        else _measure_length_range(output.name, output.hypotheses)
        for output in outputs
    ]
    segment_count = max(file.min_length for file in ranges)
    warnings = []
    # Trailing lines that are blank in every file are padding, but in outputs alone they may be hypotheses.
    if not columns and (blank_count := min(file.max_length for file in ranges) - segment_count) > 0:
        segment_count += blank_count
        warnings.append(
            f"the blank lines at the end of {ranges[0].file_name} ({blank_count:,}) count as empty "
            "hypotheses. If they are padding, remove them."
        )
    longest_name = next((file for file in ranges if file.min_length == segment_count), ranges[0]).file_name
    for file in column_ranges:
        if file.max_length < segment_count:
            raise InputError(
                f"{file.file_name} has {file.max_length:,} lines, but {longest_name} covers "
                f"{segment_count:,}. They must belong to the same test set, line for line: check the split, "
                "and look for a header or a wrapped line."
            )
    messages = (_describe_missing_lines(output, segment_count, longest_name) for output in outputs)
    message = next(filter(None, messages), None)
    if message is None:
        return range(segment_count), warnings
    if not allow_partial:
        raise InputError(message)
    id_sets = ({segment_id for segment_id in output.ids if segment_id < segment_count} for output in outputs)
    ids = sorted(set.intersection(*id_sets))
    if not ids:
        raise InputError("the outputs have no sentence in common. Decode again.")
    return ids, [
        f"only {len(ids):,} lines are scored (--partial), so the scores are not comparable with those of the "
        "whole test set."
    ]


def select_by_id[T](
    lines: Sequence[T], ids: Sequence[int], line_ids: Sequence[int] | None = None
) -> Sequence[T]:
    """Select segments by id.

    Args:
        lines: The segments, in order of id.
        ids: The sorted ids to select, a subset of `line_ids`.
        line_ids: The id of each of `lines`. By default, its index.
    """
    if len(lines) == len(ids):
        return lines
    lines_by_id = lines if line_ids is None else dict(zip(line_ids, lines, strict=True))
    return [lines_by_id[segment_id] for segment_id in ids]


def renumber_chat_responses(
    outputs: list[SystemOutput], columns: Sequence[list[str]]
) -> tuple[list[SystemOutput], list[str]]:
    """Number the responses of chat logs consecutively. Blank and persona lines have ids but no response.

    If another file has a segment at a missing id, that sentence was skipped, and nothing is renumbered.

    Args:
        outputs: The system outputs.
        columns: The references, sources and labels. Each has a line per response, or a line per line of the
            chat's input that is blank where there is no response. Those blank lines are removed in place.

    Returns:
        The renumbered outputs, and the warnings to show.
    """
    chat_logs = [output for output in outputs if output.has_chat_gaps]
    if not chat_logs:
        return outputs, []
    ids = chat_logs[0].ids
    response_ids = set(ids)

    def has_response_lines(lines: Sequence[str]) -> bool:
        return len(lines) >= len(ids) and not any(map(str.strip, lines[len(ids) :]))

    def has_input_lines(lines: Sequence[str]) -> bool:
        gap_lines = (line.strip() for index, line in enumerate(lines) if index not in response_ids)
        return len(lines) > ids[-1] and not any(gap_lines)

    if not (
        all(
            output.ids == ids if output.has_chat_gaps else has_response_lines(output.hypotheses)
            for output in outputs
        )
        and all(has_response_lines(lines) or has_input_lines(lines) for lines in columns)
    ):
        return outputs, []
    for lines in columns:
        if has_input_lines(lines):
            lines[:] = [lines[index] for index in ids]
    renumbered_outputs = [
        replace(output, ids=range(len(ids)), incomplete_reason=None) if output.has_chat_gaps else output
        for output in outputs
    ]
    first_gap = next(index for index in range(ids[-1]) if index not in response_ids)
    warning = (
        f"{chat_logs[0].name} has no response for {ids[-1] + 1 - len(ids):,} of its ids, the first being "
        f"{first_gap}. They are assumed to be a chat's blank or persona lines. Pass --ref to verify that."
    )
    return renumbered_outputs, [] if columns else [warning]


def _measure_length_range(file_name: str, lines: Sequence[str]) -> _LengthRange:
    min_length = len(lines)
    while min_length and not lines[min_length - 1].strip():
        min_length -= 1
    return _LengthRange(file_name, min_length, len(lines))


def _describe_missing_lines(output: SystemOutput, segment_count: int, longest_name: str) -> str | None:
    hypothesis_count = len(output.ids)
    if output.incomplete_reason:
        return (
            f"{output.name}: {output.incomplete_reason}. Decode again, or add --partial to score the "
            f"{hypothesis_count:,} that it has."
        )
    if hypothesis_count >= segment_count:
        return None
    if output.is_log:
        return (
            f"{output.name} has {hypothesis_count:,} sentences, but {longest_name} has {segment_count:,}: "
            "the log is truncated, or is of another test set. Decode again, or add --partial to score the "
            "ids that it has."
        )
    return (
        f"{output.name} has {hypothesis_count:,} lines, but {longest_name} has {segment_count:,}. If it is "
        f"truncated, add --partial to score the first {hypothesis_count:,}. If it omits lines, such as empty "
        f"ones, restore them, or score the fairseq log, which has ids. If {longest_name} has a header, "
        "remove it."
    )
