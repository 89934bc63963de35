"""Prepare dialogues as context-response pairs with their history.

Reads these formats, optionally gzipped: one dialogue per line with __eou__ after each turn; a file of
contexts and a file of responses; CSV and TSV tables; and JSON or JSON Lines of turns, messages or
context-response records. A file with train, valid (or dev) or test in its name belongs to that split. Without
a valid split, dialogues are sampled for valid and test. Their pairs that also occur in training are removed.

examples:
  divgen prepare dialogue dailydialog/ --out data-bin
  divgen prepare dialogue chats.jsonl --out data-bin
  divgen prepare dialogue faq.csv --context-column Frage --response-column Antwort --out data-bin
  divgen prepare dialogue tweets.txt replies.txt --valid-size 5000 --test-size 5000 --out data-bin
"""

import argparse
from functools import partial

from divgen_fairseq.cli.prepare._dialogue_shared import add_dialogue_arguments, run_dialogue_preparation
from divgen_fairseq.datasets.dialogue.readers.discovery import FORMATS, read_dialogues
from divgen_fairseq.datasets.dialogue.readers.tables import Columns
from divgen_fairseq.datasets.preparation import DEFAULT_VOCAB_SIZE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    add_dialogue_arguments(parser, f"sentencepiece learns {DEFAULT_VOCAB_SIZE:,} pieces")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="the input format; required for a table without a header (default: detected)",
    )
    for side in Columns._fields:
        parser.add_argument(
            f"--{side}-column",
            default="",
            metavar="COLUMN",
            help=f"the name, or the number from 1, of the {side} column of a table or of JSON records",
        )


def run(args: argparse.Namespace) -> None:
    """Prepare the dataset that `args` describes, and print its summary.

    Args:
        args: The parsed arguments.
    """
    columns = Columns(args.context_column, args.response_column)
    run_dialogue_preparation(args, partial(read_dialogues, explicit_format=args.format, columns=columns))
