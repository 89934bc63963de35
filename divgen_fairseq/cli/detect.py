"""List the lines of one output that loop, worst first, without references.

It flags repeated characters, words and phrases in any script, and runs of 3 or more identical lines. The
score is about the number of extra copies. The exit status is 0 whether or not a line is flagged.

examples:
  divgen detect transcript.txt
  divgen detect hyp.en --source src.de --json
  divgen detect predictions.csv --hyp-column mt --source-column src
"""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from divgen_fairseq.cli._arguments import parse_positive_float
from divgen_fairseq.cli._scoring_arguments import (
    add_column_arguments,
    add_hypotheses_argument,
    add_keep_markers_argument,
    add_partial_argument,
    add_source_argument,
    build_config,
)
from divgen_fairseq.errors import InputError

if TYPE_CHECKING:
    from divgen_fairseq.metrics.loops import Loop

_CONTEXT_LENGTH = 30
_MAX_SPAN_LENGTH = 120
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_hypotheses_argument(parser)
    add_source_argument(parser)
    parser.add_argument(
        "--threshold",
        type=parse_positive_float,
        metavar="SCORE",
        help="the lowest score to flag within a line (default: 0.5 with a source, 0.75 without)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per flagged line")
    add_partial_argument(parser)
    add_keep_markers_argument(parser)
    add_column_arguments(parser, has_references=False)


def run(args: argparse.Namespace) -> None:
    """Print the loops of the output that `args` specifies, and a summary on standard error."""
    from divgen_fairseq.evaluation.alignment import InputPaths
    from divgen_fairseq.evaluation.streaming import open_segment_stream
    from divgen_fairseq.metrics.loops import find_loops, iter_prepared_segments

    if args.hypotheses is None and sys.stdin.isatty():
        raise InputError("pass the output to check, or - for standard input: divgen detect HYP")
    stream = open_segment_stream(build_config(InputPaths, args, outputs=[args.hypotheses or "-"]))
    segment_counter = itertools.count()
    segments = (segment for segment, _ in zip(stream.segments, segment_counter, strict=False))
    loops = find_loops(iter_prepared_segments(segments, args.keep_markers), args.threshold)
    for row in map(_format_as_json, loops) if args.json else _iter_text_rows(loops):
        print(row)
    sys.stdout.flush()
    for warning in stream.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{len(loops):,} of {next(segment_counter):,} lines flagged", file=sys.stderr)


def _format_as_json(loop: "Loop") -> str:
    fields = ("line", "score", "span", "kind", "start", "end", "text")
    # The default escapes keep U+2028 and the like from splitting a record.
    return json.dumps({name: getattr(loop, name) for name in fields})


def _iter_text_rows(loops: Sequence["Loop"]) -> Iterator[str]:
    """Yield one row per loop, with the consecutive lines of a run in one row."""

    def get_row_key(item: tuple[int, "Loop"]) -> object:
        index, loop = item
        return (loop.line - index, loop.text) if loop.kind == "run" else index

    if loops:
        yield f"{'line':>7}  {'score':>6}  span"
    for _, items in itertools.groupby(enumerate(loops), get_row_key):
        first, *others = (loop for _, loop in items)
        line_range = f"{first.line}-{others[-1].line}" if others else first.line
        suffix = " (identical lines)" if first.kind == "run" else ""
        yield f"{line_range:>7}  {first.score:6.2f}  {_mark_span(first)}{suffix}"


def _mark_span(loop: "Loop") -> str:
    before, span, after = loop.text[: loop.start], loop.span, loop.text[loop.end :]
    if len(before) > _CONTEXT_LENGTH:
        before = f"…{before[-_CONTEXT_LENGTH:]}"
    if len(span) > _MAX_SPAN_LENGTH:
        span = f"{span[: _MAX_SPAN_LENGTH - _CONTEXT_LENGTH]}…{span[-_CONTEXT_LENGTH:]}"
    if len(after) > _CONTEXT_LENGTH:
        after = f"{after[:_CONTEXT_LENGTH]}…"
    return _CONTROL_CHARACTER.sub(" ", f"{before}[[{span}]]{after}")
