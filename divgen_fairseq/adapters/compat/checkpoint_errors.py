"""One-line errors for a checkpoint that does not match the data or the flags.

Upstream prints a traceback and a page of tensor shapes. The patches in `checkpoints` call this module.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from divgen_fairseq.adapters.checkpoints.metadata import format_dictionary_mismatch, get_stored_fingerprints
from divgen_fairseq.errors import InputError

# Patterns in the message of torch's `load_state_dict`.
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?\[([\d, ]*)\].*?\[([\d, ]*)\]")
_KEY_MISMATCH = re.compile(r'(Missing|Unexpected) key\(s\) in state_dict: "([^"]+)"')
_SAME_FLAGS_HINT = "Use the --arch and sizes that it was trained with."


class LoadedCheckpoint(NamedTuple):
    """The path of a checkpoint that fairseq opened, and the dictionary fingerprints stored in it."""

    path: str
    fingerprints: dict[str, str]


# fairseq's loaders do not return the checkpoints that they open, so each one is recorded here.
_loaded_checkpoints: ContextVar[list[LoadedCheckpoint] | None] = ContextVar("loaded", default=None)


def record_loaded_checkpoint(checkpoint: dict[str, Any], path: str) -> None:
    """Add a checkpoint to the list of the enclosing `translate_load_errors` block, if there is one.

    Args:
        checkpoint: The contents of the file.
        path: The path of the file.
    """
    if (loaded_checkpoints := _loaded_checkpoints.get()) is not None:
        loaded_checkpoints.append(LoadedCheckpoint(path, get_stored_fingerprints(checkpoint)))


@contextlib.contextmanager
def translate_load_errors() -> Iterator[list[LoadedCheckpoint]]:
    """Convert the known loading errors of fairseq and torch to `InputError`.

    Yields:
        A list that receives the checkpoints opened inside the block, in order.
    """
    loaded_checkpoints: list[LoadedCheckpoint] = []
    token = _loaded_checkpoints.set(loaded_checkpoints)
    try:
        yield loaded_checkpoints
    except InputError:
        raise
    except Exception as error:
        # Only rank 0 opens the file; the other ranks receive its contents by broadcast.
        path = loaded_checkpoints[-1].path if loaded_checkpoints else "the checkpoint"
        if (message := _format_load_error(path, error)) is None:
            raise
        raise InputError(message) from error
    finally:
        _loaded_checkpoints.reset(token)


def _format_load_error(path: str, error: BaseException) -> str | None:
    """Return the replacement for the message of `error`, or `None` if the error is not a known one."""
    if str(error).startswith("Cannot load model parameters") and error.__context__:
        error = error.__context__  # the trainer replaces every exception with that message
    message = str(error)
    if isinstance(error, InputError):
        return message
    if message.startswith("Error(s) in loading state_dict"):
        return _format_state_dict_error(path, message)
    if match := re.match(r"(Criterion|Optimizer) does not match;.* (\w+) vs (\w+)", message):
        return (
            f"cannot resume {path}: its --{match[1].lower()} was {match[2]}, not {match[3]}. "
            "To start from its weights, pass it to --finetune-from-model with a new --save-dir."
        )
    if re.match(r"Model file not found: |--finetune-from-model .* does not exist", message):
        return f"{message}. Check the path."
    if isinstance(error, FileNotFoundError) and error.filename and _loaded_checkpoints.get():
        return (
            f"cannot use {path} without {error.filename}, which does not exist. If the data has moved, "
            "pass its new directory, or copy its dict.*.txt files to the checkpoint's directory."
        )
    if message.startswith("Could not infer language pair"):
        return f"{path} stores no language pair. Pass source_lang and target_lang, or binarized data."
    return None


def _format_state_dict_error(path: str, message: str) -> str:
    """Describe the first mismatch in the `message` of `load_state_dict`."""
    if match := _SIZE_MISMATCH.search(message):
        name, stored_shape, model_shape = match.groups()
        stored_size, *stored_other_sizes = stored_shape.split(",")
        model_size, *model_other_sizes = model_shape.split(",")
        if name.endswith("embed_tokens.weight") and stored_other_sizes == model_other_sizes:
            difference = f"{name} has {stored_size} symbols, and the data's dictionary {model_size}"
            return format_dictionary_mismatch(path, difference)
        difference = f"its {name} is [{stored_shape}], not [{model_shape}]"
    elif match := _KEY_MISMATCH.search(message):
        difference = f"it is missing {match[2]}" if match[1] == "Missing" else f"the model has no {match[2]}"
    else:
        return f"{path} does not match the model. {_SAME_FLAGS_HINT}"
    return f"{path} does not match the model: {difference}. {_SAME_FLAGS_HINT}"
