"""Prepare PERSONA-CHAT, with personas and candidate responses.

Reads ParlAI's text format and the JSON formats of Hugging Face and XPersona. A file with train, valid or test
in its name belongs to that split, and a single file is split by dialogue. A response without candidates gets
distractors sampled from the responses of its split.

examples:
  divgen prepare personachat personachat_self_original.json --out data-bin
  divgen prepare personachat train.txt --held-out valid.txt --valid-size 200 --out data-bin
"""

import argparse
from itertools import chain

from divgen_fairseq.cli._arguments import parse_non_negative_int
from divgen_fairseq.cli.prepare._dialogue_shared import add_dialogue_arguments, run_dialogue_preparation
from divgen_fairseq.datasets.dialogue.readers.personachat import read_personachat
from divgen_fairseq.tokenization.pretrained import TRANSFERTRANSFO_BASE_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    add_dialogue_arguments(parser, f"the tokenizer of {TRANSFERTRANSFO_BASE_MODEL}")
    parser.add_argument(
        "--distractors",
        type=parse_non_negative_int,
        default=19,
        metavar="N",
        help="distractors to sample for a response that has no candidates (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    """Prepare the dataset that `args` describes, and print its summary.

    Args:
        args: The parsed arguments.
    """
    if not (args.pretrained or args.vocab_size or args.vocabulary_from):
        args.pretrained = TRANSFERTRANSFO_BASE_MODEL
    run_dialogue_preparation(
        args,
        lambda paths: chain.from_iterable(map(read_personachat, paths)),
        distractor_count=args.distractors,
        keep_complete_dialogues=True,
    )
