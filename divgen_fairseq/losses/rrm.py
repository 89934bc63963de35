"""The Repetition Reduction Module (RRM; Zhang et al. 2021, equations 4 to 7).

RRM compares two sums of source embeddings for each sentence. The source sum (the paper's x~) is over the
source tokens. The predicted sum (q~) is over the expected embedding that a head predicts at each target
position.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.errors import InputError
from divgen_fairseq.kernels.linear import (
    apply_projection,
    compute_weight_gradient,
    get_accumulation_dtype,
    get_compute_dtype,
    pad_vocabulary,
)
from divgen_fairseq.losses.chunked_projection import (
    ChunkedProjection,
    accumulate_gradient,
    attach_gradients,
    check_token_ids,
    iter_blocks,
    sum_segments,
)


class RRMHead(nn.Linear):
    """The paper's W_q and b_q: a linear layer from decoder states to logits over the source vocabulary.

    Args:
        in_features: The size of the decoder states.
        out_features: The size of the source vocabulary.
    """

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.zeros_(self.bias)


def _compute_cosine_distance(
    source_sum: Tensor, predicted_sum: Tensor, source_lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    # The mask gives a zero vector a distance of 1 and a gradient of 0, instead of a gradient of 1 / eps.
    is_nonzero = source_sum.any(1) & predicted_sum.any(1)
    return 1 - F.cosine_similarity(source_sum, predicted_sum) * is_nonzero


def _compute_euclidean_distance(
    source_sum: Tensor, predicted_sum: Tensor, source_lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    source_mean = source_sum / source_lengths.clamp(min=1)
    return (source_mean - predicted_sum / target_lengths.clamp(min=1)).norm(dim=1)


# Each function maps the two sums [batch_size, embedding_size] and lengths [batch_size, 1] to [batch_size].
DISTANCES: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "cosine": _compute_cosine_distance,
    "euclidean": _compute_euclidean_distance,
}


def center_embedding(embedding_weight: Tensor, counts: Tensor) -> Tensor:
    """Subtract the frequency-weighted mean embedding.

    The sums of all sentences have that mean in common, so it otherwise dominates their cosine similarity.

    Args:
        embedding_weight: [vocab_size, embedding_size].
        counts: [vocab_size]. How often each token occurs in the training sources.

    Returns:
        [vocab_size, embedding_size].
    """
    frequencies = (counts / counts.sum()).to(
        embedding_weight.device, get_accumulation_dtype(embedding_weight)
    )
    return embedding_weight - (frequencies[:, None] * embedding_weight).sum(0).to(embedding_weight.dtype)


def rrm_term(
    states: Tensor,
    head: nn.Linear,
    source_table: Tensor,
    source: Tensor,
    target: Tensor,
    *,
    pad: int,
    distance: str = "cosine",
    sentence_weights: Tensor | None = None,
    reduction: Literal["sum", "none"] = "sum",
) -> Tensor:
    """Compute the distance between each sentence's source sum and predicted sum, in chunks.

    Args:
        states: [batch_size, target_length, hidden_size]. The decoder states.
        head: The linear layer from `states` to logits over the source vocabulary.
        source_table: [source_vocab_size, embedding_size]. The source embedding matrix.
        source: [batch_size, source_length]. The source token ids.
        target: [batch_size, target_length]. The target token ids, used only to locate the padding.
        pad: The value in `source` and `target` that marks the positions to skip.
        distance: "cosine", or "euclidean" between the two sums divided by their lengths.
        sentence_weights: [batch_size]. A factor for each distance, or None for 1.
        reduction: "sum", or "none", which is not differentiable and requires `torch.no_grad()`.

    Returns:
        The sum of the distances, or with `reduction="none"` the distances [batch_size], in at least fp32.
    """
    if distance not in DISTANCES:
        raise InputError(f"distance must be one of {', '.join(DISTANCES)}, but is {distance!r}")
    if reduction not in ("sum", "none"):
        raise InputError(f"reduction must be 'sum' or 'none', but is {reduction!r}")
    if ((target < 0) & (target != pad)).any():
        raise InputError(
            f"target contains a negative id other than pad={pad}. Pad source and target with pad."
        )
    source_mask, target_mask = source != pad, target != pad
    batch_indices, positions = target_mask.nonzero(as_tuple=True)  # [token_count]
    token_states = states.flatten(0, 1).index_select(0, batch_indices * target.size(1) + positions)
    vocab_size = len(source_table)
    head_weight, head_bias, source_table = _pad_parameters(head, source_table, get_compute_dtype(states))
    projection = ChunkedProjection(token_states, head_weight, head_bias)
    requires_grad = projection.requires_grad or (torch.is_grad_enabled() and source_table.requires_grad)
    if requires_grad and reduction == "none":
        raise InputError("reduction='none' is not differentiable. Call rrm_term under torch.no_grad().")
    dtype, accumulation_dtype = projection.dtype, get_accumulation_dtype(states)
    source_batch_indices, source_positions = source_mask.nonzero(as_tuple=True)
    source_ids = source[source_batch_indices, source_positions]
    check_token_ids("source", source_ids, vocab_size, pad)
    source_lengths, target_lengths = source_mask.sum(1, keepdim=True), target_mask.sum(1, keepdim=True)
    cpu_target_lengths = target_lengths.flatten().cpu()

    with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
        embedding_weight = source_table.detach().to(dtype)
        source_sums = embedding_weight.new_zeros(len(source), source_table.size(1), dtype=accumulation_dtype)
        source_sums.index_add_(0, source_batch_indices, source_table[source_ids].to(accumulation_dtype))
        distances, loss = source_sums.new_zeros(len(source)), source_sums.new_zeros(())
        grad_source_sums, grad_embedding = torch.zeros_like(source_sums), None
        for batch_slice, token_slice in _split_batch(cpu_target_lengths.tolist(), projection.chunk_size):
            probs = projection.compute_logits(token_slice)
            torch.softmax(probs, 1, out=probs)
            expected_counts = sum_segments(probs, cpu_target_lengths[batch_slice])  # [sentences, vocab_size]
            source_sum = source_sums[batch_slice]
            predicted_sum = apply_projection(expected_counts, embedding_weight.t()).to(accumulation_dtype)
            with torch.set_grad_enabled(requires_grad):
                distance_inputs = (source_sum.requires_grad_(), predicted_sum.requires_grad_())
                chunk_distances = DISTANCES[distance](
                    *distance_inputs, source_lengths[batch_slice], target_lengths[batch_slice]
                )
                if sentence_weights is not None:
                    chunk_distances = chunk_distances * sentence_weights[batch_slice]
                chunk_loss = chunk_distances.sum()
            distances[batch_slice] = chunk_distances
            loss += chunk_loss
            if requires_grad:
                grad_source_sums[batch_slice], grad_predicted = torch.autograd.grad(
                    chunk_loss, distance_inputs
                )
                grad_embedding = accumulate_gradient(
                    grad_embedding, compute_weight_gradient(expected_counts, grad_predicted.to(dtype))
                )
                sentence_indices = batch_indices[token_slice] - batch_slice.start
                _backpropagate_predicted_sum(
                    projection, token_slice, probs, embedding_weight, grad_predicted, sentence_indices
                )
            del probs  # free it before the next chunk is allocated
        if grad_embedding is not None:
            grad_embedding.index_add_(0, source_ids, grad_source_sums[source_batch_indices])
    if reduction == "none":
        return distances
    return attach_gradients(loss, (source_table, grad_embedding), *projection.get_gradients())


def _pad_parameters(
    head: nn.Linear, source_table: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the head's weight and bias and `source_table`, padded with tokens of probability 0."""
    if head.bias is None:
        return head.weight, None, source_table
    bias = pad_vocabulary(head.bias, dtype, -math.inf)
    return pad_vocabulary(head.weight, dtype), bias, pad_vocabulary(source_table, dtype)


def _split_batch(lengths: list[int], chunk_size: int) -> Iterator[tuple[slice, slice]]:
    """Yield the sentence slice and token slice of each chunk, with about equal token counts.

    A chunk contains complete sentences, because each token's gradient depends on its entire sentence.
    """
    token_count = sum(lengths)
    mean_chunk_size = token_count / max(-(-token_count // chunk_size), 1)
    batch_start = token_start = token_stop = 0
    for batch_stop, length in enumerate(lengths, 1):
        token_stop += length
        if token_stop - token_start >= mean_chunk_size or batch_stop == len(lengths):
            yield slice(batch_start, batch_stop), slice(token_start, token_stop)
            batch_start, token_start = batch_stop, token_stop


def _backpropagate_predicted_sum(
    projection: ChunkedProjection,
    token_slice: slice,
    probs: Tensor,
    embedding_weight: Tensor,
    grad_predicted: Tensor,
    sentence_indices: Tensor,
) -> None:
    """Backpropagate the gradient of a chunk's predicted sums through the softmax and the head.

    Args:
        projection: The head's projection.
        token_slice: The chunk's range among the non-padding tokens.
        probs: [padded_chunk_size, vocab_size]. Overwritten with the gradient of the logits.
        embedding_weight: [vocab_size, embedding_size].
        grad_predicted: [sentence_count, embedding_size].
        sentence_indices: [chunk_size]. Each token's row of `grad_predicted`.
    """
    token_weights = None
    if projection.gradient_scale != 1:
        # The gradient is proportional to 1 / |predicted_sum|, so with an untrained head scaling it would
        # overflow. Normalize it first, and restore its norm through the token weights.
        gradient_norms = grad_predicted.norm(dim=1).clamp(min=1)
        grad_predicted = grad_predicted * (projection.gradient_scale / gradient_norms[:, None])
        token_weights = gradient_norms[sentence_indices]
    grad_counts = apply_projection(grad_predicted.to(projection.dtype), embedding_weight)
    for block in iter_blocks(probs[: len(sentence_indices)]):
        block_probs, grad_probs = probs[block], grad_counts.index_select(0, sentence_indices[block])
        block_probs.copy_(torch._softmax_backward_data(grad_probs, block_probs, 1, block_probs.dtype))
    projection.backpropagate_chunk(token_slice, probs, token_weights)
