"""Patches for starting, resuming and stopping a training run."""

import importlib.util
import logging
import os
import sys
from typing import Any

from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.errors import InputError

logger = logging.getLogger(__name__)

# In `extra_state`: {"best": score, "num_runs": validations without improvement}.
_EARLY_STOPPING_KEY = "divgen_early_stopping"


def _reject_bf16_without_tpu(initialize: Any, trainer: Trainer, cfg: Any, *args: Any, **kwargs: Any) -> None:
    """Name the flag in the error. Upstream's `--bf16` enables TPU mode, which crashes on other devices."""
    common = getattr(cfg, "common", cfg)  # the trainer also accepts a flat namespace
    if common.bf16 and common.tpu and importlib.util.find_spec("torch_xla") is None:
        raise InputError(
            "fairseq's --bf16 requires a TPU. On a CPU or GPU, use --compute-dtype bf16 with an --arch "
            "of this plugin, such as rrm_transformer."
        )
    initialize(trainer, cfg, *args, **kwargs)


def _restore_trainer(load: Any, trainer: Trainer, filename: str, *args: Any, **kwargs: Any) -> Any:
    """Check that `filename` exists, load it, and restore the state of `--patience`."""
    _check_restore_file(trainer, filename)
    extra_state = load(trainer, filename, *args, **kwargs)
    state = (extra_state or {}).get(_EARLY_STOPPING_KEY)
    # The update count is 0 after --finetune-from-model or --reset-optimizer, which start a new run.
    if state is not None and trainer.get_num_updates() and not kwargs.get("reset_meters"):
        _restore_early_stopping(trainer, state)
    return extra_state


def _check_restore_file(trainer: Trainer, filename: str) -> None:
    """Reject a missing `--restore-file`.

    Upstream trains from scratch instead, and overwrites the checkpoints that were to be resumed.
    """
    config = trainer.cfg.checkpoint
    # A job script may name the run's last checkpoint before it exists.
    last_path = os.path.join(config.save_dir, f"checkpoint_last{trainer.checkpoint_suffix}.pt")
    # Every rank checks: one that cannot access the file would start from scratch and skip the broadcast.
    if os.path.realpath(filename) != os.path.realpath(last_path) and not PathManager.isfile(filename):
        flag = "--continue-once" if filename == config.continue_once else "--restore-file"
        raise InputError(
            f"there is no checkpoint {filename} to restore. Check {flag}, which is relative to the "
            "current directory, or remove it to use the last checkpoint in --save-dir."
        )


def _find_stopping_functions() -> list[Any]:
    """Find `should_stop_early`, whose attributes are the state. Under `python -m` it is in `__main__`."""
    modules = (sys.modules.get(name) for name in ("fairseq_cli.train", "__main__"))
    return [module.should_stop_early for module in modules if module and hasattr(module, "should_stop_early")]


def _add_early_stopping_state(state_dict: Any, trainer: Trainer) -> dict[str, Any]:
    """Save the state of `--patience`.

    Upstream resets the best score and the count of validations without improvement on resuming. A resumed run
    therefore stops later than an uninterrupted one, and a run that stopped early trains on when rerun.
    """
    state = state_dict(trainer)
    for function in _find_stopping_functions():
        if hasattr(function, "num_runs"):
            early_stopping_state = {"best": float(function.best), "num_runs": function.num_runs}
            state["extra_state"][_EARLY_STOPPING_KEY] = early_stopping_state
    return state


def _restore_early_stopping(trainer: Trainer, state: dict[str, Any]) -> None:
    for function in _find_stopping_functions():
        function.best, function.num_runs = state["best"], state["num_runs"]
    patience = trainer.cfg.checkpoint.patience
    if 0 < patience <= state["num_runs"]:
        _skip_training(trainer, f"--patience {patience}", "Raise it to continue.")


def stop_if_limit_reached(trainer: Trainer) -> None:
    """Skip training if the restored run has reached `--max-update` or `--stop-time-hours`.

    Upstream trains for one more update on each rerun, and counts a pretrained model's training time against
    `--stop-time-hours`.

    Args:
        trainer: A trainer that has loaded its checkpoint and built its training iterator.
    """
    config = trainer.cfg.optimization
    if not trainer.get_num_updates():  # --finetune-from-model and --reset-optimizer start a new run
        trainer._previous_training_time = 0
    for flag, limit, progress in (
        ("--max-update", config.max_update, trainer.get_num_updates()),
        ("--stop-time-hours", config.stop_time_hours, trainer._previous_training_time / 3600),
    ):
        if 0 < limit <= progress:
            hint = (
                "Raise it to continue, or count from 0 by passing the checkpoint to --finetune-from-model "
                "with a new --save-dir."
            )
            _skip_training(trainer, f"{flag} {limit}", hint)


def _skip_training(trainer: Trainer, limit: str, hint: str) -> None:
    logger.warning(f"nothing to train: the checkpoint has reached {limit}. {hint}")
    trainer.cfg.optimization.max_epoch = -1  # the only limit that fairseq tests before it trains


def install_patches() -> None:
    wrap_attribute(Trainer, "__init__", _reject_bf16_without_tpu)
    wrap_attribute(Trainer, "load_checkpoint", _restore_trainer)
    wrap_attribute(Trainer, "state_dict", _add_early_stopping_state)
