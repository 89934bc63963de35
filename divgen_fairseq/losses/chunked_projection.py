"""Projection onto the vocabulary in chunks of tokens, with the backward pass fused into the forward pass.

A loss overwrites each chunk's logits with their gradient and backpropagates it immediately. The logits are
therefore computed once, and are freed before the next chunk is allocated.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.linear import (
    apply_projection,
    compute_weight_gradient,
    get_accumulation_dtype,
    get_compute_dtype,
    prepack_weight,
)
from divgen_fairseq.layers.packing import round_up_rows

# Logits per chunk. Each chunk updates the entire weight gradient, so much smaller chunks are slower. For the
# same reason a chunk never has fewer elements than the weight.
CHUNK_NUMEL = 2**25
# Elements per block. On a CPU, element-wise operations process a chunk in blocks that fit in the cache.
BLOCK_NUMEL = 2**19

type InputGradient = tuple[Tensor | None, Tensor | None]  # an input, and the loss's gradient for it


class ChunkedProjection:
    """Computes `states @ weight.T + bias` in chunks, and accumulates the gradients of all three.

    Args:
        states: [token_count, hidden_size]. If `weight` is None, the logits themselves.
        weight: [vocab_size, hidden_size], or None.
        bias: [vocab_size], or None.

    Attributes:
        requires_grad: Whether the caller must pass each chunk's gradient to `backpropagate_chunk`.
        dtype: The dtype of the logits.
        vocab_size: The number of logits per token.
        chunk_size: The target number of tokens per chunk.
        gradient_scale: The factor by which the caller multiplies the gradient of the logits. In fp16 the
            gradients of rare tokens would otherwise underflow.
    """

    def __init__(self, states: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
        self._inputs = (states, weight, bias)
        self.requires_grad = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in self._inputs
        )
        self.dtype = states.dtype if weight is None else get_compute_dtype(states)
        self.vocab_size = states.size(1) if weight is None else len(weight)
        self.chunk_size = max(CHUNK_NUMEL // self.vocab_size, 1 if weight is None else weight.size(1))
        self.gradient_scale = 1024.0 if self.dtype == torch.float16 else 1.0
        self._states = states.detach().to(self.dtype)
        self._weight = None if weight is None else weight.detach().to(self.dtype)
        self._packed_weight = None if self._weight is None else prepack_weight(self._weight, self.chunk_size)
        self._bias = None if bias is None else bias.detach().to(self.dtype)
        self._grad_states = (
            torch.empty_like(states, dtype=get_accumulation_dtype(states)) if self.requires_grad else None
        )
        self._grad_weight: Tensor | None = None
        self._grad_bias: Tensor | None = None

    def iter_chunks(self) -> Iterator[slice]:
        """Split the tokens into slices of about equal size, near or below `chunk_size`."""
        token_count = len(self._states)
        chunk_count = max(-(-token_count // self.chunk_size), 1)
        step = round_up_rows(-(-token_count // chunk_count))
        return (slice(start, min(start + step, token_count)) for start in range(0, token_count, step))

    def compute_logits(self, token_slice: slice) -> Tensor:
        """Compute the logits of one chunk.

        Args:
            token_slice: The chunk's rows of `states`.

        Returns:
            A new tensor [padded_chunk_size, vocab_size]. Any rows after the chunk's tokens are padding.
        """
        if self._packed_weight is None:
            return self._states[token_slice].clone()
        return apply_projection(_pad_rows(self._states[token_slice]), self._packed_weight, self._bias)

    def backpropagate_chunk(
        self, token_slice: slice, grad_logits: Tensor, token_weights: Tensor | None = None
    ) -> None:
        """Accumulate one chunk's contribution to the gradients of the states, weight and bias.

        Args:
            token_slice: The chunk's rows of `states`.
            grad_logits: [padded_chunk_size, vocab_size]. The gradient of the logits, times `gradient_scale`.
            token_weights: [chunk_size]. A factor for each row of `grad_logits`, or None for 1.
        """
        if self._grad_states is None:
            return
        states, grad_states = self._states[token_slice], self._grad_states[token_slice]
        scale = grad_states.new_full((len(states), 1), 1 / self.gradient_scale)
        if token_weights is not None:
            scale *= token_weights[:, None]
        if self._weight is None:
            torch.mul(grad_logits, scale, out=grad_states)
            return
        # Scaling the hidden-size operand of each matmul saves a pass over the logits, and its zero padding
        # cancels the padding rows of `grad_logits`.
        torch.mul(apply_projection(grad_logits, self._weight.t())[: len(states)], scale, out=grad_states)
        scaled_states = _pad_rows((states * scale).to(self.dtype))
        grad_weight = compute_weight_gradient(grad_logits, scaled_states)
        self._grad_weight = accumulate_gradient(self._grad_weight, grad_weight)
        if self._bias is not None:
            grad_bias = sum_segments(grad_logits, torch.tensor([len(states)]), scale.flatten().to(self.dtype))
            self._grad_bias = accumulate_gradient(self._grad_bias, grad_bias)

    def get_gradients(self) -> list[InputGradient]:
        """Return the arguments for `attach_gradients`, after every chunk has been backpropagated."""
        grad_bias = None if self._grad_bias is None else self._grad_bias[0]
        return list(zip(self._inputs, (self._grad_states, self._grad_weight, grad_bias), strict=True))


def _pad_rows(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, 0, 0, round_up_rows(len(matrix)) - len(matrix)))


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad * grad_loss for grad in ctx.saved_tensors)


def attach_gradients(loss: Tensor, *input_gradients: InputGradient) -> Tensor:
    """Connect a loss to the autograd graph, given its precomputed gradients.

    Args:
        loss: A scalar that was computed without autograd.
        *input_gradients: Pairs of an input and the gradient of `loss` with respect to it.

    Returns:
        A differentiable copy of `loss`.
    """
    inputs, gradients = zip(*input_gradients, strict=True)
    return _PrecomputedGradients.apply(loss, gradients, *inputs)


def iter_blocks(matrix: Tensor) -> Iterator[slice]:
    """Split the rows of a matrix into slices that suit a sequence of element-wise operations.

    Args:
        matrix: [row_count, column_count]. On a GPU it is a single block.
    """
    row_count = len(matrix)
    step = max(BLOCK_NUMEL // matrix.size(1), 2) if matrix.is_cpu else max(row_count, 1)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def accumulate_gradient(total: Tensor | None, gradient: Tensor) -> Tensor:
    """Add a gradient to an fp32 total, without making an fp32 copy of the entire gradient.

    Args:
        total: [row_count, column_count]. Updated in place. None for the first chunk.
        gradient: [row_count, column_count], in any floating-point dtype.

    Returns:
        The new total.
    """
    if total is None:
        return gradient.to(get_accumulation_dtype(gradient))
    if gradient.dtype == total.dtype:
        return total.add_(gradient)
    for block in iter_blocks(total):
        total[block].add_(gradient[block])
    return total


def sum_segments(matrix: Tensor, segment_lengths: Tensor, row_weights: Tensor | None = None) -> Tensor:
    """Sum consecutive segments of a matrix's rows, accumulating in fp32.

    Args:
        matrix: [row_count, column_count]. Rows after the last segment are ignored.
        segment_lengths: [segment_count]. The number of rows in each segment.
        row_weights: [sum of segment_lengths]. A factor for each row, or None for 1.

    Returns:
        [segment_count, column_count].
    """
    row_indices = torch.arange(int(segment_lengths.sum()), device=matrix.device)
    offsets = (segment_lengths.cumsum(0) - segment_lengths).to(matrix.device)
    return F.embedding_bag(row_indices, matrix, offsets, mode="sum", per_sample_weights=row_weights)


def check_token_ids(name: str, token_ids: Tensor, vocab_size: int, pad: int) -> None:
    """Raise `InputError` if an id is outside the vocabulary, as when `pad` is not the padding value.

    Args:
        name: The parameter that contained the ids, for the error message.
        token_ids: [token_count]. The ids other than `pad`.
        vocab_size: The number of classes.
        pad: The padding value, for the error message.
    """
    invalid_ids = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(invalid_ids):
        raise InputError(
            f"{name} contains {int(invalid_ids[0])}, which is neither pad={pad} nor an id from 0 to "
            f"{vocab_size - 1}. Pass the padding value as pad."
        )
