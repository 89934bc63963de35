"""The interface between the beam search and a model: next-token logits and state reordering."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class BeamReorder(NamedTuple):
    """The hypotheses that continue to the next step.

    Attributes:
        beam_indices: [batch_size, beam_size]. The parent of each hypothesis, as an index into the previous
            step's flattened (batch, beam) dimension.
        batch_indices: [batch_size]. The index of each remaining sentence in the previous step's batch, or
            None if no sentence was removed.
    """

    beam_indices: Tensor
    batch_indices: Tensor | None


class IncrementalDecoder(Protocol):
    """A model with its decoding cache for one batch. The first step has one hypothesis per sentence."""

    def compute_logits(self, tokens: Tensor) -> Tensor:
        """Run one decoding step. Called once for each length, in increasing order.

        Args:
            tokens: [batch_size, beam_size, length]. The hypotheses, including the start token.

        Returns:
            Next-token logits [batch_size * beam_size, vocab_size], which the caller may overwrite. The last
            dimension may be padded with -inf.
        """

    def reorder_state(self, reorder: BeamReorder) -> None:
        """Reorder the cache to match the hypotheses of the next step.

        Args:
            reorder: The parent of each hypothesis, and the remaining sentences.
        """


def compute_next_log_probs(
    ensemble: Sequence[IncrementalDecoder], tokens: Tensor, temperature: float = 1.0
) -> Tensor:
    """Run one step of each decoder and average their distributions.

    Args:
        ensemble: One incremental decoder per model.
        tokens: [batch_size, beam_size, length]. The hypotheses, including the start token.
        temperature: Divisor of each model's logits.

    Returns:
        Log of the mean next-token probabilities, [batch_size * beam_size, vocab_size].
    """
    model_log_probs = []
    for decoder in ensemble:
        logits = decoder.compute_logits(tokens)
        if logits.dtype == torch.float16 or not logits.is_cpu:  # bf16 is faster than fp32 only on a CPU
            logits = logits.float()
        if temperature != 1:
            logits = logits.float() / temperature
        model_log_probs.append(torch.log_softmax(logits, -1, out=logits))
    if len(model_log_probs) == 1:
        return model_log_probs[0]
    vocab_size = min(log_probs.size(1) for log_probs in model_log_probs)
    stacked_log_probs = torch.stack([log_probs[:, :vocab_size].float() for log_probs in model_log_probs])
    return stacked_log_probs.logsumexp(0) - math.log(len(model_log_probs))
