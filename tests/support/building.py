"""Builds a task, model and criterion in this process, from flags parsed by `fairseq-train`'s parser."""

import shlex
from types import SimpleNamespace

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import divgen_fairseq  # noqa: F401

TINY_JOINT = (
    "--decoder-layers 3 --decoder-embed-dim 16 --decoder-ffn-embed-dim 24 --decoder-attention-heads 2"
)


def build_training_setup(data, *flags, perturb_parameters=True):
    """Return the `cfg`, `task`, `model` and `criterion`, and a `sample` of 7 validation examples.

    Args:
        data: The data directory.
        *flags: Flags of `fairseq-train`.
        perturb_parameters: Whether to add noise to biases and norm weights, whose 0 and 1 would hide bugs.
    """
    args = options.parse_args_and_arch(
        options.get_training_parser(), [str(data), *shlex.split(" ".join(flags))]
    )
    cfg = convert_namespace_to_omegaconf(args)
    torch.manual_seed(0)
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model)
    criterion = task.build_criterion(cfg.criterion)
    with torch.no_grad():
        for parameter in model.parameters():
            if perturb_parameters and parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    sample = dataset.collater([dataset[index] for index in range(7)])
    return SimpleNamespace(cfg=cfg, task=task, model=model, criterion=criterion, sample=sample)
