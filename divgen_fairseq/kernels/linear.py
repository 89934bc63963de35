"""Linear layers on the fastest matmul kernel that torch has for the device and dtype."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.kernels.dispatch import should_use_cpu_kernels
from divgen_fairseq.kernels.recompute import restore_tensors, save_tensors

Projection = Callable[[Tensor], Tensor]  # [tokens, in_features] to [tokens, out_features]

HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN_HAS_BF16 = HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_MAX_TOKENS_TO_SAVE_CAST_WEIGHT = 1024
_GPU_DIMENSION_MULTIPLE = 8  # the fastest half-precision matmul kernels need 16-byte-aligned rows


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype for matmuls.

    Args:
        tensor: An operand. Its dtype is the result unless autocast is enabled on its device.
    """
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype for sums and softmaxes.

    Args:
        tensor: The operand. Its dtype is promoted to at least fp32.
    """
    return torch.promote_types(tensor.dtype, torch.float32)


def pad_vocabulary(parameter: Tensor, dtype: torch.dtype, value: float = 0.0) -> Tensor:
    """Pad the vocabulary dimension to a multiple of 8 for a half-precision matmul on a GPU. Differentiable.

    Args:
        parameter: [vocab_size, ...], a weight or a bias.
        dtype: Data type of the matmul.
        value: Value of the added rows.

    Returns:
        [padded_vocab_size, ...], or `parameter` itself if it needs no padding.
    """
    padding_size = -len(parameter) % _GPU_DIMENSION_MULTIPLE
    if parameter.is_cpu or dtype.itemsize > 2 or not padding_size:
        return parameter
    return F.pad(parameter, (0, 0) * (parameter.dim() - 1) + (0, padding_size), value=value)


def _should_use_onednn(tensor: Tensor) -> bool:
    # For fp32, torch calls a BLAS with half of oneDNN's throughput on AMD CPUs, and does not fuse the bias.
    dtypes = (torch.float32, torch.bfloat16) if _ONEDNN_HAS_BF16 else (torch.float32,)
    return HAS_ONEDNN and tensor.is_cpu and tensor.dtype in dtypes and tensor.numel() > 0


def prepack_weight(weight: Tensor, token_count: int) -> Tensor:
    """Convert a weight to the memory layout with the fastest matmul.

    Args:
        weight: [out_features, in_features].
        token_count: Typical number of input rows, for which the layout is chosen.

    Returns:
        A tensor that only `apply_projection` accepts.
    """
    if _should_use_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight, token_count)
    return weight


def apply_projection(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias` for tensors of one dtype. Not differentiable.

    Args:
        inputs: [tokens, in_features].
        weight: [out_features, in_features], or a result of `prepack_weight`.
        bias: [out_features].

    Returns:
        [tokens, out_features].
    """
    if weight.is_mkldnn or _should_use_onednn(inputs):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def compute_weight_gradient(grad_output: Tensor, inputs: Tensor) -> Tensor:
    """Compute `grad_output.T @ inputs`, the gradient of a linear layer's weight. Not differentiable.

    Args:
        grad_output: [tokens, out_features].
        inputs: [tokens, in_features].

    Returns:
        [out_features, in_features], not necessarily contiguous.
    """
    if grad_output.dtype != torch.float32 or not _should_use_onednn(grad_output):
        return grad_output.t() @ inputs
    # oneDNN's operator copies a transposed first argument, so that must be the smaller one.
    if grad_output.size(1) <= inputs.size(1):
        return apply_projection(grad_output.t(), inputs.t())
    return apply_projection(inputs.t(), grad_output.t()).t()


class _Linear(torch.autograd.Function):
    """Casts the weight again in the backward pass, to save memory.

    A small batch stores the cast weight instead: it has memory to spare, and the cast would slow its step.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        cast_weight = weight.to(inputs.dtype)
        save_tensors(ctx, inputs, cast_weight if len(inputs) <= _MAX_TOKENS_TO_SAVE_CAST_WEIGHT else weight)
        return apply_projection(inputs, cast_weight, None if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = restore_tensors(ctx)
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            apply_projection(grad, weight.to(grad.dtype).t()) if needs_input_grad else None,
            compute_weight_gradient(grad, inputs) if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the dtype of `get_compute_dtype`.

    Args:
        inputs: [tokens, in_features].
        weight: [out_features, in_features].
        bias: [out_features].

    Returns:
        [tokens, out_features].
    """
    inputs = inputs.to(get_compute_dtype(inputs))
    if should_use_cpu_kernels(inputs):
        return _Linear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def fuse_linear_layers(*modules: nn.Linear) -> Projection:
    """Fuse linear layers into one differentiable matmul.

    Args:
        *modules: Layers with the same `in_features`. If there are several, each needs a bias.

    Returns:
        A function that computes their outputs, concatenated along the last dimension.
    """

    def apply_layers(inputs: Tensor) -> Tensor:
        if len(modules) == 1:
            return linear(inputs, modules[0].weight, modules[0].bias)
        dtype = get_compute_dtype(inputs)
        weight = torch.cat([module.weight.to(dtype) for module in modules])
        return linear(inputs, weight, torch.cat([module.bias for module in modules]))

    return apply_layers
