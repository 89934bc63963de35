"""What a logits processor may read when it is built for a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import IncrementalDecoder
from divgen_fairseq.decoding.lexicon import Lexicon, Word
from divgen_fairseq.decoding.token_text import TokenText
from divgen_fairseq.decoding.word_segmentation import WordBoundaries, WordSegmenter
from divgen_fairseq.tokenization.schemes import detect_vocabulary_scheme

# One speaker's earlier responses, each as token ids.
Responses = Sequence[Sequence[int]]


@dataclass(frozen=True)
class VocabularyCache:
    """A snapshot of the vocabularies, and tables that are derived from it on first use.

    It is a snapshot because fairseq-generate adds its references and output to the target dictionary.

    Attributes:
        pad: The padding token id.
        eos: The EOS token id.
        source_boundaries: The word boundaries of the source vocabulary.
        target_symbols: The target tokens, by id.
        target_counts: Their counts in the training data.
        special_count: The number of special tokens, which come first.
        is_joined: Whether `target_counts` include the source text.
    """

    pad: int
    eos: int
    source_boundaries: WordBoundaries
    target_symbols: tuple[str, ...]
    target_counts: tuple[int, ...]
    special_count: int
    is_joined: bool

    @cached_property
    def target_boundaries(self) -> WordBoundaries:
        """The word boundaries of the target vocabulary."""
        return WordBoundaries.from_symbols(self.target_symbols, self.special_count)

    @cached_property
    def word_frequencies(self) -> Tensor:
        """[vocab] fraction of the target words that begin with each token."""
        counts = torch.tensor(self.target_counts, dtype=torch.float64).clamp_(min=0)
        counts *= self.target_boundaries.can_start_word
        # The source text doubles the total of a joined dictionary.
        return (counts * (2 if self.is_joined else 1) / counts.sum().clamp(min=1)).float()

    @cached_property
    def lowercase_ids(self) -> Tensor:
        """[vocab] id of the first target token that differs from each one only in case."""
        ids: dict[str, int] = {}
        return torch.tensor(
            [ids.setdefault(symbol.lower(), i) for i, symbol in enumerate(self.target_symbols)]
        )

    @cached_property
    def token_text(self) -> TokenText:
        """The characters of the target tokens."""
        scheme = detect_vocabulary_scheme(self.target_symbols, self.special_count)
        texts = map(scheme.decode_token, self.target_symbols[self.special_count :])
        return TokenText.from_texts([*[""] * self.special_count, *texts])

    @cached_property
    def word_segmenter(self) -> WordSegmenter:
        """The segmenter of target tokens into lowercase words."""
        return WordSegmenter(self.target_symbols, self.target_counts, self.special_count)


@dataclass(frozen=True)
class BatchContext:
    """The batch that a processor is built for.

    Attributes:
        source_tokens: [batch, source_length] padded source, on the device of the search. If `lexicon` is
            None, it holds the prompt in the target vocabulary, and `source_length` may be 0.
        vocabulary: The vocabularies of the models.
        lexicon: The ensemble's translations of single source words. None if the model has no source text,
            as in speech recognition and language modeling.
        earlier_responses: For each sentence, the speaker's earlier responses in its dialogue, if any.
        start_decoder: In a per-model stage, starts that model on other sources: one tuple of token ids for
            each sentence of the batch. Otherwise None.
        task_prefixes: For each sentence, the tokens that select the model's task or language, if it needs
            any. They are not part of `source_tokens`.
    """

    source_tokens: Tensor
    vocabulary: VocabularyCache
    lexicon: Lexicon | None
    earlier_responses: Sequence[Responses]
    start_decoder: Callable[[list[tuple[int, ...]]], IncrementalDecoder] | None = None
    task_prefixes: Sequence[Word] = ()
