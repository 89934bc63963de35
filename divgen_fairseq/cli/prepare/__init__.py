"""Convert a corpus to a dataset for fairseq.

examples:
  divgen prepare parallel corpus/ --src de --tgt en --out data-bin
  divgen prepare iwslt14 --out data-bin
  divgen prepare dialogue chats.jsonl --out data-bin
  divgen prepare personachat personachat_self_original.json --out data-bin
"""

import argparse

from divgen_fairseq.cli._arguments import add_subcommand
from divgen_fairseq.cli.prepare import dialogue, iwslt14, parallel, personachat

_SUBCOMMANDS = {"parallel": parallel, "iwslt14": iwslt14, "dialogue": dialogue, "personachat": personachat}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`.

    Args:
        parser: The subcommand's parser.
    """
    subparsers = parser.add_subparsers(dest="corpus", metavar="CORPUS", required=True)
    for name, module in _SUBCOMMANDS.items():
        add_subcommand(subparsers, name, module)


def run(args: argparse.Namespace) -> None:
    """Run the subcommand that `args.corpus` names.

    Args:
        args: The parsed arguments.
    """
    _SUBCOMMANDS[args.corpus].run(args)
