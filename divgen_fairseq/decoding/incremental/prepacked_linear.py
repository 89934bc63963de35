"""Linear layers for inference, with weights converted once to the fastest dtype and memory layout."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.decoding.candidates import VOCAB_BLOCK_SIZE
from divgen_fairseq.kernels.linear import apply_projection, prepack_weight

_TYPICAL_TOKEN_COUNT = 512


class PrepackedLinear:
    """A linear layer with a converted copy of its weight. Build a new one after the model is updated.

    Args:
        weight: [out_features, in_features].
        bias: [out_features].
        dtype: Data type of the inputs and outputs.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight = prepack_weight(weight.detach().to(dtype), _TYPICAL_TOKEN_COUNT)
        self._bias = None if bias is None else bias.detach().to(dtype)

    @classmethod
    def from_linear_layers(cls, *modules: nn.Linear, dtype: torch.dtype) -> "PrepackedLinear":
        """Fuse linear layers into one that computes their concatenated outputs.

        Args:
            *modules: Layers with the same `in_features`, each with a bias.
            dtype: Data type of the inputs and outputs.
        """
        weight = torch.cat([module.weight for module in modules])
        return cls(weight, torch.cat([module.bias for module in modules]), dtype)

    @classmethod
    def from_output_projection(cls, module: nn.Linear, dtype: torch.dtype) -> "PrepackedLinear":
        """Prepack a vocabulary projection, padding its logits with -inf to the search's block size.

        The search would otherwise copy the logits to pad them.

        Args:
            module: A layer with weight [vocab_size, hidden_size].
            dtype: Data type of the inputs and outputs.
        """
        padding_size = -len(module.weight) % VOCAB_BLOCK_SIZE
        bias = module.weight.new_zeros(len(module.weight)) if module.bias is None else module.bias
        weight = F.pad(module.weight, (0, 0, 0, padding_size))
        return cls(weight, F.pad(bias, (0, padding_size), value=-math.inf), dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [tokens, in_features] to [tokens, out_features]."""
        return apply_projection(inputs, self._weight, self._bias)
