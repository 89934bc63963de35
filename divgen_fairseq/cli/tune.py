"""Choose decoding flags against repetition on validation data, in at most 10 decodes.

Tunes the baseline's length penalty for BLEU, then tries repeat control, a flat penalty and n-gram blocking.
The winner has the lowest Repeat within --tolerance BLEU and 5% length of the best baseline. Run the same
command again to resume. Other flags after DATA are fairseq-generate's, such as --beam 4, -s de -t en or
--compute-dtype fp32 (default: auto).

example:
  divgen tune checkpoint_best.pt data-bin --beam 4 --tokenize 13a
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from divgen_fairseq.cli._arguments import (
    UNSUPPORTED_GENERATE_FLAGS,
    add_overwrite_argument,
    collect_generate_flags,
    list_flag_names,
    parse_positive_int,
    reject_flags,
)
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.overwrite import check_output_file, has_html_title

# Maps each flag that the search sets itself, or would ignore, to the remedy.
_REJECTED_FLAGS = {
    **UNSUPPORTED_GENERATE_FLAGS,
    "--gen-subset": "Use --split.",
    **dict.fromkeys(
        ("--lenpen", "--repeat-control", "--no-repeat-ngram-size", "--lenpens", "--strengths", "--ngrams"),
        "Remove it: the search chooses these values.",
    ),
    "--sampling": "Remove it.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or several joined by colons")
    parser.add_argument("data", metavar="DATA", help="a binarized parallel data directory")
    parser.add_argument("--split", default="valid", help="the split to tune on (default: %(default)s)")
    parser.add_argument(
        "--lines",
        type=parse_positive_int,
        default=2000,
        metavar="N",
        help="decode at most N evenly spaced lines (default: %(default)s)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.2,
        metavar="BLEU",
        help="the BLEU that the winner may lose against the best baseline (default: %(default)s)",
    )
    parser.add_argument(
        "--tokenize",
        metavar="NAME",
        help="a sacrebleu tokenizer, such as 13a or none (default: detected from the references)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="tune_decoding.html",
        metavar="FILE",
        help="the HTML page with the plot and the scores (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-dir",
        type=Path,
        default="tune_decoding.cache",
        metavar="DIR",
        help="where the scores of finished decodes are stored (default: %(default)s)",
    )
    add_overwrite_argument(parser)
    collect_generate_flags(parser)


def run(args: argparse.Namespace) -> None:
    """Run the search that `args` specifies, and print each decode's scores and the recommendation."""
    from importlib.metadata import version

    from divgen_fairseq.evaluation.score_cache import ScoreCache
    from divgen_fairseq.evaluation.selection import Scores
    from divgen_fairseq.evaluation.tuning import METRIC_NAMES, Trial, run_search, select_winner
    from divgen_fairseq.fileio.atomic import atomic_write
    from divgen_fairseq.metrics import Settings, score
    from divgen_fairseq.report.tuning import (
        PAGE_TITLE,
        format_header,
        format_recommendation,
        format_row,
        render_tuning_page,
    )

    shared_flags = _build_shared_flags(args.generate_flags)
    if not args.tolerance >= 0:
        raise InputError(f"--tolerance must be at least 0, but is {args.tolerance}.")
    if args.cache_dir.is_file():
        raise InputError(f"--cache-dir {args.cache_dir} is a file. Name a directory.")
    check_output_file(
        args.out,
        flag="--out",
        input_paths=args.checkpoint.split(os.pathsep),
        is_own_output=lambda path: has_html_title(path, PAGE_TITLE),
        overwrite=args.overwrite,
    )
    settings = Settings(tokenize=args.tokenize, tokenizer_from_references=True)
    score(["a"], ["a"], METRIC_NAMES, settings=settings)  # rejects an invalid --tokenize before loading

    from divgen_fairseq.adapters.split_decoder import SplitDecoder

    # Importing fairseq sets the root logger's level to DEBUG.
    for logger_name in ("fairseq", "hydra", "divgen_fairseq"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    decoder = SplitDecoder(args.checkpoint, args.data, args.split, args.lines, shared_flags)
    if decoder.skipped_line_count:
        print(
            f"warning: skipping {decoder.skipped_line_count:,} lines that are too long for the model. "
            "fairseq-generate needs --skip-invalid-size-inputs-valid-test for them.",
            file=sys.stderr,
        )
    cache = ScoreCache(
        args.cache_dir, [decoder.fingerprint, args.tokenize, version("sacrebleu")], METRIC_NAMES
    )

    def score_trial(trial: Trial) -> Scores:
        scores = cache.load_scores(trial.flags)
        is_cached = scores is not None
        if scores is None:
            results = score(
                decoder.decode_lines(trial.flags), decoder.references, METRIC_NAMES, settings=settings
            )
            scores = {name: result.score for name, result in results.items()}
            cache.save_scores(trial.flags, scores)
        print(format_row(trial, scores, is_cached), flush=True)
        return scores

    print(format_header(), flush=True)
    results = run_search(score_trial, args.tolerance)
    scope = f"{len(decoder.references):,} {args.split} lines"
    recommendation = format_recommendation(
        results, select_winner(results, args.tolerance), shared_flags, scope
    )
    print(f"\n{recommendation}", flush=True)
    with atomic_write(args.out) as temporary_path:
        temporary_path.write_text(
            render_tuning_page(results, recommendation), encoding="utf-8", errors="replace"
        )
    print(f"plot: {args.out}", file=sys.stderr)


def _build_shared_flags(generate_flags: Sequence[str]) -> list[str]:
    """Validate the user's `generate_flags`, and return the flags of fairseq-generate for every decode."""
    reject_flags(generate_flags, _REJECTED_FLAGS)
    names = list_flag_names(generate_flags)
    precision_flags = [] if "--compute-dtype" in names else ["--compute-dtype", "auto"]
    return ["--task", "divgen_translation", *precision_flags, *generate_flags]
