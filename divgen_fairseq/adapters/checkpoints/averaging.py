"""Averages the weights of several checkpoints, with one checkpoint in memory at a time."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint, save_checkpoint
from divgen_fairseq.adapters.checkpoints.metadata import AVERAGE_KEY, FORMAT_VERSION, get_stored_fingerprints
from divgen_fairseq.errors import InputError

_SAME_RUN_HINT = "Pass checkpoints of one training run."


def average_checkpoints(paths: Sequence[Path], output_path: Path) -> None:
    """Write the mean weights with the last checkpoint's config, and without its optimizer state.

    Args:
        paths: Distinct checkpoints with the same architecture and dictionaries.
        output_path: The file to write.
    """
    totals: dict[str, torch.Tensor] = {}
    paths_by_digest: dict[bytes, Path] = {}
    checkpoint: dict[str, Any] = {}
    layout: dict[str, str] = {}
    first_fingerprints: dict[str, tuple[str, Path]] = {}
    for path in paths:
        checkpoint.clear()  # frees the previous weights before loading
        checkpoint = load_checkpoint(path)
        layout = layout or _describe_layout(checkpoint)
        _check_layout(_describe_layout(checkpoint), path, layout, paths[0])
        for side, fingerprint in get_stored_fingerprints(checkpoint).items():
            expected_fingerprint, reference_path = first_fingerprints.setdefault(side, (fingerprint, path))
            if fingerprint != expected_fingerprint:
                raise InputError(
                    f"{path} has a different {side} dictionary than {reference_path}. {_SAME_RUN_HINT}"
                )
        digest = _add_weights(checkpoint["model"], totals, path)
        if digest in paths_by_digest:
            raise InputError(f"{path} has the same weights as {paths_by_digest[digest]}. Remove one of them.")
        paths_by_digest[digest] = path

    _replace_with_means(checkpoint["model"], totals, len(paths))
    checkpoint.pop("last_optimizer_state", None)
    (checkpoint.get("extra_state") or {}).pop("ema", None)
    checkpoint[AVERAGE_KEY] = {"format_version": FORMAT_VERSION, "inputs": [path.name for path in paths]}
    save_checkpoint(checkpoint, output_path)


def is_averaged_checkpoint(path: Path) -> bool:
    """Return whether `average_checkpoints` wrote a file.

    Args:
        path: An existing file of any type.
    """
    try:
        return AVERAGE_KEY in load_checkpoint(path)
    except InputError:
        return False


def read_update_count(path: Path) -> int:
    """Return the number of updates after which a checkpoint was saved, or 0 if it records none.

    Args:
        path: A checkpoint.
    """
    return (load_checkpoint(path).get("optimizer_history") or [{}])[-1].get("num_updates", 0)


def _describe_layout(checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """Return the architecture and parameter shapes, which must match, as text for error messages."""
    model_config = checkpoint["cfg"]["model"] if checkpoint.get("cfg") else checkpoint["args"]
    model_config = model_config if isinstance(model_config, Mapping) else vars(model_config)
    shapes = {
        name: f"of shape {tuple(getattr(value, 'shape', ()))}" for name, value in checkpoint["model"].items()
    }
    return {"the architecture": str(model_config.get("arch") or model_config.get("_name")), **shapes}


def _check_layout(layout: dict[str, str], path: Path, expected: dict[str, str], first_path: Path) -> None:
    for name in expected | layout:
        if layout.get(name) != expected.get(name):
            raise InputError(
                f"{path} does not match {first_path}: {name} is {layout.get(name, 'missing')} in one and "
                f"{expected.get(name, 'missing')} in the other. {_SAME_RUN_HINT}"
            )


def _add_weights(model: Mapping[str, Any], totals: dict[str, torch.Tensor], path: Path) -> bytes:
    """Add to `totals` in double precision, and return a hash of the weights."""
    digest = hashlib.sha256()
    for name, value in model.items():
        # fairseq's `_float_tensor` only marks a dtype, and is uninitialized.
        if not (torch.is_tensor(value) and value.is_floating_point()) or name.endswith("._float_tensor"):
            continue
        if not value.isfinite().all():
            raise InputError(f"{path}: {name} contains NaN or infinity, so training diverged. Remove it.")
        digest.update(value.detach().float().contiguous().numpy().data)
        if name not in totals:
            totals[name] = torch.zeros_like(value, dtype=torch.float64)
        totals[name] += value.detach()
    return digest.digest()


def _replace_with_means(
    model: dict[str, Any], totals: dict[str, torch.Tensor], checkpoint_count: int
) -> None:
    """Replace each weight with its mean. Tied weights remain one tensor, which is stored once."""
    means_by_data_ptr: dict[int, torch.Tensor] = {}
    for name, weight in list(model.items()):
        if name in totals:
            mean = totals.pop(name).div_(checkpoint_count).to(weight.dtype)
            tied_mean = means_by_data_ptr.setdefault(weight.data_ptr(), mean)
            model[name] = tied_mean if torch.equal(tied_mean, mean) else mean
