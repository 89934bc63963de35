"""Segmentation of subword tokens into words.

`WordBoundaries` identifies a word by its token ids. `WordSegmenter` identifies it by its lowercased text,
regardless of how it is split into tokens.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from divgen_fairseq.tokenization.schemes import detect_vocabulary_scheme
from divgen_fairseq.tokenization.schemes.base import BYTE_TOKEN, UNSPACED_CHARACTER, SubwordScheme

_PUNCTUATION_CATEGORIES = ("Po", "Pe", "Pf", "Pi")
_WORD_CHARACTERS = "'’&;"  # apostrophes, including Moses's `&apos;`


def _get_word_weight(text: str) -> float:
    is_punctuation = all(
        unicodedata.category(character) in _PUNCTUATION_CATEGORIES and character not in _WORD_CHARACTERS
        for character in text
    )
    return 0.0 if text and is_punctuation else 0.5 if UNSPACED_CHARACTER.match(text) else 1.0


class WordBoundaries(NamedTuple):
    """Vocabulary masks. A word starts at a token that can start one and follows a token that can end one.

    Attributes:
        can_start_word: Boolean mask of shape [vocab_size].
        can_end_word: Boolean mask of shape [vocab_size].
        word_weights: The weight of a word that begins with each token, of shape [vocab_size]: 0 for
            punctuation, and 0.5 in an unspaced script, where one real word may be split into several.
    """

    can_start_word: Tensor
    can_end_word: Tensor
    word_weights: Tensor

    @classmethod
    def from_symbols(
        cls, symbols: Sequence[str], special_count: int, scheme: SubwordScheme | None = None
    ) -> "WordBoundaries":
        """Build the masks of a vocabulary.

        Args:
            symbols: The vocabulary, indexed by token id.
            special_count: The number of special symbols at the start of `symbols`.
            scheme: The subword scheme. By default it is detected from `symbols`.
        """
        scheme = scheme or detect_vocabulary_scheme(symbols, special_count)
        special_mask, tokens = [True] * special_count, symbols[special_count:]
        return cls(
            torch.tensor([*special_mask, *map(scheme.can_start_word, tokens)]),
            torch.tensor([*special_mask, *map(scheme.can_end_word, tokens)]),
            torch.tensor(
                [*special_mask, *(_get_word_weight(scheme.decode_token(t).strip()) for t in tokens)]
            ),
        )

    def split_words(self, tokens: Tensor, ignored_ids: Sequence[int]) -> list[list[tuple[int, ...]]]:
        """Return the words of each sentence, as tuples of token ids.

        Args:
            tokens: Token ids of shape [batch_size, sequence_length].
            ignored_ids: Token ids to omit, such as padding and EOS.
        """
        tokens = tokens.cpu()
        start_mask = self.can_start_word[tokens]
        start_mask[:, 1:] &= self.can_end_word[tokens[:, :-1]]
        sentences = []
        for token_ids, start_flags in zip(tokens.tolist(), start_mask.tolist(), strict=True):
            words: list[tuple[int, ...]] = []
            for token_id, starts_word in zip(token_ids, start_flags, strict=True):
                if token_id in ignored_ids:
                    continue
                if starts_word or not words:
                    words.append((token_id,))
                else:
                    words[-1] += (token_id,)
            sentences.append(words)
        return sentences


class SegmentationState(NamedTuple):
    """The words of a token prefix. Punctuation separates words, and is not a word itself.

    Attributes:
        complete_words: The words that no further token can extend.
        partial_word: The last word if the next token can still extend it, or else "".
        punctuation_ids: The punctuation tokens since the last word.
    """

    complete_words: tuple[str, ...] = ()
    partial_word: str = ""
    punctuation_ids: tuple[int, ...] = ()

    def list_words(self) -> tuple[str, ...]:
        """Return the complete words, followed by the partial word if there is one."""
        return (*self.complete_words, self.partial_word) if self.partial_word else self.complete_words


class WordSegmenter:
    """Segments token ids into lowercased words, one token at a time.

    Args:
        symbols: The vocabulary, indexed by token id.
        counts: The training count of each of `symbols`.
        special_count: The number of special symbols at the start of `symbols`.
        scheme: The subword scheme. By default it is detected from `symbols`.

    Attributes:
        ids_by_text: The ids of the tokens with a given lowercased text, ignoring markers and punctuation.
        start_ids_by_text: The subset of `ids_by_text` that starts a word after any token.
        continuation_ids_by_text: The rest of `ids_by_text`, which extends a partial word.
    """

    def __init__(
        self,
        symbols: Sequence[str],
        counts: Sequence[int],
        special_count: int,
        scheme: SubwordScheme | None = None,
    ) -> None:
        scheme = scheme or detect_vocabulary_scheme(symbols, special_count)
        can_start, can_end, _ = (
            mask.tolist() for mask in WordBoundaries.from_symbols(symbols, special_count, scheme)
        )
        marks_word_ends = all(can_start)  # True for subword-nmt; sentencepiece marks word starts.
        self.ids_by_text: dict[str, list[int]] = defaultdict(list)
        self.start_ids_by_text: dict[str, list[int]] = defaultdict(list)
        self.continuation_ids_by_text: dict[str, list[int]] = defaultdict(list)
        # By token id: whether the token starts a word, its text, and whether it ends a word.
        self._token_info: list[tuple[bool, str, bool]] = []
        self._punctuation_ids: set[int] = set()
        # Copied because fairseq-generate adds the counts of its references and outputs to the dictionary.
        self._counts = tuple(counts)
        for token_id, symbol in enumerate(symbols):
            has_text = token_id >= special_count and not BYTE_TOKEN.fullmatch(symbol)
            prefix, text, suffix = _partition_token(scheme.decode_token(symbol) if has_text else "")
            starts_word = bool(prefix) or (can_start[token_id] and not marks_word_ends)
            ends_word = bool(suffix) or (can_end[token_id] and marks_word_ends)
            self._token_info.append((starts_word, text, ends_word))
            if text:
                self.ids_by_text[text].append(token_id)
                index = self.start_ids_by_text if starts_word else self.continuation_ids_by_text
                index[text].append(token_id)
            elif any(unicodedata.category(character)[0] == "P" for character in prefix):
                self._punctuation_ids.add(token_id)
        self._total_count = max(
            sum(counts[token_id] for ids in self.ids_by_text.values() for token_id in ids), 1
        )

    def compute_unigram_prob(self, word: str) -> float:
        """Return a word's relative training frequency. A word of several tokens is rare, and gets 0.

        Args:
            word: A lowercased word.
        """
        return sum(self._counts[token_id] for token_id in self.ids_by_text.get(word, ())) / self._total_count

    def append_token(self, state: SegmentationState, token_id: int) -> SegmentationState:
        """Return the state after one more token.

        Args:
            state: The state of the preceding tokens.
            token_id: The next token.
        """
        starts_word, text, ends_word = self._token_info[token_id]
        if not text:
            punctuation_ids = state.punctuation_ids
            if token_id in self._punctuation_ids:
                punctuation_ids += (token_id,)
            return SegmentationState(state.list_words(), "", punctuation_ids)
        if starts_word:
            state = SegmentationState(state.list_words(), text)
        else:
            state = SegmentationState(state.complete_words, state.partial_word + text)
        return SegmentationState(state.list_words()) if ends_word else state

    def split_words(self, token_ids: Iterable[int]) -> tuple[str, ...]:
        """Return the lowercased words of a sentence.

        Args:
            token_ids: The sentence's tokens.
        """
        state = SegmentationState()
        for token_id in token_ids:
            state = self.append_token(state, token_id)
        return state.list_words()


def _partition_token(text: str) -> tuple[str, str, str]:
    """Return the leading non-word characters, the lowercased middle, and the trailing non-word characters."""
    indices = [index for index, character in enumerate(text) if unicodedata.category(character)[0] in "LMN"]
    if not indices:
        return text, "", ""
    start, stop = indices[0], indices[-1] + 1
    return text[:start], text[start:stop].lower(), text[stop:]
