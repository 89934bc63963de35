"""Scaled dot-product attention and attention masks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.kernels.dispatch import should_use_cpu_kernels
from divgen_fairseq.kernels.dropout import apply_keep_mask, sample_keep_mask
from divgen_fairseq.kernels.linear import get_accumulation_dtype
from divgen_fairseq.kernels.recompute import restore_tensors, save_tensors


def make_attention_bias(attention_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask to an additive one, which is finite so that a fully masked query gives no NaN.

    Args:
        attention_mask: Any shape, True where a query attends to a key.
        dtype: Data type of the result.

    Returns:
        The same shape, with 0 for True and a large negative number for False.
    """
    bias = torch.full(
        attention_mask.shape, torch.finfo(dtype).min / 2, dtype=dtype, device=attention_mask.device
    )
    return bias.masked_fill_(attention_mask, 0)


def make_window_mask(length: int, left_context: int, right_context: int, device: torch.device) -> Tensor:
    """Build a sliding-window attention mask.

    Args:
        length: Sequence length.
        left_context: Number of earlier positions that a query attends to.
        right_context: Number of later positions that a query attends to. 0 makes the mask causal.
        device: Device of the result.

    Returns:
        [length, length], True at [i, j] if `i - left_context <= j <= i + right_context`.
    """
    mask = torch.ones(length, length, dtype=torch.bool, device=device)
    return mask.tril_(right_context).triu_(-left_context)


def compute_attention_weights(
    query: Tensor, key: Tensor, bias: Tensor, softmax_dtype: torch.dtype | None = None
) -> Tensor:
    """Compute `softmax(query @ key.mT / sqrt(head_dim) + bias)` with unfused operators. Not differentiable.

    Args:
        query: [batch, heads, query_length, head_dim].
        key: [batch, heads, key_length, head_dim].
        bias: Additive mask that broadcasts to the result.
        softmax_dtype: Data type of the softmax and the result, or None for that of the matmul.

    Returns:
        [batch, heads, query_length, key_length].
    """
    scores = query @ key.mT
    if softmax_dtype is not None:
        scores = scores.to(softmax_dtype)
    return torch.add(bias, scores, alpha=query.size(-1) ** -0.5, out=scores).softmax(-1)


class _CpuAttention(torch.autograd.Function):
    """Unfused attention, which is several times faster than torch's fused CPU kernel at sentence lengths."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float) -> Tensor:
        weights = compute_attention_weights(query, key, bias, get_accumulation_dtype(query)).to(query.dtype)
        keep_mask = sample_keep_mask(weights.shape, rate) if rate else None
        save_tensors(ctx, query, key, value, weights, keep_mask)
        ctx.rate = rate
        return (weights if keep_mask is None else apply_keep_mask(weights, keep_mask, rate)) @ value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, keep_mask = restore_tensors(ctx)
        masked_weights, grad_weights = weights, grad @ value.mT
        if keep_mask is not None:
            masked_weights = apply_keep_mask(weights, keep_mask, ctx.rate)
            grad_weights = apply_keep_mask(grad_weights, keep_mask, ctx.rate)
        softmax_dtype = get_accumulation_dtype(query)
        grad_scores = torch._softmax_backward_data(
            grad_weights.to(softmax_dtype), weights.to(softmax_dtype), -1, softmax_dtype
        )
        grad_scores = grad_scores.mul_(query.size(-1) ** -0.5).to(query.dtype)
        return grad_scores @ key, grad_scores.mT @ query, masked_weights.mT @ grad, None, None


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_rate: float = 0.0
) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel for the device.

    Args:
        query: [batch, heads, query_length, head_dim].
        key: [batch, heads, key_length, head_dim].
        value: The same shape as `key`.
        bias: Additive mask that broadcasts to [batch, heads, query_length, key_length].
        dropout_rate: Dropout probability of the attention weights.

    Returns:
        The same shape as `query`.
    """
    if should_use_cpu_kernels(query) and dropout_rate < 1:
        return _CpuAttention.apply(query, key, value, bias, dropout_rate)
    return F.scaled_dot_product_attention(query, key, value, bias, dropout_rate)
