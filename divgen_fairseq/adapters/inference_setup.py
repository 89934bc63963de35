"""The model set-up of fairseq's decoding commands, for the `divgen` commands that decode."""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq import utils


def prepare_models(models: Sequence[Any], cfg: Any) -> str:
    """Move models to the device and dtype that the flags select, and return that device.

    Args:
        models: The loaded models. They are prepared for inference in place.
        cfg: The result of `parse_fairseq_config`.
    """
    device = "cuda" if torch.cuda.is_available() and not cfg.common.cpu else "cpu"
    for model in models:
        model.to(device, torch.float16 if cfg.common.fp16 else torch.float32)
        model.prepare_for_inference_(cfg)
    return device


def compute_max_positions(task: Any, models: Sequence[Any]) -> Any:
    """Return the maximum source and target lengths that a task and all of its models accept.

    Args:
        task: A fairseq task.
        models: The models of the ensemble.
    """
    return utils.resolve_max_positions(*(part.max_positions() for part in (task, *models)))
