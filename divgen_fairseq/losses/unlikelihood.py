"""Token-level unlikelihood (Welleck et al. 2019), which penalizes the probability of earlier tokens."""

import torch
from torch import Tensor

from divgen_fairseq.losses.logit_loss import ChunkLoss, LogitChunk, SparseGradient

# The lower bound on 1 - p, as in the authors' code. It keeps the loss finite when p is 1.
MIN_COMPLEMENT = 1e-5


class UnlikelihoodLoss:
    """A `LogitLoss`: `alpha` times the sum of -log(1 - p) over each position's negative candidates.

    The negative candidates are the distinct earlier tokens of the sentence, except the position's own target.
    The metric "unlikelihood_loss" is the sum without `alpha`.

    Args:
        target: [batch_size, target_length]. The target token ids of the batch.
        pad: The padding value in `target`.
        alpha: The weight of the loss.
    """

    def __init__(self, target: Tensor, pad: int, alpha: float) -> None:
        self._alpha = alpha
        token_mask = target != pad
        self._target = target.masked_fill(~token_mask, 0)  # `pad` may be an invalid index, such as -100
        self._batch_indices, self._positions = token_mask.nonzero(as_tuple=True)  # [token_count]
        sorted_ids, sort_indices = target.sort(dim=1, stable=True)
        is_new_id = sorted_ids.diff(dim=1, prepend=sorted_ids[:, :1] - 1) != 0
        self._is_first_occurrence = torch.empty_like(is_new_id).scatter_(1, sort_indices, is_new_id)
        self._is_first_occurrence &= token_mask
        self._all_positions = torch.arange(target.size(1), device=target.device)

    def __call__(self, chunk: LogitChunk) -> ChunkLoss:
        batch_indices = self._batch_indices[chunk.token_slice]
        positions = self._positions[chunk.token_slice, None]
        token_ids = self._target[batch_indices]  # [chunk_size, target_length]
        is_candidate = self._is_first_occurrence[batch_indices] & (self._all_positions < positions)
        is_candidate &= token_ids != chunk.target[:, None]
        candidate_probs = chunk.probs.gather(1, token_ids) * is_candidate
        complement = (1 - candidate_probs).clamp(min=MIN_COMPLEMENT)
        unlikelihood = -complement.log().sum(1)
        # The gradient of -log(1 - p) is p / (1 - p) * (one_hot - probs), and 0 where the clamp is active.
        odds = self._alpha * candidate_probs / complement * (complement > MIN_COMPLEMENT)
        gradient = SparseGradient(-odds.sum(1, keepdim=True), token_ids, odds)
        return ChunkLoss(self._alpha * unlikelihood, gradient, {"unlikelihood_loss": unlikelihood})
