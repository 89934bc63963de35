"""Prepare any parallel text with sentencepiece or BPE.

INPUT contains train.LANG, valid.LANG and optionally test.LANG for both languages, plain or gzipped.
The languages share one subword model and one dictionary.

example:
  divgen prepare parallel corpus/ --src de --tgt en --vocab-size 8000 --out data-bin
"""

import argparse
import re
from pathlib import Path

from divgen_fairseq.cli.prepare._shared import (
    add_max_length_argument,
    add_out_argument,
    add_vocabulary_arguments,
    check_output_directory,
    print_translation_summary,
)
from divgen_fairseq.datasets.layout import DatasetLayout
from divgen_fairseq.datasets.preparation import DEFAULT_VOCAB_SIZE, SPLITS, SplitInput
from divgen_fairseq.datasets.translation.parallel import find_language_file, iter_pairs, normalize_pairs
from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.subwords import SUBWORD_MODELS

_DEFAULT_SUBWORDS = "sentencepiece"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    parser.add_argument("input", type=Path, metavar="INPUT", help="the directory of text files")
    for flag, side in (("--src", "source"), ("--tgt", "target")):
        parser.add_argument(
            flag, type=_parse_language, required=True, metavar="LANG", help=f"suffix of the {side} files"
        )
    add_out_argument(parser)
    for split in SPLITS:
        parser.add_argument(f"--{split}", metavar="NAME", help=f"read INPUT/NAME.LANG for {split}.LANG")
    parser.add_argument(
        "--subwords",
        choices=SUBWORD_MODELS,
        help=f"bpe expects tokenized text (default: {_DEFAULT_SUBWORDS})",
    )
    add_vocabulary_arguments(
        parser, f"maximum number of sentencepiece pieces or BPE merges (default: {DEFAULT_VOCAB_SIZE})"
    )
    add_max_length_argument(parser, "sentence")


def run(args: argparse.Namespace) -> None:
    """Prepare the dataset that `args` describes, and print its summary.

    Args:
        args: The parsed arguments.
    """
    if args.src.lower() == args.tgt.lower():
        raise InputError(f"--src and --tgt must differ, but both are {args.src}.")
    if args.vocabulary_from and (args.subwords or args.vocab_size):
        raise InputError("--vocabulary-from copies a vocabulary. Remove --subwords and --vocab-size.")
    check_output_directory(args.out)
    paths_by_split = {split: paths for split in SPLITS if (paths := _find_split_files(args, split))}

    from divgen_fairseq.adapters.data.preparation import ParallelPreparationConfig, prepare_parallel

    inputs = {
        split: SplitInput(
            f"{source_path} and {target_path.name}", normalize_pairs(iter_pairs(source_path, target_path))
        )
        for split, (source_path, target_path) in paths_by_split.items()
    }
    config = ParallelPreparationConfig(
        corpus="parallel",
        subwords=args.subwords or _DEFAULT_SUBWORDS,
        vocab_size=args.vocab_size or DEFAULT_VOCAB_SIZE,
        max_length=args.max_length,
        vocabulary_from=args.vocabulary_from,
    )
    manifest = prepare_parallel(inputs, DatasetLayout(args.out, args.src, args.tgt), config)
    print_translation_summary(args.out, manifest)


def _parse_language(text: str) -> str:
    # fairseq infers the languages by splitting "train.SRC-TGT.SRC.bin" at dots and hyphens.
    if not re.fullmatch(r"\w+", text):
        raise argparse.ArgumentTypeError(
            f"must be letters, digits and _ only, such as zh_CN, but is {text!r}"
        )
    return text


def _find_split_files(args: argparse.Namespace, split: str) -> tuple[Path, Path] | None:
    """Return the source and target files of `split`, or None if it is optional and absent."""
    if not args.input.is_dir():
        raise InputError(f"{args.input} is not a directory. Pass the one that contains train.{args.src}.")
    explicit_name = getattr(args, split)
    prefix = args.input / (explicit_name or split)
    source_path, target_path = find_language_file(prefix, args.src), find_language_file(prefix, args.tgt)
    if source_path and target_path:
        return source_path, target_path
    is_optional = split == "test" or args.vocabulary_from
    if is_optional and not (explicit_name or source_path or target_path):
        return None
    raise InputError(
        f"{prefix}.{args.tgt if source_path else args.src} is missing, with or without .gz. "
        f"Check --src and --tgt, or pass the files' base name with --{split} NAME."
    )
