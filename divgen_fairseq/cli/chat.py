"""Chat with a dialogue checkpoint, at a terminal or through a pipe.

Each line gets a one-line response. An empty line starts a new dialogue, "your persona: SENTENCE" adds to the
model's persona, and __SILENCE__ lets the model speak first. Ctrl-D or Ctrl-C exits.

DATA, a prepared dialogue directory, is optional, because a checkpoint contains its vocabulary. The flags are
those of fairseq-interactive --task divgen_dialogue, such as --beam 4, --persona 'a|b' or --history-turns 2.
With --sampling, --beam defaults to 1, and --beam N prints the most probable of N samples.

example:
  divgen chat checkpoint_best.pt --sampling --sampling-topk 10 --repeat-control 1
"""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator

from divgen_fairseq.cli._arguments import (
    UNSUPPORTED_GENERATE_FLAGS,
    collect_generate_flags,
    list_flag_names,
    reject_flags,
)
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import STDIN, iter_lines

_PROMPT = "> "
_INSTRUCTIONS = "An empty line starts a new dialogue. Ctrl-D exits."
_REJECTED_FLAGS = {
    **UNSUPPORTED_GENERATE_FLAGS,
    "--input": "Redirect the file to standard input.",
    **dict.fromkeys(
        ("--buffer-size", "--batch-size", "--nbest", "--print-alignment", "--results-path"),
        "Remove it, or use fairseq-interactive.",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    # `run` extracts DATA: as an optional positional argument, it would consume the value in `--beam 4`.
    parser.usage = "%(prog)s [-h] CHECKPOINT [DATA] [FLAG ...]"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or several joined by colons")
    collect_generate_flags(parser)


def run(args: argparse.Namespace) -> None:
    """Load the checkpoint that `args` specifies, and print a response to each line of standard input."""
    flags = list(args.generate_flags)
    data = flags.pop(0) if flags and not flags[0].startswith("-") else None
    reject_flags(flags, _REJECTED_FLAGS)
    if "--sampling" in list_flag_names(flags):
        # With fairseq's default, each response would be the best of 5 samples. A later --beam overrides this.
        flags = ["--beam", "1", *flags]
    if data is not None and not os.path.isdir(data):
        raise InputError(f"DATA {data} is not a directory. Omit it to use the checkpoint's vocabulary.")

    from divgen_fairseq.adapters.chat_model import ChatModel

    # Importing fairseq sends every log record to standard output.
    logging.basicConfig(level=logging.WARNING, format="warning: %(message)s", stream=sys.stderr, force=True)
    model = ChatModel(args.checkpoint, data, flags)
    is_terminal = sys.stdin.isatty()
    try:
        for line in _iter_terminal_lines() if is_terminal else iter_lines(STDIN):
            if (response := model.generate_response(line)) is not None:
                print(response, flush=True)
    finally:
        if is_terminal:  # Ctrl-C and Ctrl-D leave the cursor after the prompt
            print(file=sys.stderr)


def _iter_terminal_lines() -> Iterator[str]:
    """Prompt for lines until Ctrl-D."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # an invalid byte should not end the dialogue
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    print(_INSTRUCTIONS, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input(_PROMPT)
            else:  # `input` would write the prompt into the redirected responses
                print(_PROMPT, end="", file=sys.stderr, flush=True)
                yield input()
