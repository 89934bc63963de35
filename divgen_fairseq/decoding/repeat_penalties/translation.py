"""The repeat penalty for output that follows from its source, such as a translation."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.repeat_penalties.base import NO_WORD, LastWords, RepeatPenalty, select_hypotheses
from divgen_fairseq.decoding.repeat_penalties.source_statistics import MAX_SUPPORTED_COUNT, SourceStatistics
from divgen_fairseq.decoding.repeat_penalties.suffix_matching import extend_matches
from divgen_fairseq.decoding.word_segmentation import WordBoundaries

# The log-odds that a reference lacks a repeat. The constants began as a logistic regression on the repeats
# of two models, and were then adjusted by decoding their validation sets.
_LOG_ODDS_OFFSET = 1.6
_SURPRISAL_WEIGHT = 0.5
_COUNT_WEIGHT, _FREQUENCY_WEIGHT = 0.6, 0.28
_PRIOR_DISCOUNT = 0.7  # the fraction of the count and frequency terms that full support removes

# The conditions under which penalties apply.
_ACTIVATION_LOG_ODDS = 0.2
_CHANCE_SUPPORT_LENGTH = 24  # words; a source of this length can fully support a word by chance
_PARALLEL_SOURCE_LENGTH = 20  # words; in a shorter source, a repeated phrase is deliberate
_MAX_INACTIVE_PENALTY = 12.0  # nats

# Weights at strength 1, in nats.
_WORD_WEIGHT = 1.7
_PHRASE_WEIGHT = 4.0  # per word that ends a repeated phrase
_BREVITY_WEIGHT = 2.1  # per word short of the expected length
_COVERAGE_WEIGHT = 1.0  # per word short of the expected coverage

_MIN_PHRASE_LENGTH = 3  # words
_LOOP_LENGTH_RATIO, _LOOP_LENGTH_MARGIN = 1.5, 2  # the limit, relative to the source's, in tokens
_FULL_CORRECTION_PENALTY = 8.0  # nats; the omission correction is quadratically weaker below this
_MIN_LENGTH_RATIO, _EXPECTED_LENGTH_RATIO, _EXPECTED_COVERAGE_RATIO = 0.4, 1.1, 0.5  # per source word
_MAX_CORRECTED_LENGTH = 100  # source words; above this, the correction would run into the length limit
_MAX_SURPRISAL = 20.0  # nats per token


class _SentenceLimits(NamedTuple):
    """The values that follow from each source. Every field is [batch, 1]."""

    row_offsets: Tensor
    """The sentence's offset in the flattened `SourceStatistics.table_rows`."""
    source_lengths: Tensor
    chance_supports: Tensor
    """A repeat with this much support does not activate the sentence."""
    max_parallel_lengths: Tensor
    """Nor does a repeated phrase of up to this many words."""
    max_phrase_lengths: Tensor
    max_loop_lengths: Tensor
    min_lengths: Tensor
    """The number of words at which the omission correction starts."""
    expected_lengths: Tensor
    expected_coverages: Tensor

    @classmethod
    def from_statistics(cls, statistics: SourceStatistics) -> "_SentenceLimits":
        batch_size, vocab_size = statistics.table_rows.shape
        lengths, phrase_lengths, loop_lengths = statistics.sentence_values.split(1, 1)
        is_parallel = (phrase_lengths > 1) & (lengths < _PARALLEL_SOURCE_LENGTH)
        return cls(
            row_offsets=torch.arange(batch_size, device=lengths.device)[:, None] * vocab_size,
            source_lengths=lengths,
            chance_supports=(lengths / _CHANCE_SUPPORT_LENGTH).square(),
            max_parallel_lengths=(phrase_lengths + 1) * is_parallel,
            max_phrase_lengths=phrase_lengths.clamp(min=_MIN_PHRASE_LENGTH - 1),
            max_loop_lengths=_LOOP_LENGTH_RATIO * loop_lengths + _LOOP_LENGTH_MARGIN,
            min_lengths=(_MIN_LENGTH_RATIO * lengths).masked_fill(lengths > _MAX_CORRECTED_LENGTH, math.inf),
            expected_lengths=_EXPECTED_LENGTH_RATIO * lengths,
            expected_coverages=_EXPECTED_COVERAGE_RATIO * lengths,
        )


class TranslationPenalty(RepeatPenalty):
    """Penalizes the words, phrases and loops that the source does not support.

    Every hypothesis accumulates its penalty, but no score changes until the first hypothesis of the sentence
    is about to make an unsupported repeat. All of its hypotheses then pay what they have accumulated. A
    sentence whose first hypothesis has ended is never activated: it was complete, and a length penalty would
    prefer a longer one that only rephrases the repeat. Samples and diverse groups can loop without the first
    hypothesis, so a hypothesis above `_MAX_INACTIVE_PENALTY` always pays.

    Omitting content would avoid every repeat, so a correction penalizes a short output, and rewards the words
    that translate a source word. It grows with the first hypothesis's penalty. It starts at a fraction of the
    source's length that a summary rarely reaches.

    A repeated punctuation mark has no word penalty, because a model avoids a comma by dropping its clause.

    Args:
        statistics: The statistics of the sources.
        boundaries: The word boundaries of the target vocabulary. All tensors are on the device of the scores.
        strength: The multiplier of the penalties.
        frequencies: [vocab] fraction of the words that begin with each token.
        lowercase_ids: The value that `statistics` were computed with.
        eos: The EOS token id.
    """

    def __init__(
        self,
        statistics: SourceStatistics,
        boundaries: WordBoundaries,
        strength: float,
        frequencies: Tensor,
        lowercase_ids: Tensor,
        eos: int,
    ) -> None:
        batch_size = len(statistics.table_rows)
        super().__init__(batch_size, boundaries)
        self._statistics, self._strength, self._eos = statistics, strength, eos
        self._frequencies, self._lowercase_ids = frequencies, lowercase_ids
        self._limits = _SentenceLimits.from_statistics(statistics)
        zeros = torch.zeros_like(self._limits.source_lengths)
        # The state of each sentence, [batch, 1].
        self._is_active, self._has_ended, self._peak_penalties = zeros.bool(), zeros.bool(), zeros
        # [batch, beam, 6]: the last word's surprisal and penalty; the accumulated penalty; the number of
        # words; their coverage of the source; and the total that has been subtracted from the score.
        self._totals = zeros.new_zeros(batch_size, 1, 6)
        # [batch, beam, 3, length]: each token, and how many tokens and words before it equal the end of the
        # hypothesis.
        self._history = self._word_state.new_zeros(batch_size, 1, 3, 0, dtype=torch.int32)

    def compute_penalties(self, beam_indices: Tensor, next_tokens: Tensor, log_probs: Tensor) -> Tensor:
        indices, limits = self._flatten_indices(beam_indices), self._limits
        word_state, word_hashes, history, totals = (
            select_hypotheses(state, indices)
            for state in (self._word_state, self._word_hashes, self._history, self._totals)
        )
        surprisals, last_penalties, penalties, word_counts, coverages, paid_totals = totals.unbind(-1)
        words = self._extend_words(word_state, word_hashes, next_tokens)
        rows = self._statistics.table_rows.take(limits.row_offsets + self._lowercase_ids[words.first_tokens])
        columns = words.previous_counts.clamp(max=MAX_SUPPORTED_COUNT - 1)
        supports, same_word_supports = self._statistics.supports[rows, columns].unbind(-1)
        word_weights = self._boundaries.word_weights[words.first_tokens]
        repeat_weights = word_weights * (words.previous_counts > 0)

        surprisals = surprisals.masked_fill(words.starts_word, 0) - log_probs.clamp(-_MAX_SURPRISAL, 0)
        log_odds = self._compute_log_odds(words, surprisals, supports, same_word_supports)
        # A word that the source repeats, in its most probable translation, has no penalty.
        word_penalties = _WORD_WEIGHT * repeat_weights * (1 - same_word_supports**4)
        word_penalties *= F.softplus(log_odds, beta=2)
        penalties = penalties + word_penalties - last_penalties.masked_fill(words.starts_word, 0)
        is_unsupported = (repeat_weights > 0) & (log_odds > _ACTIVATION_LOG_ODDS)
        if history.size(-1):
            phrase_lengths, loop_lengths = _match_suffixes(
                history, word_hashes, next_tokens, words.starts_word
            )
            is_phrase = phrase_lengths > limits.max_phrase_lengths
            loop_penalties = (loop_lengths - limits.max_loop_lengths).clamp_(min=0)
            penalties += _PHRASE_WEIGHT * is_phrase + loop_penalties
            is_unsupported = (is_unsupported | is_phrase) & (supports < limits.chance_supports)
            is_unsupported &= (phrase_lengths < 2) | (phrase_lengths > limits.max_parallel_lengths)
            is_unsupported |= loop_penalties > 0

        word_counts = word_counts + (words.starts_word & (next_tokens != self._eos))
        coverages = coverages + supports**4 * (words.starts_word & (word_weights > 0))
        corrections = _BREVITY_WEIGHT * (limits.expected_lengths - word_counts).clamp_(min=0)
        corrections += _COVERAGE_WEIGHT * (limits.expected_coverages - coverages)

        best_columns = log_probs.masked_fill(beam_indices > 0, -math.inf).argmax(1, keepdim=True)
        correction_weights = self._update_activation(
            *(
                values.gather(1, best_columns)
                for values in (next_tokens, is_unsupported, penalties, word_counts)
            )
        )
        must_pay = self._is_active | (penalties > _MAX_INACTIVE_PENALTY)
        new_totals = self._strength * must_pay * penalties + correction_weights * corrections
        self._candidate_indices, self._candidate_tokens = indices, next_tokens
        self._candidate_totals = torch.stack(
            [surprisals, word_penalties, penalties, word_counts, coverages, new_totals], -1
        )
        return new_totals - paid_totals

    def reorder_state(self, reorder: BeamReorder) -> None:
        super().reorder_state(reorder)
        self._history = select_hypotheses(self._history, reorder.beam_indices)
        self._parent_indices = reorder.beam_indices
        if (indices := reorder.batch_indices) is not None:
            self._limits = _SentenceLimits(*(values[indices] for values in self._limits))
            self._is_active, self._peak_penalties = self._is_active[indices], self._peak_penalties[indices]
            self._has_ended = self._has_ended[indices]
            self._candidate_indices = self._candidate_indices[indices]
            self._candidate_tokens = self._candidate_tokens[indices]
            self._candidate_totals = self._candidate_totals[indices]

    def append_tokens(self, tokens: Tensor) -> LastWords:
        words, last_tokens = super().append_tokens(tokens), tokens[:, :, -1:]
        # A token that was not a candidate takes the totals of its parent's first candidate.
        is_sibling = self._candidate_indices[:, None] == self._parent_indices[:, :, None]
        columns = (is_sibling * (1 + (self._candidate_tokens[:, None] == last_tokens))).argmax(-1)
        self._totals = self._candidate_totals.take_along_dim(columns[:, :, None], 1)

        starts_word = words.starts_word[:, :, None]
        increments = torch.stack([torch.ones_like(starts_word), starts_word], 2)
        previous_tokens, last_tokens = self._history[:, :, :1], last_tokens.int()
        match_lengths = extend_matches(self._history[:, :, 1:], previous_tokens, last_tokens, increments)
        self._history = torch.cat([torch.cat([previous_tokens, last_tokens[..., None]], 3), match_lengths], 2)
        return words

    def _compute_log_odds(
        self, words: LastWords, surprisals: Tensor, supports: Tensor, same_word_supports: Tensor
    ) -> Tensor:
        """Return the log-odds that a reference lacks this occurrence of each of `words`."""
        means = self._frequencies[words.first_tokens] * self._limits.source_lengths + 1e-3
        priors = _COUNT_WEIGHT * words.previous_counts.clamp(min=1).log() - _FREQUENCY_WEIGHT * means.log()
        log_odds = _LOG_ODDS_OFFSET + _SURPRISAL_WEIGHT * (surprisals + 0.05).log()
        return log_odds + (1 - _PRIOR_DISCOUNT * supports) * priors - supports - same_word_supports

    def _update_activation(
        self, tokens: Tensor, is_unsupported: Tensor, penalties: Tensor, word_counts: Tensor
    ) -> Tensor:
        """Take the [batch, 1] values of the first hypothesis's best token, and return correction weights."""
        self._is_active = self._is_active | (is_unsupported & ~self._has_ended)
        self._has_ended = self._has_ended | (tokens == self._eos)
        self._peak_penalties = torch.maximum(self._peak_penalties, penalties)
        weights = (self._peak_penalties * (self._strength / _FULL_CORRECTION_PENALTY)).clamp_(max=1)
        return weights.square() * (self._is_active & (word_counts >= self._limits.min_lengths))


def _match_suffixes(
    history: Tensor, word_hashes: Tensor, next_tokens: Tensor, starts_word: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the words in the repeated phrase that each candidate ends, and the tokens in its loop."""
    tokens, token_lengths, word_lengths = history.unbind(2)
    is_match = tokens == next_tokens[..., None]
    phrase_lengths = (word_lengths * (is_match & (word_hashes != NO_WORD))).amax(-1) + starts_word
    # A repetition is immediate if the match reaches back to its previous occurrence.
    distances = torch.arange(tokens.size(-1) - 1, -1, -1, device=tokens.device, dtype=torch.int32)
    return phrase_lengths, (token_lengths * (is_match & (token_lengths >= distances))).amax(-1) + 1
