"""Greedy search, beam search and sampling in one loop that finishes and ranks hypotheses like fairseq."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.decoding.candidates import (
    Candidates,
    Sampler,
    sample_top_k_without_replacement,
    select_top_candidates,
)
from divgen_fairseq.decoding.first_hypothesis_filter import FirstHypothesisFilter
from divgen_fairseq.decoding.incremental.base import BeamReorder, IncrementalDecoder, compute_next_log_probs
from divgen_fairseq.decoding.processors.base import LogitsProcessor, apply_processors


@dataclass(frozen=True)
class SearchConfig:
    """The special token ids and options of `run_search`. Undocumented fields are as in fairseq."""

    pad: int
    eos: int
    unk: int
    beam_size: int = 5
    min_length: int = 1
    length_penalty: float = 1.0
    unk_penalty: float = 0.0
    temperature: float = 1.0
    sampler: Sampler | None = None
    """None for beam search."""
    length_offset: float = 0.0
    """See `compute_length_divisor`."""
    beam_sample_top_k: int = 0
    """Above 0, each hypothesis has only `beam_size` candidates, sampled from this many top tokens."""
    rrm_search_top_k: int = 0
    """Above 0, search as the RRM authors' dialogue code does.

    `temperature` and a filter to this many tokens apply to the first hypothesis only. A hypothesis that ends
    is not replaced in that step, and a sentence is complete when its first hypothesis ends. At the length
    limit, EOS takes the score of the best token.
    """


class Hypothesis(NamedTuple):
    """A finished hypothesis."""

    tokens: Tensor
    """[length] tokens, without the start token and with EOS."""
    token_scores: Tensor
    """[length] log-probability of each token, after the logits processors."""
    score: Tensor
    """The sum of `token_scores`, divided by `compute_length_divisor`."""


def compute_length_divisor(length: int, penalty: float, offset: float) -> float:
    """Return fairseq's `length ** penalty` at `offset` 0, and the divisor of Wu et al. (2016) at 5."""
    return ((offset + length) / (offset + 1)) ** penalty


class _FinishedHypotheses:
    """The finished hypotheses of one sentence.

    With `early_stopping`, as in fairseq, the search stops once `beam_size` hypotheses have finished, even if
    all are worse than an active one. Without it, the search continues until no active hypothesis has a
    higher cumulative score than the best finished one.
    """

    def __init__(self, beam_size: int, early_stopping: bool) -> None:
        self._beam_size, self._early_stopping = beam_size, early_stopping
        self._entries: list[tuple[float, Hypothesis]] = []
        self._best_cumulative_score = -math.inf

    def add_hypothesis(
        self, hypothesis: Hypothesis, normalized_score: float, cumulative_score: float
    ) -> None:
        if not self._early_stopping or len(self._entries) < self._beam_size:
            self._entries.append((normalized_score, hypothesis))
            self._best_cumulative_score = max(self._best_cumulative_score, cumulative_score)

    def should_continue(self, best_active_score: float) -> bool:
        if len(self._entries) < self._beam_size:
            return best_active_score > -math.inf
        return not self._early_stopping and best_active_score > self._best_cumulative_score

    def list_best(self) -> list[Hypothesis]:
        entries = sorted(self._entries, key=lambda entry: -entry[0])
        return [hypothesis for _, hypothesis in entries[: self._beam_size]]


@torch.no_grad()
def run_search(
    decoders: Sequence[IncrementalDecoder],
    start_tokens: Tensor,
    max_lengths: Sequence[int],
    config: SearchConfig,
    processors: Sequence[LogitsProcessor] = (),
    prefix_tokens: Tensor | None = None,
) -> list[list[Hypothesis]]:
    """Decode one batch.

    Args:
        decoders: One decoder for each model of the ensemble.
        start_tokens: [batch] first decoder inputs.
        max_lengths: Each sentence's maximum number of tokens, not counting EOS.
        config: The search options.
        processors: Applied in order to the ensemble's log-probabilities, after the length and prefix
            constraints.
        prefix_tokens: [batch, length] tokens that the hypotheses must begin with, padded on the right.

    Returns:
        Up to `config.beam_size` hypotheses for each sentence, best first.
    """
    beam_size, device = config.beam_size, start_tokens.device
    is_rrm_search = config.rrm_search_top_k > 0
    vocab_processors, candidate_processors = _split_processors(processors, config)
    early_stopping = not (is_rrm_search or any(processor.disables_early_stopping for processor in processors))
    results = [_FinishedHypotheses(beam_size, early_stopping) for _ in range(len(start_tokens))]
    active_results = list(results)  # of the sentences that are still in the batch
    tokens = start_tokens.view(-1, 1, 1)  # [batch, beam, length]; beam is 1 in the first step
    score_history = torch.zeros(tokens.shape, device=device)  # the cumulative score after each token
    scores = score_history[:, :, 0]

    for step in range(max(max_lengths) + 1):
        batch_size, active_beam_size = scores.shape
        log_probs = compute_next_log_probs(decoders, tokens, 1.0 if is_rrm_search else config.temperature)
        if is_rrm_search:
            log_probs = log_probs.float()
            top_k_filter = FirstHypothesisFilter(
                log_probs.unflatten(0, scores.shape), config.rrm_search_top_k, config.temperature
            )
        at_limit = torch.tensor(max_lengths, device=device) == step if step in max_lengths else None
        forced_tokens = None
        if prefix_tokens is not None and step < prefix_tokens.size(1):
            forced_tokens = prefix_tokens[:, step]
            if at_limit is not None:
                forced_tokens = forced_tokens.masked_fill(at_limit, config.pad)
        _apply_constraints(log_probs, tokens, None if is_rrm_search else at_limit, forced_tokens, config)
        tokens, score_history = tokens.flatten(0, 1), score_history.flatten(0, 1)
        log_probs = apply_processors(vocab_processors, tokens, log_probs).unflatten(0, scores.shape)
        if is_rrm_search:
            top_k_filter.mask_tokens(log_probs)
        candidates = _select_candidates(log_probs, tokens, scores, config, candidate_processors)
        if is_rrm_search:
            candidates = Candidates(*(field[:, :beam_size] for field in candidates))
            if at_limit is not None:
                candidates.tokens.masked_fill_(at_limit[:, None], config.eos)

        beam_offsets = torch.arange(0, batch_size * active_beam_size, active_beam_size, device=device)
        beam_indices = candidates.beam_indices + beam_offsets[:, None]
        is_eos = candidates.tokens == config.eos
        # As in fairseq, a hypothesis finishes only if EOS is among its sentence's top `beam_size` candidates.
        eos_indices = (is_eos & (candidates.scores > -math.inf))[:, :beam_size].nonzero(as_tuple=True)
        if len(eos_indices[0]):
            eos_batch_indices = eos_indices[0]
            eos_rows, eos_scores = beam_indices[eos_indices], candidates.scores[eos_indices]
            if forced_tokens is not None and config.sampler is None:
                # A prefix that contains EOS leaves one hypothesis, and fairseq fills the beam with copies.
                copy_counts = torch.where(forced_tokens[eos_batch_indices] == config.eos, beam_size, 1)
                eos_batch_indices, eos_rows, eos_scores = (
                    tensor.repeat_interleave(copy_counts)
                    for tensor in (eos_batch_indices, eos_rows, eos_scores)
                )
            entries = _finalize_hypotheses(tokens[eos_rows], score_history[eos_rows], eos_scores, config)
            for batch_index, entry in zip(eos_batch_indices.tolist(), entries, strict=True):
                active_results[batch_index].add_hypothesis(*entry)

        scores, columns = candidates.scores.masked_fill(is_eos, -math.inf).topk(
            min(beam_size, is_eos.size(1))
        )
        beam_indices, next_tokens = beam_indices.gather(1, columns), candidates.tokens.gather(1, columns)
        # Candidates with a score of -inf can fill the beam, and their ids may lie beyond the vocabulary.
        next_tokens = torch.where(scores > -math.inf, next_tokens, config.unk)
        if is_rrm_search:
            is_active = (~is_eos[:, 0] & (scores[:, 0] > -math.inf)).tolist()
        else:
            is_active = [
                result.should_continue(best_score)
                for result, best_score in zip(active_results, scores[:, 0].tolist(), strict=True)
            ]
        if not any(is_active):
            break
        batch_indices = None
        if not all(is_active):
            active_indices = _list_active_indices(is_active)
            active_results = [active_results[index] for index in active_indices]
            max_lengths = [max_lengths[index] for index in active_indices]
            batch_indices = torch.tensor(active_indices, device=device)
            scores, beam_indices = scores[batch_indices], beam_indices[batch_indices]
            next_tokens = next_tokens[batch_indices]
            prefix_tokens = None if prefix_tokens is None else prefix_tokens[batch_indices]

        tokens = _reorder_and_append(tokens, beam_indices, next_tokens)
        score_history = _reorder_and_append(score_history, beam_indices, scores)
        reorder = BeamReorder(beam_indices, batch_indices)
        for decoder in decoders:
            decoder.reorder_state(reorder)
        for processor in processors:
            processor.reorder_state(reorder)

    return [result.list_best() for result in results]


def _split_processors(
    processors: Sequence[LogitsProcessor], config: SearchConfig
) -> tuple[Sequence[LogitsProcessor], Sequence[LogitsProcessor]]:
    """Split `processors` into those that run on the full vocabulary and the final ones that need not."""
    split_index = len(processors)
    if config.sampler is None and not config.beam_sample_top_k:  # sampling needs the processed distribution
        while split_index and processors[split_index - 1].extra_candidate_count:
            split_index -= 1
    return processors[:split_index], processors[split_index:]


def _apply_constraints(
    log_probs: Tensor,
    tokens: Tensor,
    at_limit: Tensor | None,
    forced_tokens: Tensor | None,
    config: SearchConfig,
) -> None:
    """Apply the padding ban, the unknown-word penalty, the length limits and the prefix, in place.

    Args:
        log_probs: [batch * beam, vocab] log-probabilities.
        tokens: [batch, beam, length] tokens so far.
        at_limit: [batch] mask of the sentences that must end in this step.
        forced_tokens: [batch] prefix tokens for this step, with padding where there is none.
        config: The search options.
    """
    log_probs[:, config.pad] = -math.inf
    if config.unk_penalty:
        log_probs[:, config.unk] -= config.unk_penalty

    if forced_tokens is not None:
        forced_tokens = forced_tokens.repeat_interleave(tokens.size(1))
        rows = (forced_tokens != config.pad).nonzero()[:, 0]
        forced_tokens = forced_tokens[rows]
        forced_log_probs = log_probs[rows, forced_tokens]
    if tokens.size(2) <= config.min_length:
        log_probs[:, config.eos] = -math.inf
    if forced_tokens is not None:
        log_probs[rows] = -math.inf
        log_probs[rows, forced_tokens] = forced_log_probs
    if at_limit is not None:
        rows = at_limit.repeat_interleave(tokens.size(1)).nonzero()[:, 0]
        log_probs[rows, : config.eos] = -math.inf
        log_probs[rows, config.eos + 1 :] = -math.inf


def _select_candidates(
    log_probs: Tensor,
    tokens: Tensor,
    scores: Tensor,
    config: SearchConfig,
    processors: Sequence[LogitsProcessor],
) -> Candidates:
    """Select candidates from [batch, beam, vocab] `log_probs`, and rescore them with `processors`."""
    if config.sampler is not None:
        return config.sampler.sample_candidates(log_probs, scores, config.beam_size)
    if config.beam_sample_top_k:
        log_probs = sample_top_k_without_replacement(log_probs, config.beam_size, config.beam_sample_top_k)
    # Each hypothesis has one EOS candidate, so twice the beam size leaves a full beam that continues.
    count = 2 * config.beam_size
    extra_count = sum(processor.extra_candidate_count for processor in processors)
    candidates = select_top_candidates(log_probs, scores, count + extra_count)
    for processor in processors:
        token_log_probs = candidates.scores - scores.gather(1, candidates.beam_indices)
        # A hypothesis with a score of -inf gives NaN.
        candidates = processor.rescore_candidates(tokens, candidates, token_log_probs.nan_to_num_(-math.inf))
    return candidates.select_top(count) if processors else candidates


def _finalize_hypotheses(
    tokens: Tensor, score_history: Tensor, final_scores: Tensor, config: SearchConfig
) -> Iterator[tuple[Hypothesis, float, float]]:
    """Append EOS to [hypotheses, length] `tokens`, which brings their cumulative scores to `final_scores`.

    Returns:
        Each hypothesis with its normalized and its cumulative score. These are converted to floats in one
        call, because every conversion synchronizes with a GPU.
    """
    tokens = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=config.eos)
    token_scores = score_history.diff(append=final_scores[:, None])
    divisor = compute_length_divisor(tokens.size(1), config.length_penalty, config.length_offset)
    normalized_scores = final_scores / divisor
    hypotheses = map(Hypothesis, tokens.unbind(), token_scores.unbind(), normalized_scores.unbind())
    return zip(hypotheses, *torch.stack([normalized_scores, final_scores]).tolist(), strict=True)


def _list_active_indices(is_active: list[bool]) -> list[int]:
    """List the active batch indices, with the last ones replacing inactive ones so that few caches move."""
    active_count = sum(is_active)
    replacements = (index for index in range(active_count, len(is_active)) if is_active[index])
    return [index if is_active[index] else next(replacements) for index in range(active_count)]


def _reorder_and_append(history: Tensor, beam_indices: Tensor, values: Tensor) -> Tensor:
    """Select the [batch, beam] rows `beam_indices` of `history`, and append one of `values` to each."""
    rows = history.index_select(0, beam_indices.flatten()).view(*beam_indices.shape, -1)
    return torch.cat([rows, values[:, :, None]], 2)
