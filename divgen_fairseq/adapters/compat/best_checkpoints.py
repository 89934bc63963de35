"""fairseq's `--keep-best-checkpoints N` parses scores from file names incorrectly.

It crashes on a `--checkpoint-suffix` with an underscore and never deletes a file with a negative score. It
also skips a checkpoint that is worse than the saved ones, even if there are fewer than N. This module
replaces that option's implementation, with the same file names.
"""

import itertools
import math
import os
import re
from typing import Any

from fairseq import checkpoint_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from divgen_fairseq.adapters.compat import wrap_attribute


def _list_best_checkpoints(cfg: Any, prefix: str, suffix: str) -> list[tuple[float, str]]:
    """Return (score, path) pairs. The digits after a score's three decimals break ties."""
    pattern = re.compile(rf"{re.escape(prefix)}(-?\d+\.\d{{3}})\d+{re.escape(suffix)}")
    matches = filter(None, map(pattern.fullmatch, PathManager.ls(cfg.save_dir)))
    return sorted((float(match[1]), os.path.join(cfg.save_dir, match[0])) for match in matches)


def _build_extra_state(trainer: Trainer, epoch_itr: Any, val_loss: float) -> dict[str, Any]:
    task_state = trainer.task.get_checkpoint_dict() if hasattr(trainer.task, "get_checkpoint_dict") else {}
    best = checkpoint_utils.save_checkpoint.best
    return {"train_iterator": epoch_itr.state_dict(), "val_loss": val_loss, **task_state, "best": best}


def _save_and_keep_best(save: Any, cfg: Any, trainer: Trainer, epoch_itr: Any, val_loss: float | None) -> Any:
    keep_count = cfg.keep_best_checkpoints
    if keep_count <= 0 or cfg.no_save:
        return save(cfg, trainer, epoch_itr, val_loss)
    cfg.keep_best_checkpoints = -1
    try:
        saved_path = save(cfg, trainer, epoch_itr, val_loss)
    finally:
        cfg.keep_best_checkpoints = keep_count
    if not trainer.should_save_checkpoint_on_current_rank or val_loss is None or not math.isfinite(val_loss):
        return saved_path

    prefix, suffix = f"checkpoint.best_{cfg.best_checkpoint_metric}_", f"{trainer.checkpoint_suffix}.pt"
    entries = _list_best_checkpoints(cfg, prefix, suffix)
    sign = 1 if cfg.maximize_best_checkpoint_metric else -1
    if sum(sign * score >= sign * val_loss for score, _ in entries) < keep_count:
        names = (f"{prefix}{val_loss:.3f}{tie_index}{suffix}" for tie_index in itertools.count())
        paths = (os.path.join(cfg.save_dir, name) for name in names)
        best_path = next(itertools.filterfalse(PathManager.exists, paths))
        if saved_path and not cfg.write_checkpoints_asynchronously:
            PathManager.copy(saved_path, best_path, overwrite=True)
        else:
            saved_path = trainer.save_checkpoint(best_path, _build_extra_state(trainer, epoch_itr, val_loss))
        entries.append((val_loss, best_path))
    for _, path in sorted(entries, key=lambda entry: -sign * entry[0])[keep_count:]:
        PathManager.rm(path)
    return saved_path


def install_patches() -> None:
    wrap_attribute(checkpoint_utils, "save_checkpoint", _save_and_keep_best)
