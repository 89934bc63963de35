"""Faster linear layers for a transformers model that only generates, on a CPU."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from divgen_fairseq.decoding.incremental.prepacked_linear import PrepackedLinear


def prepack_linear_layers(model: nn.Module) -> None:
    """Make the fp32 linear layers of `model` use prepacked copies of their weights, which must not change."""
    for module in model.modules():
        # A subclass, such as a quantized layer, may compute something else.
        if isinstance(module, nn.Linear | Conv1D) and type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T.contiguous() if isinstance(module, Conv1D) else module.weight
            layer = PrepackedLinear(weight, module.bias, torch.float32)
            vars(module)["forward"] = partial(_apply_layer, layer)


def _apply_layer(layer: PrepackedLinear, inputs: Tensor) -> Tensor:
    return layer(inputs.reshape(-1, inputs.size(-1))).view(*inputs.shape[:-1], -1)
