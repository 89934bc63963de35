"""A model's translations of single source words."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from divgen_fairseq.decoding.candidates import select_top_tokens

Word = tuple[int, ...]

_TRANSLATION_COUNT = 16  # per source word
_LEXICON_BATCH_SIZE = 512
_MAX_CACHED_WORDS = 500_000


class Lexicon:
    """A cache of each source word's distribution over the first token of its translation.

    The distribution is the model's first step on a source of that word alone. That source has no EOS: given
    one, a model tends to output the start of any short sentence ("it", "so"), or EOS.

    Args:
        compute_first_log_probs: Maps sources, longest first, to the [sources, vocab] log-probabilities of
            the first target token.
    """

    def __init__(self, compute_first_log_probs: Callable[[list[Word]], Tensor]) -> None:
        self._compute_first_log_probs = compute_first_log_probs
        self._row_by_word: dict[Word, int] = {}
        self._tokens, self._probs = torch.empty(0), torch.empty(0)

    def get_translations(self, words: Sequence[Word]) -> tuple[Tensor, Tensor]:
        """Return the most probable first tokens for `words`, running the model on those not yet cached.

        Returns:
            Token ids and their probabilities, which sum to 1 for each word. Both are [words, translations].
        """
        if len(self._row_by_word) > _MAX_CACHED_WORDS:
            self._row_by_word.clear()
        new_words = sorted(
            {word for word in words if word not in self._row_by_word}, key=lambda word: (-len(word), word)
        )
        for start in range(0, len(new_words), _LEXICON_BATCH_SIZE):
            self._add_words(new_words[start : start + _LEXICON_BATCH_SIZE])
        rows = torch.tensor([self._row_by_word[word] for word in words], device=self._tokens.device)
        return self._tokens[rows], self._probs[rows]

    def _add_words(self, words: list[Word]) -> None:
        translations = select_top_tokens(self._compute_first_log_probs(words), _TRANSLATION_COUNT)
        start = len(self._row_by_word)
        self._tokens = _write_rows(self._tokens, start, translations.tokens)
        self._probs = _write_rows(self._probs, start, translations.scores.softmax(-1))
        self._row_by_word.update((word, row) for row, word in enumerate(words, start))


def _write_rows(buffer: Tensor, start: int, rows: Tensor) -> Tensor:
    """Write `rows` at row `start` of `buffer`, or of a larger copy if they do not fit, and return it."""
    if start + len(rows) > len(buffer):
        old_buffer, buffer = buffer, rows.new_empty(2 * (start + len(rows)), rows.size(1))
        if start:
            buffer[:start] = old_buffer[:start]
    buffer[start : start + len(rows)] = rows
    return buffer
