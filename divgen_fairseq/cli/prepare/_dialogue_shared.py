"""The flags and steps that `divgen prepare dialogue` and `divgen prepare personachat` share."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from divgen_fairseq.cli._arguments import parse_non_negative_int
from divgen_fairseq.cli.prepare._shared import (
    add_max_length_argument,
    add_out_argument,
    add_vocabulary_arguments,
    check_output_directory,
)
from divgen_fairseq.datasets.dialogue.readers.discovery import HELD_OUT, group_files_by_split
from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.datasets.layout import Manifest
from divgen_fairseq.datasets.preparation import (
    DEFAULT_VOCAB_SIZE,
    SplitInput,
    describe_filtering,
    describe_overlaps,
)
from divgen_fairseq.errors import InputError


def add_dialogue_arguments(parser: argparse.ArgumentParser, default_vocabulary: str) -> None:
    """Add the flags of a dialogue subcommand.

    Args:
        parser: The subcommand's parser.
        default_vocabulary: Describes the default vocabulary in the help text.
    """
    parser.add_argument("input", type=Path, nargs="+", metavar="INPUT", help="files, or a directory of files")
    add_out_argument(parser)
    split_group = parser.add_argument_group("splits")
    for flag, help_text in (
        ("--valid", "the official validation split"),
        ("--test", "the official test split"),
        ("--held-out", "dialogues to divide between valid and test, by default equally"),
    ):
        split_group.add_argument(flag, type=Path, nargs="+", action="extend", metavar="FILE", help=help_text)
    for split in ("valid", "test"):
        split_group.add_argument(
            f"--{split}-size",
            type=_parse_split_size,
            metavar="N",
            help=f"dialogues to sample for {split}, or a fraction such as 0.1 (default: 5%%, at most 2,000)",
        )
    split_group.add_argument(
        "--seed", type=parse_non_negative_int, default=1, help="random seed for sampling (default: 1)"
    )
    split_group.add_argument(
        "--keep-leaks", action="store_true", help="keep valid and test pairs that also occur in training"
    )

    subword_group = parser.add_argument_group("subwords", f"By default, {default_vocabulary}.")
    vocabulary_group = subword_group.add_mutually_exclusive_group()
    add_vocabulary_arguments(vocabulary_group, "learn at most N sentencepiece pieces")
    vocabulary_group.add_argument(
        "--pretrained", metavar="MODEL", help="use the tokenizer of this hub id or directory"
    )
    subword_group.add_argument("--lowercase", action="store_true", help="convert all text to lowercase")
    add_max_length_argument(subword_group, "turn")


def _parse_split_size(text: str) -> float:
    """Parse a dialogue count, a fraction below 1, or a percentage."""
    try:
        size = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        size = -1
    if not (0 <= size < 1 or (size >= 1 and text.isdecimal() and size < 2**31)):
        raise argparse.ArgumentTypeError(f"must be an integer or a fraction below 1, but is {text!r}")
    return size


def run_dialogue_preparation(
    args: argparse.Namespace,
    read_files: Callable[[list[Path]], Iterable[Dialogue]],
    distractor_count: int = 0,
    keep_complete_dialogues: bool = False,
) -> None:
    """Prepare a dialogue dataset and print its summary.

    Args:
        args: The values of the flags from `add_dialogue_arguments`.
        read_files: Yields the dialogues in one split's files.
        distractor_count: See `DialoguePreparationConfig`.
        keep_complete_dialogues: See `DialoguePreparationConfig`.
    """
    from divgen_fairseq.datasets.dialogue.preparation import DialoguePreparationConfig, prepare_dialogues

    check_output_directory(args.out)
    flag_values = {"valid": args.valid, "test": args.test, HELD_OUT: args.held_out}
    explicit_files = {split: paths for split, paths in flag_values.items() if paths}
    files_by_split = group_files_by_split(args.input, explicit_files, needs_training=not args.vocabulary_from)
    config = DialoguePreparationConfig(
        corpus=args.corpus,
        vocab_size=args.vocab_size or DEFAULT_VOCAB_SIZE,
        max_length=args.max_length,
        vocabulary_from=args.vocabulary_from,
        pretrained=args.pretrained,
        lowercase=args.lowercase,
        valid_size=args.valid_size,
        test_size=args.test_size,
        seed=args.seed,
        keep_leaks=args.keep_leaks,
        distractor_count=distractor_count,
        keep_complete_dialogues=keep_complete_dialogues,
    )
    held_out_paths = {path.resolve() for path in files_by_split.get(HELD_OUT, ())}
    inputs = {}
    for split, paths in files_by_split.items():
        display_name, dialogues = ", ".join(map(str, paths)), read_files(paths)
        if split != HELD_OUT and any(path.resolve() in held_out_paths for path in paths):
            dialogues = _select_training_dialogues(dialogues, display_name)
        inputs[split] = SplitInput(display_name, dialogues)
    _print_summary(args.out, prepare_dialogues(inputs, args.out, config))


def _select_training_dialogues(dialogues: Iterable[Dialogue], display_name: str) -> Iterator[Dialogue]:
    """Yield the train split of an input whose other splits are read as `--held-out`."""
    for dialogue in dialogues:
        if dialogue.split is None:
            raise InputError(
                f"{display_name} is also passed as --held-out, but defines no splits of its own."
            )
        if dialogue.split == "train":
            yield dialogue


def _print_summary(output_directory: Path, manifest: Manifest) -> None:
    for split, entry in manifest["splits"].items():
        sampling_note = " sampled at random" if entry["drawn"] else ""
        notes = [
            f"{split}: {entry['pairs']:,} pairs in {entry['dialogues']:,} dialogues{sampling_note}",
            *describe_overlaps(entry),
            *describe_filtering(entry, manifest["max_length"], keeps_empty=False),
        ]
        if entry["unknown"]:
            notes.append(f"{entry['unknown']:,} unknown subwords")
        if entry["with_persona"] or manifest["corpus"] == "personachat":
            notes.append(f"{entry['with_persona']:,} dialogues with the responder's persona")
        if manifest["candidates"][split] != "none":
            notes.append(f"candidates: {manifest['candidates'][split]}")
        print("; ".join(notes))
    print(f"dictionary: {manifest['dictionary_size']:,}")
    print(f"wrote {output_directory}; use it with --task divgen_dialogue")
