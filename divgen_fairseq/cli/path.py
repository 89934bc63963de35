"""Print the directory to pass to fairseq's --user-dir.

example:
  fairseq-train data-bin --user-dir "$(divgen path)" --criterion itf_cross_entropy ...
"""

import argparse
import importlib.util
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("fairseq") is None:  # the shell would print only "command not found"
        print("divgen path: note: this Python has no fairseq. See docs/install.md.", file=sys.stderr)
    print(Path(__file__).absolute().parents[1])
