"""`--diverse-beam-groups` crashes or gives wrong n-best lists.

Upstream uses a sentence's id as its index in the batch. It also proposes no replacement for a hypothesis that
ends, so that hypothesis continues past EOS and is listed again, and the others move to another group.
"""

import math
from typing import Any

import torch
from fairseq.search import DiverseBeamSearch
from torch import Tensor

from divgen_fairseq.decoding.candidates import select_top_candidates
from divgen_fairseq.errors import InputError


def _search_groups(
    self: DiverseBeamSearch, step: int, lprobs: Tensor, scores: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Search each group in turn, with fairseq's penalty for the tokens that earlier groups chose.

    Group g has the beam indices g, g + groups, ..., and contributes beam / groups finished hypotheses.

    Args:
        step: The number of tokens generated so far.
        lprobs: [sentences, beam, vocabulary] log-probabilities of the next token.
        scores: [sentences, beam, step] cumulative scores.

    Returns:
        Scores, tokens and parent beam indices, each [sentences, 2 * beam]. The candidates that end come
        first, then those that continue, by beam index.
    """
    batch_size, beam_size, vocabulary_size = lprobs.shape
    group_count, group_size = self.num_groups, beam_size // self.num_groups
    if beam_size % group_count:
        raise InputError(f"--beam {beam_size} must be a multiple of --diverse-beam-groups {group_count}")
    if step == 0:
        self.group_overlap = lprobs.new_zeros(batch_size, group_count, group_count, dtype=torch.float32)
        self.finished_counts = lprobs.new_zeros(batch_size, group_count, dtype=torch.long)

    candidates: list[tuple[Tensor, ...]] = []  # per group, each [sentences, 2 * group_size]
    for group in range(group_count):
        group_lprobs = lprobs[:, group::group_count]
        if candidates:
            penalty = lprobs.new_zeros(batch_size, vocabulary_size)
            for earlier_group, (earlier_scores, earlier_tokens, _) in enumerate(candidates):
                weights = (1 + self.group_overlap[:, group, earlier_group, None]) * (
                    earlier_scores > -math.inf
                )
                penalty.scatter_add_(1, earlier_tokens, weights.to(penalty))
            group_lprobs = torch.add(group_lprobs, penalty[:, None], alpha=self.diversity_strength)
        if step == 0:  # all hypotheses are equal
            group_lprobs, group_scores = group_lprobs[:, :1], lprobs.new_zeros(batch_size, 1)
        else:
            group_scores = scores[:, group::group_count, step - 1]
        top_scores, parents, tokens = select_top_candidates(
            group_lprobs.contiguous(), group_scores, 2 * group_size
        )
        tokens = tokens.clamp(max=vocabulary_size - 1)
        is_eos = tokens == self.eos
        is_ending = (is_eos & (top_scores > -math.inf))[:, :group_size]
        is_ending &= self.finished_counts[:, group, None] + is_ending.cumsum(1) <= group_size
        self.finished_counts[:, group] += is_ending.sum(1)
        is_complete = self.finished_counts[:, group, None] == group_size

        next_scores, columns = top_scores.masked_fill(is_eos | is_complete, -math.inf).topk(group_size)
        columns = torch.cat([torch.arange(group_size, device=columns.device).expand_as(columns), columns], 1)
        # The first `group_size` candidates end, and the others continue.
        candidates.append(
            (
                torch.cat([top_scores[:, :group_size].masked_fill(~is_ending, -math.inf), next_scores], 1),
                tokens.gather(1, columns),
                parents.gather(1, columns) * group_count + group,
            )
        )

    all_scores, all_tokens, all_parents = (torch.stack(field, 2) for field in zip(*candidates, strict=True))
    next_tokens = all_tokens[:, group_size:]  # [sentences, group_size, groups]
    overlap = (next_tokens[:, :, None] == next_tokens[:, :, :, None]).sum(1)
    self.group_overlap = self.diversity_discount * (self.group_overlap + overlap)

    # fairseq continues the first `beam` candidates that do not end, so unused ending slots go last.
    is_unused = all_scores.flatten(1) == -math.inf
    is_unused[:, beam_size:] = False
    order = is_unused.to(torch.int8).argsort(dim=1, stable=True)
    fields = [field.flatten(1).gather(1, order) for field in (all_scores, all_tokens, all_parents)]
    return fields[0], fields[1], fields[2]


def _prune_sentences(self: DiverseBeamSearch, batch_idxs: Tensor) -> None:
    self.group_overlap = self.group_overlap[batch_idxs]
    self.finished_counts = self.finished_counts[batch_idxs]


def install_patches() -> None:
    DiverseBeamSearch.step = _search_groups
    DiverseBeamSearch.prune_sentences = _prune_sentences
