"""Dropout with one random byte per element, since random number generation dominates torch's CPU kernel."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.kernels.dispatch import should_use_cpu_kernels

_BLOCK_SIZE = 256  # elements that share a threshold


def sample_keep_mask(shape: torch.Size, rate: float) -> Tensor:
    """Sample a dropout mask on the CPU, seeded from torch's global generator.

    Args:
        shape: Shape of the mask.
        rate: Probability that an element is 0.

    Returns:
        A uint8 tensor of zeros and ones.
    """
    block_count = -(-shape.numel() // _BLOCK_SIZE)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    random_bytes = generator.random_raw(block_count * _BLOCK_SIZE // 8).view(np.uint8)
    noise = torch.from_numpy(random_bytes).view(block_count, _BLOCK_SIZE)
    # A byte threshold expresses only multiples of 1/256. Each block rounds it stochastically, which makes
    # every element's probability exactly `rate`.
    floor_threshold, fraction = divmod(rate * 256, 1)
    increments = (torch.rand(block_count, 1) < fraction).view(torch.uint8)
    if floor_threshold == 255:  # a threshold of 256 would overflow uint8
        torch.gt(noise, increments + 254, out=noise)
    else:
        torch.ge(noise, increments + int(floor_threshold), out=noise)
    return noise.view(-1)[: shape.numel()].view(shape)


def apply_keep_mask(inputs: Tensor, keep_mask: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Compute `residual + inputs * keep_mask / (1 - rate)`, with the scale applied in fp32.

    Args:
        inputs: Tensor of any shape.
        keep_mask: Result of `sample_keep_mask` for that shape.
        rate: The dropout probability that the mask was sampled with.
        residual: Tensor of the same shape, or None for zero.
    """
    output = keep_mask.to(inputs.dtype)
    if residual is None:
        return output.mul_(inputs).mul_(1 / (1 - rate))
    return torch.addcmul(residual, inputs, output, value=1 / (1 - rate), out=output)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, rate: float, residual: Tensor | None) -> Tensor:
        keep_mask = sample_keep_mask(inputs.shape, rate)
        ctx.save_for_backward(keep_mask)
        ctx.rate = rate
        return apply_keep_mask(inputs, keep_mask, rate, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keep_mask,) = ctx.saved_tensors
        return apply_keep_mask(grad, keep_mask, ctx.rate), None, grad if ctx.needs_input_grad[2] else None


def dropout(inputs: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Compute `residual + F.dropout(inputs, rate)`.

    Args:
        inputs: Tensor of any shape.
        rate: Dropout probability. Pass 0 outside training.
        residual: Tensor of the same shape, or None for zero.
    """
    if 0 < rate < 1 and should_use_cpu_kernels(inputs):
        return _Dropout.apply(inputs, rate, residual)
    output = F.dropout(inputs, rate) if rate else inputs
    return output if residual is None else residual + output
