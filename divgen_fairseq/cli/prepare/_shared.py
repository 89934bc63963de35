"""The flags, output check and summary that the `divgen prepare` subcommands share."""

import argparse
from pathlib import Path

from divgen_fairseq.cli._arguments import parse_positive_int
from divgen_fairseq.datasets.layout import Manifest
from divgen_fairseq.datasets.preparation import DEFAULT_MAX_LENGTH, describe_filtering, describe_overlaps
from divgen_fairseq.errors import InputError


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--out` to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")


def add_vocabulary_arguments(group: argparse._ActionsContainer, vocab_size_help: str) -> None:
    """Add `--vocab-size` and `--vocabulary-from`.

    Args:
        group: A parser or argument group.
        vocab_size_help: The help text of `--vocab-size`.
    """
    group.add_argument("--vocab-size", type=parse_positive_int, metavar="N", help=vocab_size_help)
    group.add_argument(
        "--vocabulary-from",
        type=Path,
        metavar="DIR",
        help="copy this dataset's subword model and dictionaries, to fine-tune or test a model trained on it",
    )


def add_max_length_argument(group: argparse._ActionsContainer, unit: str) -> None:
    """Add `--max-length`.

    Args:
        group: A parser or argument group.
        unit: What the limit applies to, for the help text: sentence or turn.
    """
    group.add_argument(
        "--max-length",
        type=parse_positive_int,
        default=DEFAULT_MAX_LENGTH,
        metavar="N",
        help=f"maximum number of subwords in a {unit}, including EOS (default: %(default)s)",
    )


def check_output_directory(output_directory: Path) -> None:
    """Reject an existing dataset: checkpoints that were trained on it depend on its dictionary.

    Args:
        output_directory: The value of `--out`, which must be new or empty.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(
            f"--out {output_directory} already exists and is not an empty directory. Remove it, or pass "
            "another path."
        )


def print_translation_summary(output_directory: Path, manifest: Manifest) -> None:
    """Print the counts of a translation dataset.

    Args:
        output_directory: The value of `--out`.
        manifest: The result of `prepare_parallel`.
    """
    for split, entry in manifest["splits"].items():
        token_count, unknown_count = sum(entry["tokens"].values()), sum(entry["unknown"].values())
        notes = [
            f"{split}: {entry['pairs']:,} pairs, {token_count:,} subwords, {unknown_count:,} unknown",
            *describe_filtering(entry, manifest["max_length"], keeps_empty=split != "train"),
            *describe_overlaps(entry),
        ]
        print("; ".join(notes))
    sizes = ", ".join(f"{language} {size:,}" for language, size in manifest["dictionary_sizes"].items())
    print(f"dictionary: {sizes}")
    print(f"wrote {output_directory}; decode with --post-process {manifest['subwords']['post_process']}")
