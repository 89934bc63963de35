"""Compare systems with a baseline, with confidence intervals over training seeds and test data.

Each system has a name and one output for each training seed. The first is the baseline.

examples:
  divgen compare baseline=base1.log,base2.log,base3.log rrm='rrm*.log' --html report.html
  divgen compare baseline='base?.txt' rrm='rrm?.txt' --ref test.en --format latex
"""

import argparse
import glob
import itertools
import os
import sys

from divgen_fairseq.cli._arguments import add_overwrite_argument, parse_non_negative_int
from divgen_fairseq.cli._scoring_arguments import add_scoring_arguments, build_config, parse_metric_names
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.overwrite import check_output_file, has_html_title

FORMATS = ("text", "markdown", "latex", "csv", "json")
# The end of the <title> in report/templates/page.html.
_HTML_TITLE_SUFFIX = ": divgen compare"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "systems",
        nargs="*",
        metavar="NAME=FILE[,FILE...]",
        help="a system and its outputs (plain text, tables, JSON or fairseq logs); a FILE may be a glob "
        "pattern such as 'seed*.log'",
    )
    add_scoring_arguments(
        parser,
        "bleu, the repeat and loop metrics, dist-1, dist-2, self-bleu and length; with dialogues or without "
        "references, also f1, repeat-sentence-1 and repeat-dialog-1, as far as the input allows",
    )
    parser.add_argument(
        "--paired-seeds",
        action="store_true",
        help="the i-th files of all systems are paired, as when each is fine-tuned from baseline seed i",
    )
    group = parser.add_argument_group("buckets and words")
    group.add_argument(
        "--source",
        metavar="FILE",
        help="source subwords, for length buckets and loop-rate (default: from a log)",
    )
    group.add_argument(
        "--buckets", metavar="FILE", help="one bucket label per line (s, m, l or any text), instead of length"
    )
    group.add_argument(
        "--train-targets", metavar="FILE", help="training targets, for each word's frequency and rank"
    )
    group.add_argument(
        "--words",
        type=parse_non_negative_int,
        default=10,
        metavar="N",
        help="list the N words whose repeats decreased most, and the N that increased most (default: 10)",
    )
    group.add_argument(
        "--word-bucket", metavar="BUCKET", help="count word repeats in one bucket only, such as long"
    )
    group = parser.add_argument_group("output")
    group.add_argument("--format", choices=FORMATS, default="text", help="output format (default: text)")
    group.add_argument(
        "--json", dest="format", action="store_const", const="json", help="short for --format json"
    )
    group.add_argument(
        "--html", metavar="FILE", help="also write a self-contained HTML report with plots and examples"
    )
    add_overwrite_argument(group)


def run(args: argparse.Namespace) -> None:
    """Compare the systems in `args`, and print the report."""
    files = _group_files_by_system(args.systems)
    paths = list(itertools.chain(*files.values()))
    if args.html:
        other_inputs = [*(args.ref or ()), args.dialogues, args.source, args.buckets, args.train_targets]
        check_output_file(
            args.html,
            flag="--html",
            input_paths=[*paths, *other_inputs],
            is_own_output=lambda path: has_html_title(path, _HTML_TITLE_SUFFIX),
            overwrite=args.overwrite,
        )

    from divgen_fairseq.evaluation.alignment import InputPaths, read_aligned_inputs
    from divgen_fairseq.evaluation.breakdowns import read_training_targets
    from divgen_fairseq.evaluation.comparison import Comparison
    from divgen_fairseq.fileio.atomic import atomic_write
    from divgen_fairseq.metrics import Settings
    from divgen_fairseq.report.build import build_report
    from divgen_fairseq.report.html_report import render_html_report
    from divgen_fairseq.report.render import render_report

    settings = build_config(Settings, args)
    inputs = read_aligned_inputs(build_config(InputPaths, args, outputs=paths), keep_sources=True)
    train_targets = read_training_targets(args.train_targets) if args.train_targets is not None else None
    outputs = iter(inputs.outputs)
    systems = {name: list(itertools.islice(outputs, len(seed_paths))) for name, seed_paths in files.items()}
    comparison = Comparison(
        systems,
        inputs.references,
        inputs.dialogues,
        settings,
        args.paired_seeds,
        inputs.sources,
        inputs.nbest_outputs,
    )
    report = build_report(
        comparison, inputs, files, parse_metric_names(args), args.words, args.word_bucket, train_targets
    )
    if args.html:
        with atomic_write(args.html) as temporary_path:
            temporary_path.write_text(render_html_report(report, inputs), encoding="utf-8", errors="replace")
    print(render_report(report, args.format), flush=True)
    if not sys.stdout.isatty():
        # The report includes the warnings, but redirected output may go unread.
        for warning in report.warnings:
            print(f"warning: {warning}", file=sys.stderr)


def _group_files_by_system(arguments: list[str]) -> dict[str, list[str]]:
    systems = list(map(_parse_system, arguments))
    unnamed_paths = [name for name, paths in systems if paths == [name]]
    if 0 < len(unnamed_paths) < len(systems):
        path = unnamed_paths[0]
        raise InputError(f"{path} has no name. Join a system's files with commas, or write NAME={path}.")
    files: dict[str, list[str]] = {}
    for name, paths in systems:
        if not name or not paths:
            raise InputError(f"system {name!r} needs a name and at least one file: NAME=FILE,FILE")
        # A name may repeat, as when the shell expands rrm=seed{1,2,3}.log.
        files.setdefault(name, []).extend(path for pattern in paths for path in _expand_pattern(pattern))
        if len(set(map(os.path.realpath, files[name]))) < len(files[name]):
            raise InputError(f"system {name} has the same file twice. Pass one file for each training seed.")
    if len(files) < 2:
        raise InputError(
            "pass a baseline and at least one other system, before any --ref or --metrics: "
            "divgen compare baseline=a.txt rrm=b.txt --ref ref.txt"
        )
    return files


def _parse_system(argument: str) -> tuple[str, list[str]]:
    """Split NAME=FILE,FILE into the name and the paths. A path alone is also its system's name."""
    if "=" not in argument or os.path.exists(argument):
        return argument, [argument]
    # Names and paths may both contain an equals sign: alpha=0.3=runs/lr=0.1/test.log
    candidates = [
        (argument[:index], _split_paths(argument[index + 1 :]))
        for index, character in enumerate(argument)
        if character == "="
    ]
    matches = (
        (name, paths) for name, paths in candidates if paths and os.path.exists(_expand_pattern(paths[0])[0])
    )
    name, paths = next(matches, candidates[0])
    # A directory after the first equals sign belongs to a mistyped path, not to the name.
    return candidates[0] if "/" in name.partition("=")[2] else (name, paths)


def _split_paths(paths: str) -> list[str]:
    return [paths] if os.path.exists(paths) else [path for path in paths.split(",") if path]


def _expand_pattern(pattern: str) -> list[str]:
    """Expand a glob pattern and ~, which the shell leaves as they are after NAME= or a comma."""
    path = os.path.expanduser(pattern)
    return [path] if os.path.exists(path) else sorted(glob.glob(path)) or [path]
