"""Reading one output and its sources segment by segment, without holding plain text in memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from divgen_fairseq.errors import InputError
from divgen_fairseq.evaluation.alignment import InputPaths, check_stdin_count, read_aligned_inputs
from divgen_fairseq.evaluation.fairseq_log import is_hypothesis_record, is_other_log_line
from divgen_fairseq.evaluation.references import list_unknown_word_warnings
from divgen_fairseq.evaluation.system_output import remove_color_codes
from divgen_fairseq.fileio.formats import detect_format
from divgen_fairseq.fileio.text import get_display_name, iter_lines
from divgen_fairseq.metrics.loops import Segment
from divgen_fairseq.progress import track_progress

_SAMPLE_LINE_COUNT = 2000


class SegmentStream(NamedTuple):
    """The segments of one output, in order, and the warnings to show."""

    segments: Iterator[Segment]
    warnings: list[str]


def open_segment_stream(inputs: InputPaths) -> SegmentStream:
    """Stream plain text files, or else read the inputs as `divgen score` does.

    Args:
        inputs: One output, and optionally its sources.
    """
    paths = [*inputs.outputs, *([] if inputs.source is None else [inputs.source])]
    check_stdin_count(paths)
    is_streamable = inputs.hyp_column is None and inputs.source_column is None
    line_iterators: list[Iterator[str]] = []
    for path in paths:
        lines = iter_lines(path)
        sample = list(itertools.islice(lines, _SAMPLE_LINE_COUNT))
        is_streamable = is_streamable and _is_plain_text(sample, get_display_name(path), inputs.plain_text)
        line_iterators.append(itertools.chain(sample, lines))
    if is_streamable:
        names = list(map(get_display_name, paths))
        return SegmentStream(_iter_plain_segments(line_iterators, names, inputs.partial), [])
    unread_files = list(zip(paths, line_iterators, strict=True))

    def resume_file(path: str) -> Iterator[str]:
        # Standard input and pipes cannot be opened a second time.
        return unread_files.pop([unread_path for unread_path, _ in unread_files].index(path))[1]

    aligned = read_aligned_inputs(inputs, keep_sources=True, iter_file_lines=resume_file)
    line_numbers = (segment_id + 1 for segment_id in aligned.ids)
    segments = map(Segment, line_numbers, aligned.outputs[0], aligned.sources or itertools.repeat(""))
    reference_warnings = list_unknown_word_warnings(aligned.references)
    return SegmentStream(segments, [text for text in aligned.warnings if text not in reference_warnings])


def _is_plain_text(sample: list[str], name: str, is_forced: bool) -> bool:
    lines = list(map(remove_color_codes, sample))
    if (
        not any(map(str.strip, lines))
        or any(map(is_hypothesis_record, lines))
        or any(map(is_other_log_line, lines))
    ):
        return False
    return is_forced or detect_format(lines, name, None) is None


def _iter_plain_segments(
    line_iterators: list[Iterator[str]], names: list[str], allow_partial: bool
) -> Iterator[Segment]:
    hypotheses, sources = line_iterators[0], line_iterators[1] if len(line_iterators) > 1 else None
    line_number = 0
    for line_number, line in enumerate(track_progress(hypotheses, "reading"), 1):
        text = remove_color_codes(line)
        if is_hypothesis_record(text):
            raise InputError(
                f"{names[0]}, line {line_number}: is part of a fairseq log, but the first "
                f"{_SAMPLE_LINE_COUNT:,} lines are not. Remove the text before the log."
            )
        source = "" if sources is None else next(sources, None)
        if source is None and text.strip():
            raise InputError(
                f"{names[0]}, line {line_number}: has no source, because {names[1]} has fewer lines. Pass "
                "one source per line."
            )
        yield Segment(line_number, text, source or "")
    if sources is not None and not allow_partial and any(map(str.strip, sources)):
        raise InputError(
            f"{names[0]} has {line_number:,} lines, but {names[1]} has more. Pass one source per line, or "
            "add --partial if the output is truncated."
        )
