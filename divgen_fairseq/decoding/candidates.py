"""Selects the candidates for the next token, by top-k or by sampling."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

VOCAB_BLOCK_SIZE = 64


class Candidates(NamedTuple):
    """One-token continuations of each sentence's hypotheses. Every field is [batch, candidates]."""

    scores: Tensor
    """The cumulative log-probability, including this token's."""
    beam_indices: Tensor
    """The index, within its sentence, of the hypothesis that the token continues."""
    tokens: Tensor

    def select_top(self, count: int) -> "Candidates":
        """Return each sentence's `count` highest-scoring candidates, best first."""
        scores, indices = self.scores.topk(min(count, self.scores.size(1)))
        return Candidates(scores, self.beam_indices.gather(1, indices), self.tokens.gather(1, indices))


def select_top_candidates(log_probs: Tensor, scores: Tensor, count: int) -> Candidates:
    """Select each sentence's highest-scoring continuations.

    The top entries are in the vocabulary blocks with the largest maxima. torch vectorizes a maximum but not
    top-k, so top-k runs on those blocks only.

    Args:
        log_probs: [batch, beam, vocab] log-probabilities of the next token.
        scores: [batch, beam] cumulative scores of the hypotheses.
        count: The number of candidates per sentence.

    Returns:
        The candidates, best first. One with a score of -inf may have a token id beyond the vocabulary.
    """
    batch_size, beam_size, vocab_size = log_probs.shape
    if vocab_size % VOCAB_BLOCK_SIZE:
        log_probs = torch.nn.functional.pad(log_probs, (0, -vocab_size % VOCAB_BLOCK_SIZE), value=-math.inf)
    blocks = log_probs.view(batch_size, beam_size, -1, VOCAB_BLOCK_SIZE)
    blocks_per_row = blocks.size(2)

    maxima = (_compute_block_maxima(blocks) + scores[:, :, None]).flatten(1)
    top_blocks = maxima.topk(min(count, maxima.size(1)), sorted=False).indices  # [batch, blocks]
    beam_indices = top_blocks // blocks_per_row
    entries = blocks.flatten(1, 2).gather(1, top_blocks[:, :, None].expand(-1, -1, VOCAB_BLOCK_SIZE))
    entry_scores = (entries + scores.gather(1, beam_indices)[:, :, None]).flatten(1)

    top_scores, entry_indices = entry_scores.topk(min(count, beam_size * vocab_size))
    block_indices = entry_indices // VOCAB_BLOCK_SIZE
    block_starts = (top_blocks % blocks_per_row).gather(1, block_indices) * VOCAB_BLOCK_SIZE
    tokens = block_starts + entry_indices % VOCAB_BLOCK_SIZE
    return Candidates(top_scores, beam_indices.gather(1, block_indices), tokens)


def _compute_block_maxima(blocks: Tensor) -> Tensor:
    if blocks.dtype != torch.bfloat16 or not blocks.is_cpu:
        return blocks.amax(-1)
    # torch's bf16 maximum is seven times slower than its integer maximum. As integers, negative floats
    # sort in reverse, and below all non-negative ones.
    bits = blocks.view(torch.int16)
    max_bits = bits.amax(-1)
    return torch.where(max_bits >= 0, max_bits, bits.amin(-1)).view(torch.bfloat16)


def select_top_tokens(log_probs: Tensor, count: int) -> Candidates:
    """Select the `count` most probable tokens of each row of [rows, vocab] `log_probs`, with fp32 scores."""
    zeros = log_probs.new_zeros(len(log_probs), 1, dtype=torch.float32)
    return select_top_candidates(log_probs[:, None], zeros, count)


def sample_top_k_without_replacement(log_probs: Tensor, sample_count: int, top_k: int) -> Tensor:
    """Sample tokens from each top-k distribution, and mask all other tokens in place.

    Args:
        log_probs: [..., vocab] log-probabilities. Overwritten.
        sample_count: The number of distinct tokens to sample per distribution.
        top_k: The number of most probable tokens to sample from.

    Returns:
        `log_probs`, with -inf at every token that was not sampled.
    """
    flat_log_probs = log_probs.flatten(0, -2)
    top_log_probs, _, top_tokens = select_top_tokens(flat_log_probs, top_k)
    # Gumbel-top-k: the largest perturbed log-probabilities are a sample without replacement.
    noisy_log_probs = top_log_probs - torch.empty_like(top_log_probs).exponential_().clamp_(min=1e-30).log_()
    sample_indices = noisy_log_probs.topk(min(sample_count, noisy_log_probs.size(1))).indices
    tokens = top_tokens.gather(1, sample_indices).clamp_(max=flat_log_probs.size(1) - 1)
    sample_log_probs = top_log_probs.gather(1, sample_indices).to(log_probs.dtype)
    return (
        flat_log_probs.fill_(-math.inf)
        .scatter_reduce_(1, tokens, sample_log_probs, "amax")
        .view_as(log_probs)
    )


@dataclass(frozen=True)
class Sampler:
    """Nucleus sampling if `top_p` is above 0, else top-k sampling if `top_k` is, else plain sampling."""

    top_k: int = 0
    top_p: float = 0.0

    def sample_candidates(self, log_probs: Tensor, scores: Tensor, count: int) -> Candidates:
        """Sample the same number of tokens for each hypothesis, with replacement.

        Args:
            log_probs: [batch, beam, vocab] log-probabilities of the next token.
            scores: [batch, beam] cumulative scores of the hypotheses.
            count: The number of candidates per sentence, which is a multiple of beam.
        """
        batch_size, beam_size, _ = log_probs.shape
        samples_per_row = count // beam_size
        log_probs = log_probs.flatten(0, 1)
        sorted_tokens = None
        if self.top_p > 0:
            log_probs, sorted_tokens = log_probs.float().sort(descending=True)
            # Bans and penalties remove probability mass, so `top_p` is a fraction of the remainder.
            probs = log_probs.softmax(-1)
            log_probs.masked_fill_(probs.cumsum(-1) - probs >= self.top_p, -math.inf)
        elif self.top_k > 0:
            log_probs, _, sorted_tokens = select_top_tokens(log_probs, self.top_k)

        # A hypothesis with no finite score samples an arbitrary token, and the search drops it.
        cdf = log_probs.float().softmax(-1).nan_to_num_(1.0).cumsum(-1)
        quantiles = 1 - torch.rand(len(cdf), samples_per_row, device=cdf.device)
        sample_indices = torch.searchsorted(cdf, quantiles * cdf[:, -1:])
        new_scores = log_probs.gather(1, sample_indices) + scores.view(-1, 1)
        tokens = sample_indices if sorted_tokens is None else sorted_tokens.gather(1, sample_indices)
        beam_indices = torch.arange(count, device=tokens.device) // samples_per_row
        return Candidates(
            new_scores.view(batch_size, -1), beam_indices.expand(batch_size, -1), tokens.view(batch_size, -1)
        )
