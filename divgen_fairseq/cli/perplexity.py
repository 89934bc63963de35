"""Compute the perplexity and Hits@1 of a transfertransfo checkpoint.

chain-perplexity is per subword, by the chain rule. word-perplexity is ConvAI2's, over a dictionary of the
words of train and valid. hits@1 is how often the next-utterance classifier ranks the reference first.

example:
  divgen perplexity data-bin --path checkpoint_best.pt --split test
"""

import argparse
from pathlib import Path

from divgen_fairseq.cli._arguments import parse_non_negative_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "data", metavar="DIR", type=Path, help="the output of divgen prepare personachat or dialogue"
    )
    parser.add_argument("--path", required=True, metavar="CHECKPOINT", help="the checkpoint to evaluate")
    parser.add_argument("--split", default="valid", help="the split to evaluate on (default: %(default)s)")
    parser.add_argument(
        "--history-turns",
        type=parse_non_negative_int,
        metavar="N",
        help="use at most N turns of history before the context",
    )
    parser.add_argument(
        "--compute-dtype",
        choices=("fp32", "bf16", "auto"),
        default="fp32",
        help="the precision of the forward pass (default: fp32)",
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by metric")


def run(args: argparse.Namespace) -> None:
    """Evaluate the checkpoint that `args` specifies, and print its scores."""
    from divgen_fairseq.adapters.perplexity import evaluate_checkpoint
    from divgen_fairseq.report.scores import format_scores_as_json, format_scores_as_text

    scores = evaluate_checkpoint(args)
    print(format_scores_as_json(scores, []) if args.json else format_scores_as_text(scores))
