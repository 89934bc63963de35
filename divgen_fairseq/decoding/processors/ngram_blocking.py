"""`--no-repeat-ngram-size`: bans each token that would complete an n-gram a second time."""

import math
from typing import Self

import torch
from torch import Tensor

from divgen_fairseq.decoding.processors.base import LogitsProcessor, OptionValues, Stage
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.registry import register_processor


def block_repeated_ngrams(scores: Tensor, tokens: Tensor, ngram_size: int) -> Tensor:
    """Set the score of each token that would repeat an n-gram to -inf, in place.

    A row that would have no finite score left, as when a forced prefix repeats itself, is unchanged.

    Args:
        scores: [rows, vocab] scores of the next token.
        tokens: [rows, length] start token and generated tokens, without padding. The start token belongs
            to no n-gram: fairseq starts with EOS, which must stay possible.
        ngram_size: The n-gram length; 0 is off.

    Returns:
        `scores`.
    """
    generated_tokens = tokens[:, 1:]
    length = generated_tokens.size(1)
    if ngram_size < 1 or length < ngram_size:
        return scores
    ngrams = generated_tokens.unfold(1, ngram_size, 1)  # [rows, positions, ngram_size]
    suffix = generated_tokens[:, length - ngram_size + 1 :].unsqueeze(1)  # [rows, 1, ngram_size - 1]
    matches = (ngrams[:, :, :-1] == suffix).all(2).nonzero()
    if matches.size(0) == 0:
        return scores
    rows, positions = matches[:, 0], matches[:, 1]
    banned_tokens = generated_tokens[rows, positions + ngram_size - 1]
    original_scores = scores[rows, banned_tokens]
    scores[rows, banned_tokens] = -math.inf

    unique_rows, inverse_indices = torch.unique_consecutive(rows, return_inverse=True)
    restore_mask = scores.index_select(0, unique_rows).amax(1).isneginf()[inverse_indices]
    scores[rows[restore_mask], banned_tokens[restore_mask]] = original_scores[restore_mask]
    return scores


@register_processor
class NGramBlocking(LogitsProcessor):
    """Bans repeated n-grams of `ngram_size` tokens.

    It declares no option, because fairseq and transformers both define `no_repeat_ngram_size`. The caller
    adds that value to the options, unless its search blocks n-grams itself.
    """

    stage = Stage.BANS

    def __init__(self, ngram_size: int) -> None:
        self._ngram_size = ngram_size

    @classmethod
    def is_enabled(cls, values: OptionValues) -> bool:
        return bool(values.get("no_repeat_ngram_size"))

    @classmethod
    def from_options(cls, values: OptionValues, context: BatchContext) -> Self:
        return cls(values["no_repeat_ngram_size"])

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        return block_repeated_ngrams(scores, tokens, self._ngram_size)
