"""`--repeat-dialogue` and `--no-repeat-words`: penalties on the words that a speaker has already used."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.base import LogitsProcessor, Option, OptionValues
from divgen_fairseq.decoding.processors.context import BatchContext, Responses
from divgen_fairseq.decoding.processors.registry import register_processor
from divgen_fairseq.decoding.word_segmentation import SegmentationState, WordSegmenter

_BAN_PENALTY = 1e4  # nats; finite, so that a forced prefix or a search with no alternative still finishes
_TYPICAL_RESPONSE_LENGTH = 12  # words
_MAX_NGRAM_SIZE = 3
_MAX_PUNCTUATION_RUN = 3  # of one punctuation token, as in an ellipsis
_MAX_PENALIZED_RESPONSES = 50  # without a limit, a long dialogue would penalize every word


class DialoguePenaltyConfig(NamedTuple):
    """The settings of `DialogueRepetitionPenalty`."""

    strength: float
    """The multiplier of all penalties other than bans."""
    bans_in_response: bool
    """Whether a word may occur only once in a response."""
    bans_in_dialogue: bool
    """Whether the words of the speaker's earlier responses are banned too."""

    @classmethod
    def from_options(cls, values: OptionValues) -> Self:
        """Read the option `values`. `repeat_dialogue` defaults to `repeat_control`."""
        strength, ban_scope = values["repeat_dialogue"], values["no_repeat_words"]
        if strength is None:
            strength = values["repeat_control"]
        return cls(strength, ban_scope is not None, ban_scope == "dialogue")

    @property
    def needs_earlier_responses(self) -> bool:
        """Whether the penalties depend on the speaker's earlier responses."""
        return bool(self.strength) or self.bans_in_dialogue


def _compute_poisson_cdf(count: int, mean: float) -> float:
    if not mean:
        return 1.0
    return sum(math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(count + 1))


class _SpeakerHistory:
    """The word penalties and n-grams of one speaker's earlier responses."""

    def __init__(self, config: DialoguePenaltyConfig, segmenter: WordSegmenter, responses: Responses) -> None:
        recent_responses = (
            list(map(segmenter.split_words, responses[-_MAX_PENALIZED_RESPONSES:])) if config.strength else []
        )
        total_length = sum(map(len, recent_responses)) + _TYPICAL_RESPONSE_LENGTH
        self.word_penalties = {
            word: config.strength
            * _compute_poisson_cdf(count, segmenter.compute_unigram_prob(word) * total_length)
            for word, count in Counter(word for words in recent_responses for word in words).items()
        }
        if config.bans_in_dialogue:
            self.word_penalties = dict.fromkeys(
                (word for response in responses for word in segmenter.split_words(response)), _BAN_PENALTY
            )
        self.words_by_prefix: dict[str, list[str]] = defaultdict(list)
        for word in self.word_penalties:
            for end in range(1, len(word)):
                self.words_by_prefix[word[:end]].append(word)
        self.ngram_continuations: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for words in recent_responses:
            for end in range(1, len(words)):
                for start in range(max(end + 1 - _MAX_NGRAM_SIZE, 0), end):
                    self.ngram_continuations[words[start:end]].add(words[end])


@register_processor
class DialogueRepetitionPenalty(LogitsProcessor):
    """Penalizes or bans the words and n-grams of a speaker's earlier responses, and repeats in this one.

    The token that completes a word is penalized, even if a later token extends the word.

    Args:
        config: The strength and the bans.
        segmenter: Splits target tokens into words.
        earlier_responses: For each sentence of the batch, its speaker's earlier responses.
        device: The device of the scores.
    """

    dialogue_only = True
    options = (
        Option(
            "repeat_dialogue",
            None,
            "penalize the words and n-grams of the model's earlier responses in the dialogue; "
            "0 is off (default: the value of --repeat-control)",
        ),
        Option(
            "no_repeat_words",
            None,
            "ban any word that occurs earlier in the reply, or in the model's turns of the dialogue",
            choices=("reply", "dialogue"),
        ),
    )

    def __init__(
        self,
        config: DialoguePenaltyConfig,
        segmenter: WordSegmenter,
        earlier_responses: Sequence[Responses],
        device: torch.device,
    ) -> None:
        self._config, self._segmenter = config, segmenter
        self._histories = [_SpeakerHistory(config, segmenter, responses) for responses in earlier_responses]
        # For each hypothesis: its original batch index, and its words so far.
        self._hypotheses = [
            (batch_index, SegmentationState()) for batch_index in range(len(earlier_responses))
        ]
        # The penalties of single-token words are the same at every step. Each sentence has two rows of
        # them: one that applies at a word boundary, and one that applies inside a word.
        penalty_rows = [
            [
                (token, penalty)
                for word, penalty in history.word_penalties.items()
                for token in ids_by_text.get(word, ())
            ]
            for history in self._histories
            for ids_by_text in (segmenter.ids_by_text, segmenter.start_ids_by_text)
        ]
        padded_rows = np.zeros((len(penalty_rows), max(1, *map(len, penalty_rows)), 2), np.float32)
        for padded_row, pairs in zip(padded_rows, penalty_rows, strict=True):
            padded_row[: len(pairs)] = pairs or 0
        entries = torch.from_numpy(padded_rows).to(device)  # [batch * 2, entries, 2]
        self._static_tokens, self._static_biases = entries[:, :, 0].long(), -entries[:, :, 1]

    @classmethod
    def is_enabled(cls, values: OptionValues) -> bool:
        config = DialoguePenaltyConfig.from_options(values)
        return bool(config.strength) or config.bans_in_response

    @classmethod
    def from_options(cls, values: OptionValues, context: BatchContext) -> Self:
        return cls(
            DialoguePenaltyConfig.from_options(values),
            context.vocabulary.word_segmenter,
            context.earlier_responses,
            context.source_tokens.device,
        )

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.size(1) > 1:
            self._hypotheses = [
                (batch_index, self._segmenter.append_token(words, token))
                for (batch_index, words), token in zip(self._hypotheses, tokens[:, -1].tolist(), strict=True)
            ]
        static_rows = self._static_tokens.new_tensor(
            [2 * batch_index + bool(words.partial_word) for batch_index, words in self._hypotheses]
        )
        static_biases = self._static_biases[static_rows].to(scores.dtype)
        scores.scatter_add_(1, self._static_tokens[static_rows], static_biases)
        entries = [
            (row, token, -penalty)
            for row, (batch_index, words) in enumerate(self._hypotheses)
            for token_ids, penalty in self._iter_token_penalties(self._histories[batch_index], words)
            for token in token_ids
        ]
        if entries:
            rows, columns, biases = zip(*entries, strict=True)
            indices = (self._static_tokens.new_tensor(rows), self._static_tokens.new_tensor(columns))
            scores.index_put_(indices, scores.new_tensor(biases), accumulate=True)
        return scores

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._hypotheses = [self._hypotheses[index] for index in reorder.beam_indices.flatten().tolist()]

    def _iter_token_penalties(
        self, history: _SpeakerHistory, words: SegmentationState
    ) -> Iterator[tuple[Sequence[int], float]]:
        """Yield token ids with the part of their penalty that depends on the hypothesis's `words`."""
        for token in set(words.punctuation_ids):  # otherwise ". . . ." would avoid every penalty
            run_length = words.punctuation_ids.count(token)
            is_banned = self._config.bans_in_response and run_length >= _MAX_PUNCTUATION_RUN
            yield (token,), _BAN_PENALTY if is_banned else run_length * self._config.strength
        prefix = words.partial_word
        ids_by_text = self._segmenter.start_ids_by_text if prefix else self._segmenter.ids_by_text
        for word, penalty in self._iter_word_penalties(history, words.list_words()):
            yield ids_by_text.get(word, ()), penalty
        if prefix:
            completions = [
                (word, history.word_penalties[word]) for word in history.words_by_prefix.get(prefix, ())
            ]
            for word, penalty in (*completions, *self._iter_word_penalties(history, words.complete_words)):
                if word.startswith(prefix):
                    yield self._segmenter.continuation_ids_by_text.get(word[len(prefix) :], ()), penalty

    def _iter_word_penalties(
        self, history: _SpeakerHistory, previous_words: tuple[str, ...]
    ) -> Iterator[tuple[str, float]]:
        """Yield each word that has a penalty for following `previous_words`, with that penalty."""
        if self._config.bans_in_response:
            yield from ((word, _BAN_PENALTY) for word in set(previous_words))
        for size in range(1, min(len(previous_words) + 1, _MAX_NGRAM_SIZE)):
            for word in history.ngram_continuations.get(previous_words[-size:], ()):
                yield word, self._config.strength
