"""Layer normalization of half-precision inputs with fp32 parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.kernels.dispatch import should_use_cpu_kernels
from divgen_fairseq.kernels.recompute import call_recomputable


class _HalfLayerNorm(torch.autograd.Function):
    """Accumulates the parameter gradients in fp32.

    torch's CPU kernel accumulates them in bf16, which gives an error of 15% at 3,500 tokens.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        output, mean, inverse_std = torch.native_layer_norm(inputs, weight.shape, weight, bias, eps)
        ctx.save_for_backward(inputs, weight, bias, mean, inverse_std)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, mean, inverse_std = ctx.saved_tensors
        grad_inputs, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad, inputs, weight.shape, mean, inverse_std, weight, bias, [True, False, False]
        )
        z_scores = F.layer_norm(
            inputs, weight.shape, torch.ones_like(weight), torch.zeros_like(bias), ctx.eps
        )
        return grad_inputs, z_scores.mul_(grad).sum(0), grad.sum(0), None


def layer_norm(inputs: Tensor, module: nn.LayerNorm) -> Tensor:
    """Compute `module(inputs)`. `linear` recomputes the result in the backward pass instead of storing it.

    Args:
        inputs: [tokens, hidden_size].
        module: Provides the weight, bias and epsilon.

    Returns:
        [tokens, hidden_size].
    """

    def apply_norm(inputs: Tensor) -> Tensor:
        if should_use_cpu_kernels(inputs) and inputs.element_size() == 2 and torch.is_grad_enabled():
            return _HalfLayerNorm.apply(inputs, module.weight, module.bias, module.eps)
        return F.layer_norm(inputs, module.weight.shape, module.weight, module.bias, module.eps)

    return call_recomputable(apply_norm, inputs)
