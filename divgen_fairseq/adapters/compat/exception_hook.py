"""Prints an error in the user's input as one line. Upstream prints a traceback for every error."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf.errors import OmegaConfBaseException
from torch.multiprocessing import ProcessRaisedException

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.errors import DISK_FULL_ERRNOS, InputError, discard_broken_stdout, format_os_error

# From the prefix of a fairseq error message to its replacement.
_REPLACEMENT_MESSAGES = {
    "Could not infer language pair": (
        "the data directory has no binarized files: check the path, or pass --source-lang and --target-lang. "
        "Dialogue data requires --task divgen_dialogue."
    ),
    "Index file doesn't match expected format": (
        "an .idx file is corrupt, or is not in the format that --dataset-impl names. Remove that flag, or "
        "binarize the data again."
    ),
    "The dataset is empty. This could indicate": (
        "every sentence of a split exceeds the maximum length. Raise --max-source-positions and "
        "--max-target-positions, or split the text into sentences."
    ),
    "Sentences lengths should not exceed max_tokens": (
        "a sentence has more tokens than the limit for a batch. Raise --max-tokens or --max-tokens-valid."
    ),
    "Source and target must contain the same number": (
        "the two languages of a split have different numbers of sentences. Binarize the data again."
    ),
}


def _list_traceback_packages(error: BaseException) -> list[str]:
    """Return the top-level package of each traceback frame, innermost last."""
    modules = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Under `python -m`, a module's name is "__main__".
    return [(module.get("__package__") or module.get("__name__", "")).partition(".")[0] for module in modules]


def _is_raised_by_fairseq(error: BaseException) -> bool:
    return _list_traceback_packages(error)[-1:] in (["fairseq"], ["fairseq_cli"])


def _is_raised_in_command(error: BaseException) -> bool:
    return "fairseq_cli" in _list_traceback_packages(error)


def _iter_class_names(base_class: type[InputError]) -> Iterator[str]:
    """Yield the names of `base_class` and all its subclasses, as a traceback prints them."""
    yield f"{base_class.__module__}.{base_class.__qualname__}"
    for subclass in base_class.__subclasses__():
        yield from _iter_class_names(subclass)


def _format_short_message(error: BaseException, under_hydra: bool) -> str | None:
    """Return a one-line message, or `None` if `error` should keep its traceback."""
    # A spawned rank or a data loader worker passes an error on as the text of its traceback.
    class_names = "|".join(map(re.escape, _iter_class_names(InputError)))
    *worker_traceback, message = re.split(f"\n(?:{class_names}): ", str(error))
    if isinstance(error, InputError) or (worker_traceback and isinstance(error, ProcessRaisedException)):
        return message.strip()
    if isinstance(error, FileNotFoundError) and not error.filename and _is_raised_by_fairseq(error):
        return f"{message}. Check the path and the names of the splits and languages."
    if (
        isinstance(error, OSError)
        and (error.filename or error.errno in DISK_FULL_ERRNOS)
        and _is_raised_in_command(error)
    ):
        return format_os_error(error)
    if isinstance(error, AssertionError) and message.startswith("--") and _is_raised_by_fairseq(error):
        return message  # fairseq rejects a combination of flags with an assertion
    for prefix, replacement in _REPLACEMENT_MESSAGES.items():
        if message.startswith(prefix):
            return replacement
    if under_hydra and isinstance(error, OmegaConfBaseException):
        return f"check the config key {error.full_key}: " + message.partition("\n")[0]
    return None


def _print_exception(
    excepthook: Any,
    error_type: type[BaseException],
    error: BaseException,
    error_traceback: TracebackType | None,
    *,
    under_hydra: bool,
) -> None:
    if isinstance(error, KeyboardInterrupt | BrokenPipeError) and _is_raised_in_command(error):
        discard_broken_stdout()
    elif message := _format_short_message(error, under_hydra):
        discard_broken_stdout()
        print(f"error: {message}", file=sys.stderr)
    else:
        excepthook(error_type, error, error_traceback)


def _raise_disk_full_error(handle_error: Any, handler: logging.Handler, record: logging.LogRecord) -> None:
    """Stop on a full disk. fairseq logs its results, and `logging` would print a traceback for each one."""
    error = sys.exc_info()[1]
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        raise error
    handle_error(handler, record)


def install_patches() -> None:
    if "fairseq_cli" in sys.modules:
        wrap_attribute(logging.Handler, "handleError", _raise_disk_full_error)
    under_hydra = HydraConfig.initialized()  # true while Hydra loads the plugin, but no longer at exit
    if under_hydra:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then re-raises errors instead of printing them
    wrap_attribute(sys, "excepthook", partial(_print_exception, under_hydra=under_hydra))
