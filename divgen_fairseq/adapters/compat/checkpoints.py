"""Patches for loading and saving checkpoints."""

import argparse
import os
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint, postprocess_checkpoint, write_checkpoint
from divgen_fairseq.adapters.checkpoints.legacy import migrate_checkpoint
from divgen_fairseq.adapters.checkpoints.metadata import (
    FINGERPRINTS_KEY,
    FORMAT_VERSION,
    VERSION_KEY,
    check_dictionaries,
    compute_task_fingerprints,
)
from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.adapters.compat.checkpoint_errors import record_loaded_checkpoint, translate_load_errors
from divgen_fairseq.adapters.compat.data import check_splits_have_targets
from divgen_fairseq.adapters.compat.training import stop_if_limit_reached
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import atomic_write

# Config keys of the subword model files that `from_pretrained` opens.
_SUBWORD_PATH_KEYS = ("sentencepiece_model", "bpe_codes")

# fairseq does not pass the path to `_upgrade_state_dict`, and migration needs it for error messages.
_current_path: ContextVar[str] = ContextVar("current_path", default="the checkpoint")


def _load_checkpoint_to_cpu(
    load: Any, path: str, arg_overrides: dict[str, Any] | None = None, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Validate and convert each checkpoint that fairseq opens.

    Upstream, an unreadable checkpoint gives a traceback, and one with corrupt weights loads without error.
    """
    token = _current_path.set(path)
    try:
        checkpoint = load(path, arg_overrides, *args, **kwargs)  # calls `_migrate_before_upgrade`
    except Exception:
        if os.path.exists(path):  # fairseq also accepts URLs
            load_checkpoint(path)  # raises InputError if the file is the cause
        raise
    finally:
        _current_path.reset(token)
    postprocess_checkpoint(checkpoint, path)
    if "compute_dtype" not in (arg_overrides or {}):
        _replace_bf16_with_auto(checkpoint)
    record_loaded_checkpoint(checkpoint, path)
    _relocate_paths(checkpoint, Path(path).absolute().parent, arg_overrides or {})
    return checkpoint


def _load_for_training(load: Any, cfg: Any, trainer: Trainer, **kwargs: Any) -> Any:
    """Run the checks that need both the restored trainer and its datasets.

    Upstream accepts another model's dictionaries if they have the same size.
    """
    with translate_load_errors() as loaded_checkpoints:
        extra_state, epoch_iterator = load(cfg, trainer, **kwargs)
    check_splits_have_targets(trainer)
    for path, fingerprints in loaded_checkpoints[:1]:  # later ones are models that the task or criterion uses
        check_dictionaries(path, fingerprints, trainer.task)
    stop_if_limit_reached(trainer)
    return extra_state, epoch_iterator


def _load_for_inference(load: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """Check the dictionaries of each model in an ensemble, as `_load_for_training` does."""
    with translate_load_errors() as loaded_checkpoints:
        models, cfg, task = load(*args, **kwargs)
    for path, fingerprints in loaded_checkpoints:
        check_dictionaries(path, fingerprints, task)
    return models, cfg, task


def _migrate_before_upgrade(upgrade: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Migrate `args` first, because fairseq's upgrade derives `cfg` from it."""
    migrate_checkpoint(checkpoint, _current_path.get())
    return upgrade(checkpoint)


def _replace_bf16_with_auto(checkpoint: dict[str, Any]) -> None:
    """Let `fairseq-validate` run on any device: a stored `bf16` describes only the training hardware."""
    for name in ("model", "task"):
        section = (checkpoint.get("cfg") or {}).get(name)
        config: Any = vars(section) if isinstance(section, argparse.Namespace) else section
        if isinstance(config, Mapping) and str(config.get("compute_dtype")) == "bf16":
            config["compute_dtype"] = "auto"  # type: ignore[index]


def _relocate_paths(checkpoint: dict[str, Any], directory: Path, arg_overrides: dict[str, Any]) -> None:
    """Clear stored paths that are not needed, and look for missing files in the checkpoint's `directory`.

    A checkpoint stores paths of the machine that trained it, and upstream fails if one no longer exists.
    """
    # A path that the user passed is never replaced, even if it does not exist.
    overridden_keys = arg_overrides.keys() & {"data", *_SUBWORD_PATH_KEYS}
    for section in (*_iter_sections(checkpoint.get("args")), *_iter_sections(checkpoint.get("cfg"))):
        for key in {key for key in section if isinstance(key, str)} - overridden_keys:
            if key in ("user_dir", "token_table_from") or key.endswith("embed_path"):
                # Only the user may name code to import, and trained weights replace the initial embeddings.
                section[key] = None
            elif key == "data" and _is_missing_path(section.get(key)) and any(directory.glob("dict*.txt")):
                section[key] = str(directory)
            elif key in _SUBWORD_PATH_KEYS and _is_missing_path(section.get(key)):
                sibling_path = directory / Path(section[key]).name
                if sibling_path.is_file():
                    section[key] = str(sibling_path)


def _iter_sections(config: Any) -> Iterator[MutableMapping[str, Any]]:
    """Yield `config` and each nested section as a mutable mapping."""
    if isinstance(config, argparse.Namespace):
        yield vars(config)
    elif isinstance(config, MutableMapping):
        yield config
        for key in config:
            if key in config:  # omegaconf iterates over MISSING values, but cannot read them
                yield from _iter_sections(config[key])


def _is_missing_path(paths: Any) -> bool:
    return isinstance(paths, str) and not os.path.exists(utils.split_paths(paths)[0])


def _add_metadata(state_dict: Any, trainer: Trainer) -> dict[str, Any]:
    """Store the dictionary fingerprints, the format version and the language pair.

    Upstream does not store a language pair that it inferred, so it needs the training files again.
    """
    state = state_dict(trainer)
    state["extra_state"][FINGERPRINTS_KEY] = compute_task_fingerprints(trainer.task)
    state["extra_state"][VERSION_KEY] = FORMAT_VERSION
    task_config = state["cfg"]["task"]
    for key in ("source_lang", "target_lang"):
        if isinstance(task_config, dict) and (language := getattr(trainer.task.cfg, key, None)):
            task_config[key] = language
    return state


def _move_tied_tensors_once(move: Any, sample: Any) -> Any:
    """Keep tied weights as one tensor, which `torch.save` then stores once.

    Upstream copies a GPU or half-precision tensor once for each of its names, which is three times for
    `--share-all-embeddings`.
    """
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or not tensor.data_ptr():  # no address identifies it
            return move([tensor])[0]
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in copies:
            copies[key] = move([tensor])[0]  # in a list, because fairseq calls `len` on its argument
        return copies[key]

    return utils.apply_to_sample(move_tensor, sample)


def _replace_checkpoint(path: str) -> AbstractContextManager[Path]:
    """Use fairseq's temporary file name, so that a resumed run overwrites the file that a killed run left."""
    error_hint = "Earlier checkpoints are intact, and training resumes from the last."
    return atomic_write(path, temporary_path=f"{path}.tmp", error_hint=error_hint)


def _save_atomically(save: Any, state: Any, filename: str, async_write: bool = False) -> None:
    """Write once. Upstream retries a failed save by appending to the partial file, and keeps the result."""
    if async_write or not PathManager.supports_rename(filename):
        save(state, filename, async_write)
        return
    with _replace_checkpoint(filename) as temporary_path:
        write_checkpoint(state, temporary_path)


def _copy_atomically(copy: Any, src_path: str, dst_path: str, overwrite: bool = False) -> bool:
    """Copy to a temporary file, then rename it.

    Upstream copies over checkpoint_last.pt and checkpoint_best.pt, so a kill or a full disk truncates them.
    """
    if not (overwrite and PathManager.supports_rename(dst_path)):
        return copy(src_path, dst_path, overwrite)
    with _replace_checkpoint(dst_path) as temporary_path:
        if not copy(src_path, str(temporary_path), overwrite):  # iopath logs errors instead of raising them
            raise InputError(f"cannot copy {src_path} to {dst_path}. Free some space, and rerun the command.")
    return True


def install_patches() -> None:
    wrap_attribute(checkpoint_utils, "load_checkpoint_to_cpu", _load_checkpoint_to_cpu)
    wrap_attribute(checkpoint_utils, "load_checkpoint", _load_for_training)
    wrap_attribute(checkpoint_utils, "load_model_ensemble_and_task", _load_for_inference)
    wrap_attribute(checkpoint_utils, "_upgrade_state_dict", _migrate_before_upgrade)
    wrap_attribute(Trainer, "state_dict", _add_metadata)
    wrap_attribute(utils, "move_to_cpu", _move_tied_tensors_once)
    wrap_attribute(checkpoint_utils, "torch_persistent_save", _save_atomically)
    wrap_attribute(PathManager, "copy", _copy_atomically)
