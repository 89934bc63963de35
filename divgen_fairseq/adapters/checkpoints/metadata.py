"""The metadata that the plugin stores in a checkpoint: a format version and dictionary fingerprints."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import (
    ANY_DICTIONARY_VARIABLE,
    compute_fingerprint,
    matches_fingerprint,
)

FORMAT_VERSION = 1  # of the plugin's parameter names, config fields and task state
VERSION_KEY = "divgen_format_version"  # in `extra_state`
# At the top level of an average. It has a separate version, because the inputs may have none.
AVERAGE_KEY = "divgen_average"
# In `extra_state`: {"source" | "target": SHA-256 of the UTF-8 symbols in index order, one per line}.
FINGERPRINTS_KEY = "divgen_dictionaries"


def check_version(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Raise `InputError` if a checkpoint has an unsupported format version.

    Args:
        checkpoint: The contents of the file. One written without the plugin counts as version 1.
        path: The file's name, for the error message.
    """
    for section, key in (("extra_state", VERSION_KEY), (AVERAGE_KEY, "format_version")):
        version = (checkpoint.get(section) or {}).get(key, 1)
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade divgen_fairseq."
            )


def _iter_dictionary_symbols(task: Any) -> Iterator[tuple[str, Sequence[str]]]:
    for side in ("source", "target"):
        try:
            symbols = getattr(task, f"{side}_dictionary").symbols
        except (AttributeError, NotImplementedError):  # the task has no such dictionary
            continue
        yield side, symbols


def compute_task_fingerprints(task: Any) -> dict[str, str]:
    """Return the fingerprints of a task's dictionaries, keyed by "source" and "target".

    Args:
        task: Any fairseq task.
    """
    return {side: compute_fingerprint(symbols) for side, symbols in _iter_dictionary_symbols(task)}


def get_stored_fingerprints(checkpoint: dict[str, Any]) -> dict[str, str]:
    """Return the dictionary fingerprints in a checkpoint, or none if it was written without the plugin.

    Args:
        checkpoint: The contents of the file.
    """
    return (checkpoint.get("extra_state") or {}).get(FINGERPRINTS_KEY, {})


def check_dictionaries(path: str, fingerprints: dict[str, str], task: Any) -> None:
    """Reject dictionaries that differ from a checkpoint's. At equal size, nothing else detects the mismatch.

    Args:
        path: The checkpoint's name, for the error message.
        fingerprints: The result of `get_stored_fingerprints`.
        task: The fairseq task whose dictionaries the model will use.
    """
    if not fingerprints:
        return
    for side, symbols in _iter_dictionary_symbols(task):
        if side in fingerprints and not matches_fingerprint(symbols, fingerprints[side]):
            difference = f"its {side} dictionary has different symbols or a different order"
            raise InputError(
                f"{format_dictionary_mismatch(path, difference)} "
                f"If that is intended, set {ANY_DICTIONARY_VARIABLE}=1."
            )


def format_dictionary_mismatch(path: str, difference: str) -> str:
    """Return the error message for data whose dictionaries are not a checkpoint's.

    Args:
        path: The checkpoint's name.
        difference: A clause that describes the mismatch.
    """
    return (
        f"{path} was trained with other dictionaries than those of this data: {difference}. Binarize the "
        "data with the model's dictionaries (fairseq-preprocess --srcdict FILE --tgtdict FILE, or divgen "
        "prepare --vocabulary-from DIR)."
    )
