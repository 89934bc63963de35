"""The repeat penalties for output whose words the source does not predict, such as a dialogue response."""

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.repeat_penalties.base import LastWords, RepeatPenalty, select_hypotheses
from divgen_fairseq.decoding.word_segmentation import WordBoundaries

# Weights at strength 1, in nats.
_REPEAT_METRIC_WEIGHT = 0.75  # per unit that a word is expected to add to the Repeat metric
_SURPRISAL_WEIGHT = 0.35  # times -log P(a reference has the word once more), which is unbounded: loops end

# A logistic approximation of a word's Poisson count in a response.
_LOCATION_WEIGHT, _VARIANCE_WEIGHT = 0.29, 0.82
_MIN_SQUARED_SCALE, _LOCATION_OFFSET = 0.08, 0.1
_TYPICAL_RESPONSE_LENGTH = 20  # words


class ConstantPenalty(RepeatPenalty):
    """Penalizes every repeated word by `strength`. The other arguments are those of `RepeatPenalty`."""

    disables_early_stopping = True

    def __init__(self, batch_size: int, boundaries: WordBoundaries, strength: float) -> None:
        super().__init__(batch_size, boundaries)
        self._strength = strength
        self._last_word_penalties = self._word_state.new_zeros(self.beam_shape, dtype=torch.float32)

    def append_tokens(self, tokens: Tensor) -> LastWords:
        words = super().append_tokens(tokens)
        self._last_word_penalties = self._compute_word_penalties(words)
        return words

    def compute_penalties(self, beam_indices: Tensor, next_tokens: Tensor, log_probs: Tensor) -> Tensor:
        indices = self._flatten_indices(beam_indices)
        word_state, word_hashes, last_word_penalties = (
            select_hypotheses(state, indices)
            for state in (self._word_state, self._word_hashes, self._last_word_penalties)
        )
        words = self._extend_words(word_state, word_hashes, next_tokens)
        return self._compute_word_penalties(words) - last_word_penalties.masked_fill(words.starts_word, 0)

    def _compute_word_penalties(self, words: LastWords) -> Tensor:
        return (words.previous_counts > 0) * float(self._strength)


class FrequencyPenalty(ConstantPenalty):
    """Penalizes a repeated word by how unlikely a response is to contain it once more.

    A response contains a word more than n times with probability sigmoid((location - n) / scale).
    `frequencies` is the [vocab] fraction of the words that begin with each token.
    """

    def __init__(
        self, batch_size: int, boundaries: WordBoundaries, strength: float, frequencies: Tensor
    ) -> None:
        super().__init__(batch_size, boundaries, strength)
        means = frequencies.new_tensor([_TYPICAL_RESPONSE_LENGTH]) / _LOCATION_WEIGHT * frequencies
        self._locations = means * _LOCATION_WEIGHT - _LOCATION_OFFSET
        self._scales = (means * _VARIANCE_WEIGHT + _MIN_SQUARED_SCALE).sqrt()

    def _compute_word_penalties(self, words: LastWords) -> Tensor:
        location, scale = self._locations[words.first_tokens], self._scales[words.first_tokens]
        counts = words.previous_counts
        log_odds = (counts - location) / scale  # that a reference has no further occurrence
        # The Repeat metric counts a word's first occurrence only once there is a second.
        metric_increase = log_odds.sigmoid() + (counts == 1) * (-location / scale).sigmoid()
        penalties = _REPEAT_METRIC_WEIGHT * metric_increase + _SURPRISAL_WEIGHT * F.softplus(log_odds)
        return (counts > 0) * self._strength * penalties
