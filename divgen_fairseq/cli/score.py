"""Score one system's output for repetition, diversity and quality.

examples:
  divgen score generate-test.txt
  divgen score hyp.txt --ref ref.txt --tokenize 13a --metrics bleu repeat dist-2 --json
  divgen score predictions.jsonl --hyp-column predict --ref-column label
"""

import argparse
import sys

from divgen_fairseq.cli._scoring_arguments import (
    add_hypotheses_argument,
    add_scoring_arguments,
    add_source_argument,
    build_config,
    parse_metric_names,
)
from divgen_fairseq.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_hypotheses_argument(parser)
    parser.add_argument("extra_arguments", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by metric")
    add_source_argument(parser)
    add_scoring_arguments(parser, "all")


def run(args: argparse.Namespace) -> None:
    """Score the output that `args` specifies, and print the scores and any warnings."""
    from divgen_fairseq.evaluation.alignment import InputPaths, read_aligned_inputs
    from divgen_fairseq.metrics import Settings, score
    from divgen_fairseq.report.scores import format_scores_as_json, format_scores_as_text

    if args.hypotheses is None and (sys.stdin.isatty() or len(args.ref or ()) > 1):
        raise InputError(
            "pass the output to score first, or - for standard input: divgen score HYP --ref REF"
        )
    if args.extra_arguments:
        raise InputError(
            f"only one output is scored. If {args.extra_arguments[0]} contains references, put --ref "
            "before it; for several outputs, use divgen compare."
        )
    settings = build_config(Settings, args)
    inputs = read_aligned_inputs(
        build_config(InputPaths, args, outputs=[args.hypotheses or "-"]), keep_sources=True
    )
    scores = score(
        inputs.outputs[0],
        inputs.references,
        parse_metric_names(args),
        dialogues=inputs.dialogues,
        sources=inputs.sources,
        nbest=inputs.nbest_outputs[0],
        settings=settings,
    )
    print(
        format_scores_as_json(scores, inputs.warnings) if args.json else format_scores_as_text(scores),
        flush=True,
    )
    for warning in inputs.warnings:
        print(f"warning: {warning}", file=sys.stderr)
