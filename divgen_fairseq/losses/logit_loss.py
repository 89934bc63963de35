"""The interface of a loss on logits, and the loop that applies such losses to a chunked projection.

A `LogitLoss` is a function from a `LogitChunk` to a `ChunkLoss`. It runs without autograd and returns its own
gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.kernels.linear import get_accumulation_dtype, get_compute_dtype, pad_vocabulary
from divgen_fairseq.losses.chunked_projection import (
    ChunkedProjection,
    attach_gradients,
    check_token_ids,
    iter_blocks,
)


class LogitChunk(NamedTuple):
    """The logits of consecutive non-padding tokens, in at least fp32. A loss must not modify its tensors.

    Attributes:
        logits: [chunk_size, vocab_size].
        probs: [chunk_size, vocab_size]. The softmax of `logits`.
        target: [chunk_size]. The target token ids.
        token_slice: The chunk's range among the batch's non-padding tokens, in row-major order.
    """

    logits: Tensor
    probs: Tensor
    target: Tensor
    token_slice: slice


class SparseGradient(NamedTuple):
    """A gradient of the form `probs_scale * probs + constant`, plus `values` at `token_ids`.

    Gradients in this form are summed without allocating another [chunk_size, vocab_size] tensor.

    Attributes:
        probs_scale: [chunk_size, 1], or one number for all tokens.
        token_ids: [chunk_size, k]. The values of duplicate ids are summed.
        values: [chunk_size, k].
        constant: A number added to every element.
    """

    probs_scale: Tensor | float
    token_ids: Tensor
    values: Tensor
    constant: float = 0.0


class ChunkLoss(NamedTuple):
    """The result of a `LogitLoss` on one chunk.

    Attributes:
        loss: [chunk_size]. The loss of each token.
        gradient: [chunk_size, vocab_size]. The gradient of each token's loss with respect to its logits.
        metrics: Named values [chunk_size] for logging. They are summed over the batch without class weights.
    """

    loss: Tensor
    gradient: Tensor | SparseGradient
    metrics: Mapping[str, Tensor] = MappingProxyType({})


type LogitLoss = Callable[[LogitChunk], ChunkLoss]


class BatchLoss(NamedTuple):
    """Scalar sums over the non-padding tokens of a batch.

    Attributes:
        loss: The sum of all losses, times the class weights. The only differentiable field.
        weight: The sum of the class weights, by which to divide `loss` for a mean.
        metrics: The sum of each entry of `ChunkLoss.metrics`.
    """

    loss: Tensor
    weight: Tensor
    metrics: dict[str, Tensor]


def apply_logit_losses(
    losses: Sequence[LogitLoss],
    states: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    *,
    pad: int,
    class_weights: Tensor | None = None,
) -> BatchLoss:
    """Sum losses on the logits `states @ weight.T + bias`, which are computed once, in chunks.

    Args:
        losses: The losses to sum.
        states: [..., hidden_size]. If `weight` is None, the logits themselves.
        weight: [vocab_size, hidden_size], or None.
        bias: [vocab_size], or None.
        target: [...]. The target token ids.
        pad: The value in `target` that marks the positions to skip.
        class_weights: [vocab_size]. Each token's losses are multiplied by the weight of its target.

    Returns:
        The sums over the batch, in at least fp32.
    """
    token_indices = (target.flatten() != pad).nonzero().flatten()
    target = target.flatten()[token_indices]
    vocab_size = states.size(-1) if weight is None else len(weight)
    check_token_ids("target", target, vocab_size, pad)
    # No loss receives the logits of the padding rows. They are 0, which is also their gradient.
    weight, bias = (
        None if tensor is None else pad_vocabulary(tensor, get_compute_dtype(states))
        for tensor in (weight, bias)
    )
    projection = ChunkedProjection(states.flatten(0, -2).index_select(0, token_indices), weight, bias)
    accumulation_dtype = get_accumulation_dtype(states)

    with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
        token_weights = torch.ones_like(target) if class_weights is None else class_weights[target]
        token_weights = token_weights.to(accumulation_dtype)
        token_losses = torch.zeros_like(token_weights)
        token_metrics: dict[str, Tensor] = {}

        def process_block(block_logits: Tensor, token_slice: slice) -> None:
            """Record the losses and metrics, and overwrite `block_logits` with their gradient."""
            logits = block_logits.to(accumulation_dtype)
            chunk = LogitChunk(logits, logits.softmax(1), target[token_slice], token_slice)
            results = [compute_loss(chunk) for compute_loss in losses]
            for result in results:
                token_losses[token_slice].add_(result.loss)
                for name, values in result.metrics.items():
                    if name not in token_metrics:
                        token_metrics[name] = values.new_empty(len(target))
                    token_metrics[name][token_slice] = values
            if projection.requires_grad:
                gradient = _sum_gradients([result.gradient for result in results], chunk.probs)
                if projection.gradient_scale != 1:
                    gradient *= projection.gradient_scale
                block_logits.copy_(gradient)

        for chunk_slice in projection.iter_chunks():
            chunk_logits, offset = projection.compute_logits(chunk_slice), chunk_slice.start
            for block in iter_blocks(chunk_logits[: chunk_slice.stop - offset]):
                token_slice = slice(offset + block.start, offset + block.stop)
                process_block(chunk_logits[block, :vocab_size], token_slice)
            projection.backpropagate_chunk(chunk_slice, chunk_logits, token_weights[chunk_slice])
            del chunk_logits  # free it before the next chunk is allocated
        if not len(target):  # distributed training needs the same metric names on every rank
            process_block(token_losses.new_empty(0, vocab_size), slice(0, 0))
        loss = (token_weights * token_losses).sum()

    metrics = {name: values.sum() for name, values in token_metrics.items()}
    return BatchLoss(attach_gradients(loss, *projection.get_gradients()), token_weights.sum(), metrics)


def _sum_gradients(gradients: list[Tensor | SparseGradient], probs: Tensor) -> Tensor:
    """Return the sum of `gradients` as a dense tensor, which may be `probs`, overwritten."""
    sparse_gradients = [gradient for gradient in gradients if isinstance(gradient, SparseGradient)]
    dense_gradients = [gradient for gradient in gradients if isinstance(gradient, Tensor)]
    probs_scale = sum(gradient.probs_scale for gradient in sparse_gradients)
    total = probs.clone() if dense_gradients else probs  # a dense gradient may share memory with `probs`
    if isinstance(probs_scale, Tensor) or probs_scale != 1:
        total *= probs_scale
    for sparse_gradient in sparse_gradients:
        if sparse_gradient.constant:
            total += sparse_gradient.constant
        total.scatter_add_(1, sparse_gradient.token_ids, sparse_gradient.values)
    for dense_gradient in dense_gradients:
        total += dense_gradient
    return total
