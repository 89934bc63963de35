"""Hides forced decoder prompts, such as a language tag, from logits processors.

A search forces a prompt one step at a time, and the prompts of a batch may differ in length. A processor
expects that all of its sentences begin in the same step, with one start token and one hypothesis each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from divgen_fairseq.decoding.candidates import Candidates
from divgen_fairseq.decoding.incremental.base import BeamReorder, IncrementalDecoder
from divgen_fairseq.decoding.processors.base import LogitsProcessor


class PrefilledDecoder:
    """An `IncrementalDecoder` whose hypotheses all follow the same tokens.

    Args:
        decoder: A decoder that has not run a step.
        prefix: [batch, 1, length] tokens that precede the start token of `compute_logits`.
    """

    def __init__(self, decoder: IncrementalDecoder, prefix: Tensor) -> None:
        self._decoder, self._prefix = decoder, prefix[:1]
        identity = BeamReorder(torch.arange(len(prefix), device=prefix.device)[:, None], None)
        for length in range(1, prefix.size(2) + 1):
            decoder.compute_logits(prefix[:, :, :length])
            decoder.reorder_state(identity)

    def compute_logits(self, tokens: Tensor) -> Tensor:
        return self._decoder.compute_logits(
            torch.cat([self._prefix.expand(*tokens.shape[:2], -1), tokens], 2)
        )

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._decoder.reorder_state(reorder)


@dataclass
class _Group:
    """Unfinished sentences that share a processor."""

    processor: LogitsProcessor
    prompt_length: int
    rows: list[int]
    """Their indices in the initial batch."""
    indices: Tensor
    """Their indices in the current batch."""
    beam_size: int = 0
    """The number of hypotheses per sentence in the processor's last call, or 0 before its first."""


class PromptSkippingProcessor(LogitsProcessor):
    """Runs one instance of a rule for each group of sentences, from the step in which their prompts end.

    The last token of the prompt becomes the instance's start token.

    Args:
        build_processor: Builds the rule for some indices of the initial batch.
        row_groups: A partition of those indices. The prompts of a group have equal lengths.
        prompt_lengths: The length of each sentence's prompt, with the start token.
        device: The device of the search.
    """

    def __init__(
        self,
        build_processor: Callable[[list[int]], LogitsProcessor],
        row_groups: Sequence[list[int]],
        prompt_lengths: Sequence[int],
        device: torch.device,
    ) -> None:
        self._build_processor, self._rows, self._beam_size = (
            build_processor,
            list(range(len(prompt_lengths))),
            1,
        )
        self._groups = [
            _Group(build_processor(rows), prompt_lengths[rows[0]], rows, torch.tensor(rows, device=device))
            for rows in row_groups
        ]
        processor = self._groups[0].processor
        self.disables_early_stopping = processor.disables_early_stopping
        self.extra_candidate_count = processor.extra_candidate_count  # type: ignore[misc]

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        scores = scores.float().unflatten(0, (len(self._rows), -1))
        for group, group_tokens in self._iter_started_groups(tokens):
            group_scores = scores[group.indices, : group.beam_size].flatten(0, 1)
            group_scores = group.processor(group_tokens, group_scores)
            scores[group.indices] = group_scores.unflatten(0, (-1, group.beam_size))
        return scores.flatten(0, 1)

    def rescore_candidates(self, tokens: Tensor, candidates: Candidates, log_probs: Tensor) -> Candidates:
        scores = candidates.scores.clone()
        for group, group_tokens in self._iter_started_groups(tokens):
            selected = Candidates(*(field[group.indices] for field in candidates))
            selected.beam_indices.clamp_(max=group.beam_size - 1)
            rescored = group.processor.rescore_candidates(group_tokens, selected, log_probs[group.indices])
            scores[group.indices] = rescored.scores
        return candidates._replace(scores=scores)

    def reorder_state(self, reorder: BeamReorder) -> None:
        if reorder.batch_indices is not None:
            self._rows = [self._rows[index] for index in reorder.batch_indices.tolist()]
        index_by_row = {row: index for index, row in enumerate(self._rows)}
        self._groups = [group for group in self._groups if not index_by_row.keys().isdisjoint(group.rows)]
        for group in self._groups:
            kept_indices = [index for index, row in enumerate(group.rows) if row in index_by_row]
            has_shrunk = len(kept_indices) < len(group.rows)
            group.rows = [group.rows[index] for index in kept_indices]
            group.indices = group.indices.new_tensor([index_by_row[row] for row in group.rows])
            if group.beam_size:
                batch_indices = group.indices.new_tensor(kept_indices)
                parents = (reorder.beam_indices[group.indices] % self._beam_size).clamp_(
                    max=group.beam_size - 1
                )
                parents += batch_indices[:, None] * group.beam_size
                group.processor.reorder_state(BeamReorder(parents, batch_indices if has_shrunk else None))
            elif has_shrunk:  # a prompt contained EOS, or exceeded the maximum length
                group.processor = self._build_processor(group.rows)

    def _iter_started_groups(self, tokens: Tensor) -> Iterator[tuple[_Group, Tensor]]:
        """Yield each group whose prompts have ended, with the `tokens` that its processor takes."""
        tokens = tokens.unflatten(0, (len(self._rows), -1))
        self._beam_size = tokens.size(1)
        for group in self._groups:
            if tokens.size(2) >= group.prompt_length:
                # When a prompt ends, the other hypotheses equal the first one or have a score of -inf.
                group.beam_size = self._beam_size if tokens.size(2) > group.prompt_length else 1
                yield group, tokens[group.indices, : group.beam_size, group.prompt_length - 1 :].flatten(0, 1)
