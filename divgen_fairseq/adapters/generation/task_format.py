"""How a task formats its sequences: which tokens are text, and which are language tags or a prompt."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import torch
from fairseq.data import Dictionary
from torch import Tensor

from divgen_fairseq.decoding.lexicon import Word
from divgen_fairseq.decoding.processors.context import VocabularyCache
from divgen_fairseq.decoding.word_segmentation import WordBoundaries


class InputType(Enum):
    """What a model's output is conditioned on. The values are used in error messages."""

    TEXT = "a source text"
    AUDIO = "audio"
    PROMPT = "a prompt"


class Affixes(NamedTuple):
    """The tokens around one sentence that the decoding rules do not count as words.

    Attributes:
        source_prefix: The tags before the source text.
        source_suffix: The tags after it, with EOS if it precedes them. It is empty if there is only EOS.
        decoder_prompt: The start token, followed by the forced tags or a language model's prompt.
    """

    source_prefix: Word
    source_suffix: Word
    decoder_prompt: Word


class SplitBatch(NamedTuple):
    """A batch whose text is separated from its affixes.

    Attributes:
        source_tokens: [batch, length], as in `BatchContext`. Tags are replaced by padding.
        affixes: The affixes of each sentence.
        row_groups: A partition of the batch indices. The sentences of a group can share a processor.
    """

    source_tokens: Tensor
    affixes: list[Affixes]
    row_groups: list[list[int]]


@dataclass(frozen=True)
class _TaggedVocabulary(VocabularyCache):
    """A vocabulary in which `final_tag`, the id that mBART generates after EOS, starts no word."""

    final_tag: int | None = None

    @cached_property
    def target_boundaries(self) -> WordBoundaries:
        boundaries = WordBoundaries.from_symbols(self.target_symbols, self.special_count)
        if self.final_tag is not None:
            boundaries.can_start_word[self.final_tag] = False
        return boundaries


@dataclass(frozen=True)
class TaskFormat:
    """What the generator needs to know about a task.

    Attributes:
        vocabulary: The vocabularies of the models.
        input_type: What `net_input["src_tokens"]` contains.
        left_pad_source: Whether the models expect sources that are padded on the left.
        source_tags: The ids of BOS and the language tags in the source dictionary.
        target_tags: Their ids in the target dictionary.
        generated_prefix: The tokens that the models generate, unforced, before the first word.
    """

    vocabulary: VocabularyCache
    input_type: InputType = InputType.TEXT
    left_pad_source: bool = False
    source_tags: frozenset[int] = frozenset()
    target_tags: frozenset[int] = frozenset()
    generated_prefix: Word = ()

    def split_batch(self, source: Tensor, start_token: int, prefix_tokens: Tensor | None) -> SplitBatch:
        """Separate the text of a batch from its affixes.

        Args:
            source: [batch, source_length, ...] input of the models.
            start_token: The first decoder input.
            prefix_tokens: [batch, length] forced tokens, padded on the right. A language model's are its
                prompt. For other models, those after the leading tags count as generated words.
        """
        if prefix_tokens is None:
            prefix_tokens = torch.zeros(len(source), 0, dtype=torch.long, device=source.device)
        is_prompt, pad = self.input_type is InputType.PROMPT, self.vocabulary.pad
        is_affix = pad.__ne__ if is_prompt else self.target_tags.__contains__
        prompts = [(start_token, *takewhile(is_affix, row)) for row in prefix_tokens.tolist()]
        if self.input_type is InputType.TEXT:
            source_tokens = source.masked_fill(
                torch.isin(source, source.new_tensor([*self.source_tags])), pad
            )
            affixes = list(map(self._find_affixes, source.tolist(), prompts))
        else:
            source_tokens = prefix_tokens if is_prompt else prefix_tokens[:, :0]
            affixes = [Affixes((), (), prompt) for prompt in prompts]
        # Equal affixes are required only to query a model with other source texts.
        rows_by_key = defaultdict(list)
        for row, row_affixes in enumerate(affixes):
            key = row_affixes if self.input_type is InputType.TEXT else len(row_affixes.decoder_prompt)
            rows_by_key[key].append(row)
        return SplitBatch(source_tokens, affixes, list(rows_by_key.values()))

    def _find_affixes(self, padded_source: Sequence[int], decoder_prompt: Word) -> Affixes:
        source = [token for token in padded_source if token != self.vocabulary.pad]
        # The last token always belongs to the suffix, even in an empty sentence whose tag replaces EOS.
        prefix = tuple(takewhile(self.source_tags.__contains__, source[:-1]))
        suffix_ids = self.source_tags | {self.vocabulary.eos}
        suffix = tuple(takewhile(suffix_ids.__contains__, reversed(source[len(prefix) :])))[::-1]
        return Affixes(prefix, () if self.source_tags.isdisjoint(suffix) else suffix, decoder_prompt)


def find_tag_ids(dictionary: Dictionary, language_tags: Collection[str]) -> frozenset[int]:
    """Return the ids of BOS and of those `language_tags` that `dictionary` contains."""
    return frozenset(
        [dictionary.bos(), *(dictionary.index(tag) for tag in language_tags if tag in dictionary)]
    )


def build_vocabulary_cache(
    source: Dictionary, target: Dictionary, joined: bool, final_tag: int | None = None
) -> VocabularyCache:
    """Take a snapshot of the dictionaries.

    Args:
        source: The source dictionary.
        target: The target dictionary. `--output-dictionary-size` makes it shorter than its symbol list.
        joined: Whether their counts are shared.
        final_tag: The id of the language tag that follows EOS in every output, if any.
    """
    return _TaggedVocabulary(
        pad=target.pad(),
        eos=target.eos(),
        source_boundaries=WordBoundaries.from_symbols(source.symbols, source.nspecial),
        target_symbols=tuple(target.symbols[: len(target)]),
        target_counts=tuple(target.count[: len(target)]),
        special_count=target.nspecial,
        is_joined=joined,
        final_tag=final_tag,
    )
