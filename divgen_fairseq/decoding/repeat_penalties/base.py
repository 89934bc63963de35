"""The words of each hypothesis, which every repeat penalty tracks."""

from typing import NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.word_segmentation import WordBoundaries

_HASH_BASE = 0x2545F4914F6CDD1D
NO_WORD = -1


class LastWords(NamedTuple):
    """The word that each of some tokens ends. Every field has the shape of those tokens."""

    starts_word: Tensor
    """Whether the token also starts it."""
    hashes: Tensor
    first_tokens: Tensor
    previous_counts: Tensor
    """The number of earlier occurrences in the hypothesis."""


class RepeatPenalty:
    """A penalty on the hypotheses of one batch.

    The last word of a hypothesis counts as complete. Its penalty applies immediately, and is reverted if the
    next token extends the word.

    Args:
        batch_size: The number of sentences.
        boundaries: The word boundaries of the target vocabulary, on the device of the scores.

    Attributes:
        disables_early_stopping: As in `LogitsProcessor`.
        rescores_previous_tokens: Whether a shortlist of candidates must include the hypothesis's tokens.
    """

    disables_early_stopping = False
    rescores_previous_tokens = True

    def __init__(self, batch_size: int, boundaries: WordBoundaries) -> None:
        self._boundaries = boundaries
        self.vocab_size = len(boundaries.can_start_word)
        zeros = boundaries.can_start_word.new_zeros(batch_size, 1, dtype=torch.long)
        # [batch, beam, 3]: the last word's hash; its first token; and `can_end`, which is 1 if that word may
        # end here, and 2 in the first step, where any token starts a word.
        self._word_state = torch.stack([zeros, zeros, zeros + 2], -1)
        # [batch, beam, length]: each word's hash at its last position, and `NO_WORD` elsewhere.
        self._word_hashes = zeros.new_zeros(batch_size, 1, 0)

    @property
    def beam_shape(self) -> torch.Size:
        """The current batch size and beam size."""
        return self._word_state.shape[:2]

    def compute_penalties(self, beam_indices: Tensor, next_tokens: Tensor, log_probs: Tensor) -> Tensor:
        """Return what each candidate adds to the penalty of its hypothesis. It is called once per step.

        Args:
            beam_indices: [batch, candidates] index of the hypothesis within its sentence.
            next_tokens: [batch, candidates] token ids, below `vocab_size`.
            log_probs: [batch, candidates] log-probabilities of `next_tokens`.
        """
        raise NotImplementedError

    def append_tokens(self, tokens: Tensor) -> LastWords:
        """Add the last of [batch, beam, length] generated `tokens` to the state, and return its word."""
        last_tokens = tokens[:, :, -1]
        words = self._extend_words(self._word_state, self._word_hashes, last_tokens)
        self._word_hashes[:, :, -1:].masked_fill_(~words.starts_word[:, :, None], NO_WORD)
        self._word_hashes = torch.cat([self._word_hashes, words.hashes[:, :, None]], -1)
        can_end = self._boundaries.can_end_word[last_tokens]
        self._word_state = torch.stack([words.hashes, words.first_tokens, can_end], -1)
        return words

    def reorder_state(self, reorder: BeamReorder) -> None:
        """Reorder the state to match the hypotheses of the next step."""
        self._word_state = select_hypotheses(self._word_state, reorder.beam_indices)
        self._word_hashes = select_hypotheses(self._word_hashes, reorder.beam_indices)

    def _flatten_indices(self, beam_indices: Tensor) -> Tensor:
        """Convert [batch, candidates] indices within a sentence to those of `select_hypotheses`."""
        batch_size, beam_size = self.beam_shape
        offsets = torch.arange(0, batch_size * beam_size, beam_size, device=beam_indices.device)
        return beam_indices + offsets[:, None]

    def _extend_words(self, word_state: Tensor, word_hashes: Tensor, tokens: Tensor) -> LastWords:
        """Return the words that `tokens` end, given the state of each one's hypothesis."""
        hashes, first_tokens, can_end = word_state.unbind(-1)
        starts_word = self._boundaries.can_start_word[tokens] + can_end >= 2
        hashes = (hashes.masked_fill(starts_word, 0) + tokens + 1) * _HASH_BASE
        previous_counts = (word_hashes == hashes[..., None]).sum(-1, dtype=torch.int32)
        return LastWords(starts_word, hashes, torch.where(starts_word, tokens, first_tokens), previous_counts)


def select_hypotheses(state: Tensor, indices: Tensor) -> Tensor:
    """Select from a [batch, beam, ...] `state` by `indices` into its flattened first two dimensions."""
    return state.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)
