"""Label-smoothed cross-entropy, and its inverse token frequency (ITF) weights (Nakamura et al. 2018)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.losses.logit_loss import (
    ChunkLoss,
    LogitChunk,
    LogitLoss,
    SparseGradient,
    apply_logit_losses,
)
from divgen_fairseq.losses.unlikelihood import UnlikelihoodLoss


class CrossEntropy(NamedTuple):
    """Scalar sums over the non-padding tokens. Losses are in nats and at least fp32.

    Attributes:
        loss: The smoothed and weighted loss, including `extra_losses`. The only differentiable field.
        weight: The sum of the class weights, by which to divide `loss` for a mean.
        nll: The negative log-likelihood, without smoothing or weights.
        correct: The number of targets that are the argmax, or None without `count_correct`.
        extra_metrics: The metrics that `extra_losses` report.
    """

    loss: Tensor
    weight: Tensor
    nll: Tensor
    correct: Tensor | None
    extra_metrics: dict[str, Tensor]


def cross_entropy(
    states: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    *,
    pad: int,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    unlikelihood_alpha: float = 0.0,
    extra_losses: Sequence[LogitLoss] = (),
    count_correct: bool = False,
) -> CrossEntropy:
    """Compute the cross-entropy of the logits `states @ weight.T + bias`, in chunks.

    Args:
        states: [..., hidden_size]. If `weight` is None, the logits themselves.
        weight: [vocab_size, hidden_size], or None.
        bias: [vocab_size], or None.
        target: [...]. The target token ids.
        pad: The value in `target` that marks the positions to skip. It may be outside the vocabulary.
        label_smoothing: The probability mass that is divided among the non-target classes, as in fairseq.
        class_weights: [vocab_size]. Each token's loss is multiplied by the weight of its target.
        unlikelihood_alpha: Above 0, adds `UnlikelihoodLoss` to `extra_losses`. `target` must then be 2-D.
        extra_losses: Other losses on the same logits, added to each token's loss before it is weighted.
        count_correct: Whether to count the targets that are the argmax.

    Returns:
        The sums over the batch.
    """
    if unlikelihood_alpha:
        extra_losses = [*extra_losses, UnlikelihoodLoss(target, pad, unlikelihood_alpha)]
    chunk_loss = partial(compute_cross_entropy, label_smoothing=label_smoothing, count_correct=count_correct)
    loss, weight_sum, metrics = apply_logit_losses(
        [*extra_losses, chunk_loss], states, weight, bias, target, pad=pad, class_weights=class_weights
    )
    nll, correct_count = metrics.pop("nll_loss"), metrics.pop("n_correct", None)
    return CrossEntropy(loss, weight_sum, nll, correct_count, metrics)


def compute_cross_entropy(
    chunk: LogitChunk, label_smoothing: float = 0.0, count_correct: bool = False
) -> ChunkLoss:
    """Compute the label-smoothed cross-entropy of one chunk. This function is a `LogitLoss`.

    Args:
        chunk: The logits and their targets.
        label_smoothing: The probability mass that is divided among the non-target classes.
        count_correct: Whether to report the metric "n_correct" in addition to "nll_loss".

    Returns:
        The loss, gradient and metrics of each token.
    """
    logits, target_ids = chunk.logits, chunk.target[:, None]
    target_weight, smoothing_per_class = _get_smoothing_weights(label_smoothing, logits.size(1))
    # The maximum probability cannot underflow, so it gives logsumexp without a second exponential.
    log_normalizer = logits.amax(1) - chunk.probs.amax(1).log_()
    target_logits = logits.gather(1, target_ids)
    nll = log_normalizer - target_logits.squeeze(1)
    loss = compute_smoothed_loss(logits, log_normalizer, nll, label_smoothing)
    metrics = {"nll_loss": nll}
    if count_correct:  # comparing the target's logit with the maximum would overcount: bf16 logits often tie
        metrics["n_correct"] = logits.argmax(1) == chunk.target
    target_gradient = torch.full_like(target_logits, -target_weight)
    return ChunkLoss(loss, SparseGradient(1.0, target_ids, target_gradient, -smoothing_per_class), metrics)


def compute_smoothed_loss(
    logits: Tensor, log_normalizer: Tensor, nll: Tensor, label_smoothing: float
) -> Tensor:
    """Apply label smoothing to each token's negative log-likelihood.

    Args:
        logits: [token_count, vocab_size].
        log_normalizer: [token_count]. The logsumexp of `logits`.
        nll: [token_count]. The negative log-likelihood of the targets.
        label_smoothing: The probability mass that is divided among the non-target classes.

    Returns:
        [token_count].
    """
    if not label_smoothing:
        return nll
    vocab_size = logits.size(1)
    target_weight, smoothing_per_class = _get_smoothing_weights(label_smoothing, vocab_size)
    return target_weight * nll + smoothing_per_class * (vocab_size * log_normalizer - logits.sum(1))


def _get_smoothing_weights(label_smoothing: float, vocab_size: int) -> tuple[float, float]:
    """Return the additional probability of the target, and the probability that every class gets."""
    smoothing_per_class = label_smoothing / max(vocab_size - 1, 1)
    return 1 - label_smoothing - smoothing_per_class, smoothing_per_class


def itf_weights(counts: Tensor, exponent: float) -> Tensor:
    """Compute the class weights `counts ** -exponent`, scaled to a mean of 1 over the counted tokens.

    The scale cancels in the ITF loss. It preserves the relative size of any term that is added to that loss.

    Args:
        counts: [vocab_size]. How often each token is a training target. A count of 0 is treated as 1.
        exponent: The paper's lambda. 0 gives equal weights.

    Returns:
        [vocab_size], in fp32.
    """
    counts = counts.double()
    log_weights = -exponent * counts.clamp(min=1).log()
    log_mean = (log_weights + counts.log()).logsumexp(0) - counts.sum().log() if counts.any() else 0.0
    return torch.exp(log_weights - log_mean).float()
