"""The `divgen` command.

Each module here whose name has no leading underscore is a subcommand. Its docstring is its help, and it
defines `add_arguments(parser)` and `run(args)`. `divgen --help` imports them all, so they import numpy,
torch and the like inside `run`.
"""

import argparse
import atexit
import gc
import importlib
import io
import pkgutil
import signal
import sys
from collections.abc import Sequence

from divgen_fairseq.cli._arguments import add_subcommand
from divgen_fairseq.errors import InputError, discard_broken_stdout, format_os_error

DESCRIPTION = "Measure and reduce repetition in the output of sequence-to-sequence models."
_OUT_OF_MEMORY_MESSAGE = "out of memory. Raise the process's memory limit, or pass a smaller input."


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """Build the argument parser.

    Args:
        command: The only subcommand to import. If it is not a subcommand's name, all are imported.
    """
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="divgen", description=DESCRIPTION)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in [command] if command in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        add_subcommand(subparsers, name, module).set_defaults(run=module.run)
    return parser


def _configure_process() -> None:
    # SIGTERM, from `kill` or a scheduler's time limit, then removes temporary files as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # Garbage collection of torch's objects, during import and at exit, takes 30% of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status.

    Args:
        argv: The arguments after the program name. Defaults to those of the process.
    """
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output quotes the user's text, which an ASCII locale could not print.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    args = build_parser(arguments[0]).parse_args(arguments)
    if argv is None:  # a library call must not change the caller's process
        _configure_process()
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        discard_broken_stdout()
        return 141
    except KeyboardInterrupt:
        return 130
    except MemoryError as error:
        error.__traceback__ = None  # releases the frames that reference the data
        print(f"divgen {args.command}: error: {_OUT_OF_MEMORY_MESSAGE}", file=sys.stderr)
        return 1
    except (InputError, OSError) as error:
        discard_broken_stdout()
        message = format_os_error(error) if isinstance(error, OSError) else error
        print(f"divgen {args.command}: error: {message}", file=sys.stderr)
        return 1
    return 0
