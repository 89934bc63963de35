"""Loads checkpoints with torch's restricted unpickler, and saves them atomically."""

import os
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from divgen_fairseq.adapters.checkpoints.legacy import drop_legacy_parameters, migrate_checkpoint
from divgen_fairseq.adapters.checkpoints.metadata import check_version
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import atomic_write
from divgen_fairseq_compat.serialization import load_weights_only


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Load a fairseq checkpoint on the CPU, with its weights under the current parameter names.

    Args:
        path: The checkpoint file.

    Raises:
        InputError: The file is unreadable, corrupt, unsafe to unpickle or of a newer format.
    """
    try:
        with open(path, "rb") as file:
            checkpoint = _unpickle_checkpoint(file, path)
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}. Check the path.") from error
    if not (
        isinstance(checkpoint, dict)
        and isinstance(checkpoint.get("model"), dict)
        and (checkpoint.get("cfg") or checkpoint.get("args"))
    ):
        raise InputError(
            f"{path} is not a fairseq checkpoint: it has no model weights or no config. "
            "Use a file that fairseq-train wrote."
        )
    postprocess_checkpoint(checkpoint, path)
    migrate_checkpoint(checkpoint, path)
    return checkpoint


def postprocess_checkpoint(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Run the steps that follow unpickling, in both `load_checkpoint` and fairseq's patched loader.

    `migrate_checkpoint` is separate, because in fairseq's loader it must precede fairseq's upgrade.

    Args:
        checkpoint: The contents of the file. Modified in place.
        path: The file or URL that it was loaded from.
    """
    if os.path.isfile(path):
        _verify_checksums(path)
    check_version(checkpoint, path)
    drop_legacy_parameters(checkpoint)


def _verify_checksums(path: str | os.PathLike[str]) -> None:
    """Verify the CRC of each tensor, which torch stores but does not check when loading."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":  # torch's pre-1.6 format
            return
        try:
            with zipfile.ZipFile(file) as archive:
                corrupt_member = archive.testzip()
                if not (
                    corrupt_member and archive.getinfo(corrupt_member).CRC
                ):  # 0 when saved without checksums
                    return
        except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
            pass
    raise InputError(
        f"{path} is corrupt: a checksum does not match. Copy it again, or use another checkpoint."
    )


def _unpickle_checkpoint(file: Any, path: str | os.PathLike[str]) -> Any:
    try:
        return load_weights_only(file)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt file can raise any exception
        match = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL ([\w.]+) ", str(error))
        if match:
            raise InputError(
                f"{path} contains a Python object ({match[1]}) that could run code, so it was not opened. "
                "Ask its author for a checkpoint with only weights and config."
            ) from None
        raise InputError(
            f"{path} is truncated, corrupt or not a checkpoint ({os.path.getsize(path):,} bytes). "
            "Copy it again, or use an earlier checkpoint."
        ) from error


def save_checkpoint(checkpoint: dict[str, Any], output_path: Path) -> None:
    """Write a checkpoint atomically.

    Args:
        checkpoint: The contents to save.
        output_path: The file to create or replace.
    """
    with atomic_write(output_path) as temporary_path:
        write_checkpoint(checkpoint, temporary_path)


def write_checkpoint(checkpoint: Any, path: Path) -> None:
    """Call `torch.save`, and raise the `OSError` of a failed write instead of torch's `RuntimeError`.

    Args:
        checkpoint: The contents to save.
        path: The file to write, not atomically.
    """
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
