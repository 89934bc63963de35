"""Argument types and helpers that several subcommands share."""

import argparse
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from divgen_fairseq.errors import InputError

_MAX_INT32 = 2**31 - 1

# Maps each of fairseq's flags that the decoding subcommands set themselves, or would ignore, to the remedy.
UNSUPPORTED_GENERATE_FLAGS = {
    "--path": "Pass the checkpoint as the first argument.",
    **dict.fromkeys(
        (
            *("--task", "--prefix-size", "--lm-path", "--score-reference", "--constraints"),
            *("--model-overrides", "--bpe", "--tokenizer", "--replace-unk", "--num-shards", "--shard-id"),
            *("--checkpoint-suffix", "--checkpoint-shard-count"),
        ),
        "Remove it.",
    ),
}


def _parse_bounded_int(text: str, minimum: int) -> int:
    if not text.isdecimal() or not minimum <= int(text) <= _MAX_INT32:
        raise argparse.ArgumentTypeError(
            f"must be an integer from {minimum} to {_MAX_INT32}, but is {text!r}"
        )
    return int(text)


def parse_non_negative_int(text: str) -> int:
    """Parse a 32-bit integer of at least 0, as an argparse `type`.

    Args:
        text: The value of a flag.
    """
    return _parse_bounded_int(text, minimum=0)


def parse_positive_int(text: str) -> int:
    """Parse a 32-bit integer of at least 1, as an argparse `type`.

    Args:
        text: The value of a flag.
    """
    return _parse_bounded_int(text, minimum=1)


def parse_positive_float(text: str) -> float:
    """Parse a flag's value as a finite number greater than 0.

    Args:
        text: The value on the command line.
    """
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number greater than 0, but is {text!r}")


def add_overwrite_argument(parser: argparse._ActionsContainer) -> None:
    """Add `--overwrite`, whose value goes to `check_output_file`.

    Args:
        parser: The parser or argument group of a command that writes a file.
    """
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the output file even if it is an input or this command did not write it",
    )


def collect_generate_flags(parser: argparse.ArgumentParser) -> None:
    """Store unknown arguments in `generate_flags`, for fairseq's parser, instead of rejecting them.

    Args:
        parser: The parser of a subcommand.
    """
    parse_known_args = parser.parse_known_args

    def parse_all_args(*args: Any) -> tuple[argparse.Namespace, list[str]]:
        namespace, unknown_arguments = parse_known_args(*args)
        namespace.generate_flags = unknown_arguments
        return namespace, []

    # An abbreviation of this command's flags could be a flag of fairseq.
    vars(parser).update(parse_known_args=parse_all_args, allow_abbrev=False)


def list_flag_names(arguments: Sequence[str]) -> list[str]:
    """Return the names of the long flags in a command line.

    Args:
        arguments: Flags and values, as `--name value` or `--name=value`.
    """
    return [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]


def reject_flags(arguments: Sequence[str], remedies: Mapping[str, str]) -> None:
    """Raise `InputError` for the first unsupported flag.

    Args:
        arguments: Flags and values, as `--name value` or `--name=value`.
        remedies: Maps each unsupported flag to the sentence that says what to do instead.
    """
    for name in list_flag_names(arguments):
        if name in remedies:
            raise InputError(f"{name} is not supported. {remedies[name]}")


def add_subcommand(
    subparsers: argparse._SubParsersAction, name: str, module: ModuleType
) -> argparse.ArgumentParser:
    """Add a module as a subcommand, and return its parser.

    Args:
        subparsers: The result of the parent parser's `add_subparsers`.
        name: The subcommand's name.
        module: Its docstring is the help text, and its `add_arguments` defines the flags.
    """
    description = (module.__doc__ or "").strip()
    subparser = subparsers.add_parser(
        name,
        help=description.partition("\n")[0],
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(subparser)
    return subparser
