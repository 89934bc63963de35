"""Prepare IWSLT14 German-English as in the RRM paper.

Cleans, tokenizes, lowercases and splits the archive, learns joint BPE merges and binarizes.

examples:
  divgen prepare iwslt14 --out data-bin
  divgen prepare iwslt14 de-en.tgz --out data-bin
"""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path

from divgen_fairseq.cli._arguments import parse_positive_int
from divgen_fairseq.cli.prepare._shared import (
    add_out_argument,
    check_output_directory,
    print_translation_summary,
)
from divgen_fairseq.datasets.layout import DatasetLayout
from divgen_fairseq.datasets.preparation import SplitInput
from divgen_fairseq.datasets.translation import iwslt14
from divgen_fairseq.progress import log_stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    parser.add_argument(
        "archive",
        nargs="?",
        default=iwslt14.ARCHIVE_URL,
        metavar="ARCHIVE",
        help="de-en.tgz, as a path or a URL (default: %(default)s)",
    )
    add_out_argument(parser)
    parser.add_argument(
        "--vocab-size",
        type=parse_positive_int,
        default=iwslt14.BPE_MERGE_COUNT,
        metavar="N",
        help="number of BPE merges (default: the paper's %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    """Prepare the dataset that `args` describes, and print its summary.

    Args:
        args: The parsed arguments.
    """
    check_output_directory(args.out)
    with tempfile.TemporaryDirectory(prefix="divgen-") as temporary_directory:
        archive_path = Path(args.archive)
        if args.archive.lower().startswith(("http://", "https://")):
            log_stage(f"downloading {args.archive}")
            archive_path = Path(temporary_directory, "de-en.tgz")
            iwslt14.download_archive(args.archive, archive_path)
        iwslt14.extract_archive(archive_path, Path(temporary_directory), args.archive)
        log_stage("cleaning and tokenizing")
        pairs_by_split = iwslt14.read_splits(Path(temporary_directory))

    from divgen_fairseq.adapters.data.preparation import ParallelPreparationConfig, prepare_parallel

    inputs = {
        split: SplitInput(f"the {split} split of {args.archive}", pairs)
        for split, pairs in pairs_by_split.items()
    }
    config = ParallelPreparationConfig(corpus="iwslt14", subwords="bpe", vocab_size=args.vocab_size)
    manifest = prepare_parallel(inputs, DatasetLayout(args.out, *iwslt14.LANGUAGES), config)
    print_translation_summary(args.out, manifest)
    print(describe_pair_counts({split: entry["pairs"] for split, entry in manifest["splits"].items()}))


def describe_pair_counts(pair_counts: Mapping[str, int]) -> str:
    """Return a sentence that states whether the splits have the sizes reported in the literature.

    Args:
        pair_counts: The number of pairs in train, valid and test.
    """
    expected = " / ".join(f"{count:,}" for count in iwslt14.STANDARD_PAIR_COUNTS.values())
    if pair_counts == iwslt14.STANDARD_PAIR_COUNTS:
        return f"These are the standard counts, {expected}."
    return f"These are NOT the standard counts, {expected}: scores may not be comparable with published ones."
