"""Activation recomputation: the backward pass recomputes cheap tensors instead of storing them."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from torch import Tensor

from divgen_fairseq.kernels.dispatch import should_use_cpu_kernels


def call_recomputable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function`, and tag the result so that `save_tensors` stores `inputs` instead of it.

    Args:
        function: A cheap, deterministic function.
        *inputs: Its arguments. Memory is saved only if autograd stores them anyway.
    """
    result: Any = function(*inputs)
    if result.requires_grad and should_use_cpu_kernels(result):
        result.recompute_spec = (function, inputs)
    return result


def save_tensors(ctx: Any, *tensors: Tensor | None) -> None:
    """Call `ctx.save_for_backward`, replacing each result of `call_recomputable` by its inputs.

    Args:
        ctx: Context of an autograd function's forward pass.
        *tensors: The tensors that `restore_tensors` will return.
    """
    specs = [getattr(tensor, "recompute_spec", (None, (tensor,))) for tensor in tensors]
    ctx.recompute_functions = [(function, len(inputs)) for function, inputs in specs]
    ctx.save_for_backward(*(tensor for _, inputs in specs for tensor in inputs))


def restore_tensors(ctx: Any) -> list[Any]:
    """Return the tensors that were passed to `save_tensors`, recomputing those that it did not store.

    Args:
        ctx: Context of an autograd function's backward pass.
    """
    saved_tensors = iter(ctx.saved_tensors)
    return [
        function(*islice(saved_tensors, input_count)) if function else next(saved_tensors)
        for function, input_count in ctx.recompute_functions
    ]
