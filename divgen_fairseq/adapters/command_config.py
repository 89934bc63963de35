"""fairseq's command-line parsing, for `divgen` commands that accept its flags."""

import argparse
from collections.abc import Sequence
from typing import Any

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from divgen_fairseq.errors import InputError


def parse_fairseq_config(parser: argparse.ArgumentParser, arguments: Sequence[str], command: str) -> Any:
    """Return the config that a fairseq command would build, or raise `InputError`.

    Args:
        parser: The parser of that fairseq command.
        arguments: Its command line.
        command: The `divgen` subcommand, for the error message.
    """
    parser.exit_on_error = False  # or it prints hundreds of lines of usage
    try:
        return convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, list(arguments)))
    except argparse.ArgumentError as error:
        raise InputError(f"{error}. See divgen {command} --help.") from error
