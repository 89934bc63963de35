"""The word boundaries and word frequencies of a transformers tokenizer."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from divgen_fairseq.decoding.processors.context import VocabularyCache
from divgen_fairseq.decoding.token_text import TokenText
from divgen_fairseq.decoding.word_segmentation import WordBoundaries
from divgen_fairseq.tokenization.schemes import detect_vocabulary_scheme
from divgen_fairseq.tokenization.schemes.base import SubwordScheme
from divgen_fairseq.tokenization.schemes.byte_level import ByteLevelScheme
from divgen_fairseq.tokenization.schemes.wordpiece import WordPieceScheme

_NO_TIMESTAMPS = "<|notimestamps|>"
_CACHE: weakref.WeakKeyDictionary[Any, VocabularyCache] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _TokenizerVocabulary(VocabularyCache):
    """One vocabulary for both languages, with no counts and with special tokens at any index."""

    scheme: SubwordScheme
    special_ids: frozenset[int]
    first_timestamp_id: int
    """Whisper's timestamps have this id and all higher ones. Otherwise it is the vocabulary size."""

    @cached_property
    def token_text(self) -> TokenText:
        symbols = self.target_symbols
        if isinstance(self.scheme, WordPieceScheme):  # its tokens decode without spaces
            texts = [
                " " * self.scheme.can_start_word(symbol) + symbol.removeprefix("##") for symbol in symbols
            ]
        else:
            texts = list(map(self.scheme.decode_token, symbols))
        for index in (*self.special_ids, *range(self.first_timestamp_id, len(texts))):
            texts[index] = ""
        text = TokenText.from_texts(texts)
        return text._replace(match_ids=text.match_ids.clamp(max=self.first_timestamp_id))

    @cached_property
    def target_boundaries(self) -> WordBoundaries:
        return self.source_boundaries

    @cached_property
    def word_frequencies(self) -> Tensor:
        """Zipf's law, since tokenizers list their tokens roughly by descending frequency."""
        can_start_word = self.target_boundaries.can_start_word
        frequencies = can_start_word / (can_start_word.cumsum(0) + 2)
        return frequencies / frequencies.sum()


def get_vocabulary(tokenizer: Any, vocab_size: int) -> VocabularyCache:
    """Return the cached tables of `tokenizer`, for a model with `vocab_size` logits."""
    if tokenizer not in _CACHE or len(_CACHE[tokenizer].target_symbols) != vocab_size:
        symbols = tokenizer.convert_ids_to_tokens(list(range(min(len(tokenizer), vocab_size))))
        symbols = [symbol or "" for symbol in symbols] + [""] * (vocab_size - len(symbols))
        scheme = _detect_scheme(tokenizer, symbols)
        added_ids = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        special_ids = {index for index in (*tokenizer.all_special_ids, *added_ids) if index < vocab_size}
        boundaries = WordBoundaries.from_symbols(symbols, 0, scheme)
        for mask in boundaries:
            mask[list(special_ids)] = True
        eos = _select_first_id(special_ids, tokenizer.eos_token_id, tokenizer.sep_token_id)
        _CACHE[tokenizer] = _TokenizerVocabulary(
            pad=_select_first_id(special_ids, tokenizer.pad_token_id, eos),
            eos=eos,
            source_boundaries=boundaries,
            target_symbols=tuple(symbols),
            target_counts=(),
            special_count=0,
            is_joined=True,
            scheme=scheme,
            special_ids=frozenset(special_ids),
            first_timestamp_id=symbols.index(_NO_TIMESTAMPS) + 1 if _NO_TIMESTAMPS in symbols else vocab_size,
        )
    return _CACHE[tokenizer]


def _select_first_id(valid_ids: set[int], *token_ids: int | None) -> int:
    """Return the first of `token_ids` that is in `valid_ids`, or else 0."""
    return next((index for index in token_ids if index is not None and index in valid_ids), 0)


def _detect_scheme(tokenizer: Any, symbols: list[str]) -> SubwordScheme:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    schemes = {"ByteLevel": ByteLevelScheme(), "WordPiece": WordPieceScheme()}
    return schemes.get(type(decoder).__name__) or detect_vocabulary_scheme(symbols, 0)
