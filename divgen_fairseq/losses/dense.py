"""Cross-entropy and RRM on padded batches, for `torch.compile` and CUDA graphs.

Padding is computed and gets weight 0, so no shape depends on the data and no value is read on the host.
Autograd differentiates these functions, and stores the logits of the entire batch. Token ids are not checked.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.kernels.linear import get_accumulation_dtype, get_compute_dtype, linear, pad_vocabulary
from divgen_fairseq.losses.cross_entropy import CrossEntropy, compute_smoothed_loss
from divgen_fairseq.losses.rrm import DISTANCES


def _compute_logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Map [batch_size, length, hidden_size] to [batch_size * length, vocab_size], in at least fp32."""
    dtype = get_compute_dtype(states)
    padded_bias = None if bias is None else pad_vocabulary(bias.to(dtype), dtype)
    logits = linear(states.flatten(0, 1), pad_vocabulary(weight.to(dtype), dtype), padded_bias)
    return logits[:, : len(weight)].to(get_accumulation_dtype(states))


def compute_dense_cross_entropy(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    pad: int,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    count_correct: bool = False,
) -> CrossEntropy:
    """Compute `cross_entropy` with static shapes.

    Args:
        states: [batch_size, target_length, hidden_size], finite at padding.
        weight: [vocab_size, hidden_size].
        bias: [vocab_size], or None.
        target: [batch_size, target_length]. The target token ids.
        pad: The id in `target` that marks the positions to skip. It must be in the vocabulary.
        label_smoothing: The probability mass that is divided among the non-target classes.
        class_weights: [vocab_size]. Each token's loss is multiplied by the weight of its target.
        count_correct: Whether to count the targets that are the argmax.

    Returns:
        The sums over the batch.
    """
    logits, target = _compute_logits(states, weight, bias), target.flatten()
    token_mask = target != pad
    # A compiler can fuse the backward pass of this masked sum, but not the scatter that a gather needs.
    is_target = torch.arange(logits.size(1), device=target.device) == target[:, None]
    log_normalizer = logits.logsumexp(1)
    nll = log_normalizer - logits.where(is_target, 0).sum(1)
    token_losses = compute_smoothed_loss(logits, log_normalizer, nll, label_smoothing)
    token_weights = token_mask.to(logits.dtype)
    if class_weights is not None:
        token_weights = token_weights * class_weights[target]
    correct_count = ((logits.argmax(1) == target) & token_mask).sum() if count_correct else None
    loss = (token_weights * token_losses).sum()
    return CrossEntropy(loss, token_weights.sum(), (nll.detach() * token_mask).sum(), correct_count, {})


def compute_dense_rrm_term(
    states: Tensor,
    head: nn.Linear,
    source_table: Tensor,
    source: Tensor,
    target: Tensor,
    *,
    pad: int,
    distance: str = "cosine",
    sentence_weights: Tensor | None = None,
) -> Tensor:
    """Compute `rrm_term` with static shapes.

    Args:
        states: [batch_size, target_length, hidden_size]. The decoder states, finite at padding.
        head: The linear layer from `states` to logits over the source vocabulary.
        source_table: [source_vocab_size, embedding_size]. The source embedding matrix.
        source: [batch_size, source_length]. The source token ids.
        target: [batch_size, target_length]. The target token ids, used only to locate the padding.
        pad: The id in `source` and `target` that marks the positions to skip. It must be in the vocabulary.
        distance: A key of `DISTANCES`.
        sentence_weights: [batch_size]. A factor for each distance, or None for 1.

    Returns:
        The sum of the distances, in at least fp32.
    """
    dtype = get_compute_dtype(states)
    source_mask, target_mask = (source != pad)[:, :, None], (target != pad)[:, :, None]
    probs = _compute_logits(states, head.weight, head.bias).softmax(1).unflatten(0, target.shape)
    expected_counts = (probs * target_mask).sum(1).to(dtype)  # [batch_size, source_vocab_size]
    predicted_sum = pad_vocabulary(expected_counts.t(), dtype).t() @ pad_vocabulary(
        source_table.to(dtype), dtype
    )
    source_sum = (F.embedding(source, source_table) * source_mask).sum(1, dtype=probs.dtype)
    distances = DISTANCES[distance](
        source_sum, predicted_sum.to(probs.dtype), source_mask.sum(1), target_mask.sum(1)
    )
    return (distances if sentence_weights is None else distances * sentence_weights).sum()
