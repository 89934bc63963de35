"""What a source sentence says about the repeats of its translation."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.lexicon import Lexicon, Word

MAX_SUPPORTED_COUNT = 32  # a word with more occurrences has the support of this many
_MAX_WORD_LENGTH = 8  # tokens; the rest of a longer word hardly changes the first token of its translation
_MIN_SHARED_SUFFIX_LENGTH = 2  # tokens
_COPY_PROB = 0.1
_SUPPORT_EXPONENT = 0.25  # a word translated alone often gives its translation in context a low probability


class SourceStatistics(NamedTuple):
    """The statistics of a batch. A target word is identified by its lowercased first token."""

    table_rows: Tensor
    """[batch, vocab] row of each target word in `supports`. Row 0 is all zeros."""
    supports: Tensor
    """[rows, MAX_SUPPORTED_COUNT, 2] evidence, from 0 to 1, that the word occurs more than n times: that the
    source has n + 1 words that translate to it, and that it has one such word n + 1 times."""
    sentence_values: Tensor
    """[batch, 3]: the number of words; the number of words in the longest repeated phrase; and the number of
    tokens in the longest immediate repetition."""


def compute_source_statistics(
    sources: Sequence[Sequence[Word]],
    lexicon: Lexicon,
    lowercase_ids: Tensor,
    eos: int,
    task_prefixes: Sequence[Word] = (),
    is_joined: bool = False,
) -> SourceStatistics:
    """Compute the statistics of a batch, on the CPU.

    Args:
        sources: The words of each source sentence.
        lexicon: The translations of source words.
        lowercase_ids: [vocab] one id for all the tokens that differ only in case.
        eos: The EOS token id, which is not a translation.
        task_prefixes: For each sentence, the tokens that precede each word in the lexicon's input, if any.
        is_joined: Whether source and target share their token ids, so that a copied word can be recognized.
    """
    vocab_size = len(lowercase_ids)
    unit_lists = [[*words, *_iter_shared_suffixes(words)] for words in sources]
    prefixed_lists = zip_longest(task_prefixes, unit_lists, fillvalue=())
    inputs = [prefix + unit[:_MAX_WORD_LENGTH] for prefix, units in prefixed_lists for unit in units]
    tokens, probs = torch.zeros(0, 1, dtype=torch.long), torch.zeros(0, 1)
    if inputs:
        tokens, probs = (tensor.cpu() for tensor in lexicon.get_translations(inputs))
    probs = probs.masked_fill(tokens == eos, 0)
    if is_joined:  # names and numbers are often copied in context, even if translated alone
        first_tokens = tokens.new_tensor([unit[0] for units in unit_lists for unit in units])
        tokens, probs = torch.cat([tokens, first_tokens[:, None]], 1), F.pad(probs, (0, 1), value=_COPY_PROB)
    tokens = lowercase_ids[tokens.clamp(max=vocab_size - 1)]

    table_rows = torch.zeros(len(sources), vocab_size, dtype=torch.int32)
    supports = [torch.zeros(1, MAX_SUPPORTED_COUNT, 2)]
    sentence_values, row_count, unit_counts = [], 1, list(map(len, unit_lists))
    for rows, words, units, unit_tokens, unit_probs in zip(
        table_rows, sources, unit_lists, tokens.split(unit_counts), probs.split(unit_counts), strict=True
    ):
        target_words, columns = unit_tokens.unique(return_inverse=True)
        rows[target_words] = torch.arange(row_count, row_count + len(target_words), dtype=torch.int32)
        row_count += len(target_words)
        word_probs = torch.zeros(len(units), len(target_words)).scatter_add_(1, columns, unit_probs)
        if units:
            supports.append(_compute_supports(units, word_probs))
        phrase_length = max((length for length, _ in _iter_matches(words)), default=0)
        token_matches = _iter_matches([token for word in words for token in word])
        loop_length = max((length for length, distance in token_matches if length >= distance), default=0)
        sentence_values.append([len(words), phrase_length, loop_length])
    return SourceStatistics(table_rows, torch.cat(supports), torch.tensor(sentence_values).float())


def _compute_supports(units: Sequence[Word], probs: Tensor) -> Tensor:
    """Compute one sentence's `SourceStatistics.supports` from the [units, target words] lexicon `probs`."""
    evidence = (probs / probs.amax(1, keepdim=True).clamp(min=1e-9)).T ** _SUPPORT_EXPONENT
    ranked = evidence.topk(min(len(units), MAX_SUPPORTED_COUNT)).values
    ranked = F.pad(ranked, (0, MAX_SUPPORTED_COUNT - ranked.size(1)))
    counts = Counter(units)
    columns = torch.tensor([min(counts[unit], MAX_SUPPORTED_COUNT) - 1 for unit in units])
    by_count = torch.zeros_like(ranked).scatter_reduce_(1, columns.expand_as(evidence), evidence, "amax")
    return torch.stack([ranked, by_count.flip(1).cummax(1).values.flip(1)], -1)


def _iter_shared_suffixes(words: Sequence[Word]) -> Iterator[Word]:
    """Yield each word's longest suffix that a different word shares, such as the head of a compound."""
    suffixes = {
        word: [word[start:] for start in range(1, len(word) + 1 - _MIN_SHARED_SUFFIX_LENGTH)]
        for word in words
    }
    counts = Counter(suffix for word_suffixes in suffixes.values() for suffix in word_suffixes)
    for word in words:
        yield from [suffix for suffix in suffixes[word] if counts[suffix] > 1][:1]


def _iter_matches(items: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """For each pair of equal items, yield the length of the equal spans that they end, and their distance."""
    indices_by_item: dict[Hashable, list[int]] = defaultdict(list)
    lengths: dict[int, int] = {}  # by distance
    for index, item in enumerate(items):
        lengths = {index - other: lengths.get(index - other, 0) + 1 for other in indices_by_item[item]}
        yield from ((length, distance) for distance, length in lengths.items())
        indices_by_item[item].append(index)
