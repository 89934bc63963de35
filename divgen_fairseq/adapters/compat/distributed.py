"""Patches for training on several ranks."""

import os
import warnings
from functools import partial
from typing import Any

import torch
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model
from fairseq.trainer import Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.errors import InputError

_DUMMY_LOGGING_OUTPUT: dict[str, Any] = {}  # a sentinel, compared by identity


def _build_ddp_module(module: nn.Module, **kwargs: Any) -> DistributedDataParallel:
    """Support CPU modules. Upstream passes GPU ids, so its default `--ddp-backend` crashes without a GPU."""
    if all(parameter.device.type == "cpu" for parameter in module.parameters()):
        kwargs.update(device_ids=None, output_device=None)
    with warnings.catch_warnings():
        # fairseq passes this argument. Its replacement is not equivalent: it always syncs buffers at init.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        return DistributedDataParallel(module, **kwargs)


def _configure_cpu_ranks(call_main: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
    """Use gloo and the externally launched processes if there is no GPU.

    Without a GPU, upstream's default `--distributed-backend` crashes, and it divides by zero under torchrun.
    """
    config = cfg.distributed_training
    if not torch.cuda.is_available() and not cfg.common.tpu:
        if config.distributed_init_method is None and "TORCHELASTIC_RUN_ID" in os.environ:
            config.distributed_init_method = "env://"
            config.distributed_world_size = int(os.environ["WORLD_SIZE"])
            config.distributed_rank = int(os.environ["RANK"])
        if config.distributed_init_method is not None:
            config.distributed_no_spawn = True
        if config.distributed_backend == "nccl":
            config.distributed_backend = "gloo"
    call_main(cfg, *args, **kwargs)


def _build_gpu_count_error(world_size: int) -> InputError:
    return InputError(
        f"--distributed-world-size is {world_size}, but this machine has {torch.cuda.device_count()} GPUs. "
        "Lower it, or start each rank with torchrun or as a Slurm task."
    )


def _check_single_node_world_size(infer_init: Any, config: Any) -> None:
    """Require a GPU per spawned rank. Without GPUs, upstream spawns no rank and exits successfully."""
    if config.distributed_world_size > torch.cuda.device_count():
        raise _build_gpu_count_error(config.distributed_world_size)
    infer_init(config)


def _check_slurm_world_size(infer_init: Any, config: Any, *args: Any) -> Any:
    """Reject a world size of 0. With one Slurm task per node, upstream derives it from the GPU count."""
    requested_world_size = config.distributed_world_size
    result = infer_init(config, *args)
    if not config.distributed_world_size:
        raise _build_gpu_count_error(requested_world_size)
    return result


def _is_dummy_batch(sample: Any) -> bool:
    return sample is None or len(sample) == 0


def _run_trainer_step(train_step: Any, trainer: Trainer, samples: list, *args: Any, **kwargs: Any) -> Any:
    """Exclude only the dummy batches of an update from its `sample_size` and logging outputs.

    If the batches do not divide evenly among the ranks, upstream pads a rank's last update of an epoch with a
    dummy batch. It then zeroes that rank's `sample_size` and logging outputs for the entire update, but keeps
    the gradients that `--update-freq` accumulated before the dummy. The gradient is therefore too large.
    """
    dummy_count = sum(map(_is_dummy_batch, samples))
    if dummy_count in (0, len(samples)):  # fairseq handles both correctly
        return train_step(trainer, samples, *args, **kwargs)
    # Dummy batches still run, because a forward pass may communicate with the other ranks. They run first,
    # because fairseq tests only whether the last batch is a dummy.
    samples = sorted(samples, key=_is_dummy_batch, reverse=True)
    task = trainer.task
    task_step = task.train_step
    task.train_step = partial(_run_task_step, task_step)  # on the instance, since subclasses override it
    try:
        return train_step(trainer, samples, *args, **kwargs)
    finally:
        task.train_step = task_step


def _run_task_step(task_step: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    loss, sample_size, logging_output = task_step(*args, **kwargs)
    if kwargs.get("ignore_grad"):
        return loss, sample_size * 0, _DUMMY_LOGGING_OUTPUT
    return loss, sample_size, logging_output


def _drop_dummy_outputs(
    reduce: Any, trainer: Trainer, outputs: list | None, *args: Any, **kwargs: Any
) -> Any:
    if outputs is not None:
        outputs = [output for output in outputs if output is not _DUMMY_LOGGING_OUTPUT]
    return reduce(trainer, outputs, *args, **kwargs)


def install_patches() -> None:
    distributed_fairseq_model.DistributedDataParallel = _build_ddp_module
    wrap_attribute(utils, "call_main", _configure_cpu_ranks)
    wrap_attribute(utils, "_infer_single_node_init", _check_single_node_world_size)
    wrap_attribute(utils, "_infer_slurm_init", _check_slurm_world_size)
    wrap_attribute(Trainer, "train_step", _run_trainer_step)
    wrap_attribute(Trainer, "_aggregate_logging_outputs", _drop_dummy_outputs)
    wrap_attribute(Trainer, "_reduce_and_log_stats", _drop_dummy_outputs)
