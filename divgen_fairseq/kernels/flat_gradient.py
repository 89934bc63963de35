"""Gradients of many parameters in one buffer, so that one kernel can scale them or compute their norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def compute_flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Differentiate a loss without changing any `grad` attribute.

    Args:
        loss: A scalar.
        parameters: Tensors of one dtype. One that `loss` does not depend on gets a zero gradient.

    Returns:
        [total element count], the concatenated gradients.
    """
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


class _FlatGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, flat_gradient: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(flat_gradient, *parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        flat_gradient, *parameters = ctx.saved_tensors
        return None, None, *torch._utils._unflatten_dense_tensors(flat_gradient * grad_loss, parameters)


def attach_flat_gradient(loss: Tensor, flat_gradient: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Connect a loss to the autograd graph, given its precomputed gradient.

    If the parameters have no `grad` yet, the backward pass sets each to a view of one buffer. Later backward
    passes accumulate into that buffer.

    Args:
        loss: A scalar that is not part of an autograd graph.
        flat_gradient: The result of `compute_flat_gradient`.
        parameters: The parameters, in the same order.

    Returns:
        A differentiable copy of `loss`.
    """
    return _FlatGradient.apply(loss, flat_gradient, *parameters)


def find_flat_gradient(parameters: Sequence[Tensor]) -> Tensor | None:
    """Return the buffer [total element count] that consists of exactly the gradients, or None.

    Args:
        parameters: The parameters whose `grad` attributes to inspect.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients or any(gradient.is_sparse for gradient in gradients):
        return None
    storage, element_count = gradients[0].untyped_storage(), 0
    for gradient in gradients:
        if gradient.untyped_storage() is not storage or gradient.storage_offset() != element_count:
            return None
        element_count += gradient.numel()
    return gradients[0].as_strided((element_count,), (1,))
