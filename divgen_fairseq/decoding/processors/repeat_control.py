"""`--repeat-control`: penalizes the repeats that a reference is unlikely to contain."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.candidates import Candidates, select_top_tokens
from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.base import LogitsProcessor, Option, OptionValues, Stage
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.registry import register_processor
from divgen_fairseq.decoding.repeat_penalties.base import RepeatPenalty
from divgen_fairseq.decoding.repeat_penalties.free_text import ConstantPenalty, FrequencyPenalty
from divgen_fairseq.decoding.repeat_penalties.loop import LoopPenalty
from divgen_fairseq.decoding.repeat_penalties.source_statistics import (
    SourceStatistics,
    compute_source_statistics,
)
from divgen_fairseq.decoding.repeat_penalties.translation import TranslationPenalty
from divgen_fairseq.decoding.token_text import TokenText
from divgen_fairseq.decoding.word_segmentation import WordBoundaries

_SHORTLIST_SIZE = 32


@register_processor
class RepeatControl(LogitsProcessor):
    """Applies a repeat penalty to a search's candidates, or to the whole vocabulary.

    Args:
        penalty: The penalty that `--repeat-expectation` selects.
        pad: The padding token id.
    """

    stage = Stage.CANDIDATES
    extra_candidate_count = 10
    options = (
        Option(
            "repeat_control",
            0.0,
            "penalize the repeats that a reference is unlikely to contain; 1 is recommended, 0 is off",
        ),
        Option(
            "repeat_expectation",
            "source",
            "what predicts the repeats that --repeat-control allows: the source words, or, for output that "
            "does not follow from them (responses), each word's frequency. With none, every repeat has the "
            "same penalty. With loops, only loops have a penalty; source means this for a model without "
            "source text",
            choices=("source", "frequency", "none", "loops"),
            enables=False,
        ),
    )

    def __init__(self, penalty: RepeatPenalty, pad: int) -> None:
        self._penalty, self._pad = penalty, pad
        self.disables_early_stopping = penalty.disables_early_stopping

    @classmethod
    def from_options(cls, values: OptionValues, context: BatchContext) -> Self:
        return cls(_build_penalty(values, context), context.vocabulary.pad)

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """Score the top tokens, and the previous ones, since only those can complete a repeat.

        Every other token gets the penalty of padding, which stands for a word that is new to the hypothesis.
        """
        tokens = self._append_tokens(tokens)
        top_tokens = select_top_tokens(scores, _SHORTLIST_SIZE).tokens.unflatten(0, tokens.shape[:2])
        previous_tokens = tokens if self._penalty.rescores_previous_tokens else tokens[:, :, :0]
        shortlist = F.pad(torch.cat([top_tokens, previous_tokens], 2), (1, 0), value=self._pad)
        shortlist.masked_fill_(shortlist >= self._penalty.vocab_size, self._pad)
        scores = scores.float().unflatten(0, tokens.shape[:2])
        log_probs = scores.gather(2, shortlist)
        beam_indices = torch.arange(tokens.size(1), device=tokens.device)[:, None].expand_as(shortlist)
        penalties = self._penalty.compute_penalties(
            beam_indices.flatten(1), shortlist.flatten(1), log_probs.flatten(1)
        ).view_as(shortlist)
        return scores.sub_(penalties[:, :, :1]).scatter_(2, shortlist, log_probs - penalties).flatten(0, 1)

    def rescore_candidates(self, tokens: Tensor, candidates: Candidates, log_probs: Tensor) -> Candidates:
        self._append_tokens(tokens)
        next_tokens = candidates.tokens.clamp(max=self._penalty.vocab_size - 1)
        penalties = self._penalty.compute_penalties(candidates.beam_indices, next_tokens, log_probs)
        return candidates._replace(scores=candidates.scores - penalties)

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._penalty.reorder_state(reorder)

    def _append_tokens(self, tokens: Tensor) -> Tensor:
        """Update the penalty's state, and return the generated tokens as [batch, beam, length]."""
        generated_tokens = tokens[:, 1:].unflatten(0, self._penalty.beam_shape)
        if generated_tokens.size(2):
            self._penalty.append_tokens(generated_tokens)
        return generated_tokens


def _build_penalty(values: OptionValues, context: BatchContext) -> RepeatPenalty:
    vocabulary, source_tokens, strength = context.vocabulary, context.source_tokens, values["repeat_control"]
    device = source_tokens.device
    boundaries = WordBoundaries(*(mask.to(device) for mask in vocabulary.target_boundaries))
    if values["repeat_expectation"] == "none":
        return ConstantPenalty(len(source_tokens), boundaries, strength)
    if values["repeat_expectation"] == "frequency":
        frequencies = vocabulary.word_frequencies.to(device)
        return FrequencyPenalty(len(source_tokens), boundaries, strength, frequencies)
    if values["repeat_expectation"] == "loops" or context.lexicon is None:
        can_copy_source = context.lexicon is None or vocabulary.is_joined
        text = TokenText(*(table.to(device) for table in vocabulary.token_text))
        return LoopPenalty(
            source_tokens if can_copy_source else source_tokens[:, :0], boundaries, strength, text
        )
    frequencies = vocabulary.word_frequencies.to(device)
    sources = vocabulary.source_boundaries.split_words(source_tokens, (vocabulary.pad, vocabulary.eos))
    statistics = compute_source_statistics(
        sources,
        context.lexicon,
        vocabulary.lowercase_ids,
        vocabulary.eos,
        context.task_prefixes,
        vocabulary.is_joined,
    )
    statistics = SourceStatistics(*(tensor.to(device) for tensor in statistics))
    lowercase_ids = vocabulary.lowercase_ids.to(device)
    return TranslationPenalty(statistics, boundaries, strength, frequencies, lowercase_ids, vocabulary.eos)
