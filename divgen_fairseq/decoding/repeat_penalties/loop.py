"""The repeat penalty that acts only on loops, for output that is not a translation."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.repeat_penalties.base import LastWords, RepeatPenalty, select_hypotheses
from divgen_fairseq.decoding.repeat_penalties.suffix_matching import extend_matches
from divgen_fairseq.decoding.token_text import FIRST_LETTER, MAX_TOKEN_LENGTH, SPACE, LineState, TokenText
from divgen_fairseq.decoding.word_segmentation import WordBoundaries

# A character n-gram that last occurred d characters earlier adds 1 / d extra copies, as in `divgen detect`.
_NGRAM_ORDER, _MIN_DISTANCE = 6, 4
_NOVEL_NGRAM_DISCOUNT = 0.02

# The limit of prose, in extra copies.
_MAX_COPY_COUNT = 0.72
_WORD_MARGIN = 0.5  # added to it inside a word
# The limit of an exact loop, in tokens after its first period: two periods, within these bounds.
_MIN_LOOP_LIMIT, _MAX_THIRD_COPY_LENGTH = 24, 32
_NEWLINE_LOOP_LIMIT = 3
_STRICT_LOOP_LIMIT = 3  # or one period, in a strict hypothesis
_ACTIVE_STEP_COUNT = 48
_MAX_ROW_NUMBER_DISTANCE = 8  # tokens after a letter; a column of only numbers is not a numbered list

# Weights at strength 1, in nats.
_LIMIT_PENALTY = 8.0  # for exceeding the limit of prose
_COPY_WEIGHT = 20.0  # per copy above that limit
_LOOP_WEIGHT = 2.0  # per token above the limit of an exact loop
_SPAN_WEIGHT = 0.8  # per character of a repeated span, in a strict hypothesis

_WINDOW_SIZE = 1024  # characters
_POSITION_MASK = 2**24 - 1
_WORD_END_BIT = 2**24  # set in an n-gram that ends with a space, or in a script that may have none
_FIRST_UNSPACED_LETTER = 0x0E00
_HASH_BASE = 0x2545F4914F6CDD1D
_ROW_HASH_BASE = 0x5851F42D4C957F2D  # with `_HASH_BASE`, the next row would equal the next character
_ROW_NUMBER = -1


class _State(NamedTuple):
    """The state of some hypotheses. Every shape begins with [batch, beam], or [batch, candidates]."""

    context: Tensor
    """[_NGRAM_ORDER - 1] last characters."""
    copy_count: Tensor
    """The largest number of extra copies in a span that ends here."""
    span_length: Tensor
    """The number of consecutive repeated n-grams that end here."""
    can_end_word: Tensor
    line_state: Tensor
    letter_distance: Tensor
    """The number of tokens since the last letter."""
    active_steps: Tensor
    """The number of steps for which the hypothesis remains active."""
    is_strict: Tensor
    """Whether it is active, and the span or sentence that activated it has ended."""
    tokens: Tensor
    """[length] tokens, with `_ROW_NUMBER` for the number of a list item."""
    positions: Tensor
    """[length + 1] number of characters before each token."""
    match_lengths: Tensor
    """[length] matches against `tokens`, as in `extend_matches`."""
    prompt: Tensor
    prompt_match_lengths: Tensor
    """[prompt_length + 1] matches against `prompt`."""

    def flatten_rows(self) -> "_State":
        """Merge the first two dimensions, which is how the state is stored between steps."""
        return _State(*(tensor.flatten(0, 1) for tensor in self))

    def select_rows(self, indices: Tensor) -> "_State":
        """Select from a flattened state by [batch, count] `indices`."""
        return _State(*(tensor[indices] for tensor in self))


class _Extension(NamedTuple):
    """The effect of one more token on each hypothesis of a `_State`."""

    length: Tensor
    """The number of characters that it adds."""
    characters: Tensor
    """[_NGRAM_ORDER + MAX_TOKEN_LENGTH] the context and those characters, padded with spaces."""
    ngrams: Tensor
    """[MAX_TOKEN_LENGTH + 1] the n-gram that ends at each one: its hash, and its position in the low bits."""
    distances: Tensor
    """[MAX_TOKEN_LENGTH + 1] characters since each n-gram's last occurrence, or 0 if it is novel."""
    copy_counts: Tensor
    """[MAX_TOKEN_LENGTH + 2] `_State.copy_count` before the token, and after each of `ngrams`."""
    span_lengths: Tensor
    """[MAX_TOKEN_LENGTH + 2] the same for `_State.span_length`."""
    prompt_match_lengths: Tensor


class LoopPenalty(RepeatPenalty):
    """Penalizes only the tokens that would make a hypothesis loop.

    Prose is limited by its number of extra copies, as `metrics.loop_spans` counts them, which includes
    near-copies and ignores case, punctuation and tokenization. Rows of lists, tables and code resemble each
    other by design, so only the limit on exact loops of tokens applies to them. A repeat that lies within one
    span copied from the prompt does not count.

    A hypothesis whose most probable token exceeds a limit becomes active. The penalty is finite, so a
    confident model completes its sentence instead of substituting an improbable word. From there, and for a
    number of steps, the hypothesis is strict: every repeated span has a penalty, since the model would
    otherwise continue with a variant of the loop.

    Args:
        prompts: [batch, prompt_length] token ids of the target vocabulary. The length may be 0.
        boundaries: The word boundaries of the target vocabulary. All tensors are on the device of the scores.
        strength: The multiplier of the penalties.
        text: The tables of the target vocabulary.
    """

    # It matches characters, so previous tokens are no more likely to have a penalty than others.
    rescores_previous_tokens = False

    def __init__(self, prompts: Tensor, boundaries: WordBoundaries, strength: float, text: TokenText) -> None:
        super().__init__(len(prompts), boundaries)
        self._strength, self._text = strength, text
        self._has_letter = text.characters.amax(1) >= FIRST_LETTER
        self._is_newline = text.next_states[:, LineState.PROSE] == LineState.ROW_START
        self._offsets = torch.arange(MAX_TOKEN_LENGTH + 2, device=prompts.device)
        zeros = prompts.new_zeros(len(prompts), 1)
        empty = prompts.new_zeros(len(prompts), 1, 0, dtype=torch.int32)
        state = _State(
            context=F.pad(zeros[..., None] + SPACE, (_NGRAM_ORDER - 2, 0)),
            copy_count=zeros.float(),
            span_length=zeros,
            can_end_word=zeros == 0,
            line_state=zeros + LineState.PARAGRAPH_START,
            letter_distance=zeros,
            active_steps=zeros.clone(),
            is_strict=zeros != 0,
            tokens=empty,
            positions=F.pad(empty, (1, 0)),
            match_lengths=empty,
            prompt=prompts[:, None].int(),
            prompt_match_lengths=F.pad(empty, (prompts.size(1) + 1, 0)),
        )
        self._state = state.flatten_rows()
        # [batch, beam, _WINDOW_SIZE + 1]: a ring buffer of n-grams, and a last column for unused writes.
        self._ngrams = prompts.new_zeros(len(prompts), 1, _WINDOW_SIZE + 1)
        self._sorted_ngrams = prompts.new_zeros(1)

    def compute_penalties(self, beam_indices: Tensor, next_tokens: Tensor, log_probs: Tensor) -> Tensor:
        indices = self._flatten_indices(beam_indices)
        state = self._state.select_rows(indices)
        extension = self._extend_state(state, indices, next_tokens)
        is_best = log_probs == self._compute_sibling_maxima(log_probs, indices)
        # A penalty inside a word would misspell it, so a word pays at its first token.
        extends_word = (extension.characters[..., _NGRAM_ORDER - 2 : _NGRAM_ORDER] != SPACE).all(-1)
        extends_word &= ~(self._boundaries.can_start_word[next_tokens] & state.can_end_word)
        extends_word &= extension.length > 0

        copy_counts, span_lengths = self._measure_copies(extension, indices, next_tokens)
        copy_excess = copy_counts - _MAX_COPY_COUNT - _WORD_MARGIN * extends_word
        copy_excess.masked_fill_(state.line_state >= LineState.ROW_START, 0).clamp_(min=0)
        loop_excess, strict_loop_excess = self._measure_exact_loops(state, extension, next_tokens)

        triggers = is_best & ((copy_excess > 0) | (loop_excess > 0))
        new_steps = triggers.flatten() * _ACTIVE_STEP_COUNT
        self._state.active_steps.scatter_reduce_(0, indices.flatten(), new_steps, "amax")
        penalties = _LIMIT_PENALTY * (copy_excess > 0) + _COPY_WEIGHT * copy_excess
        strict_penalties = _LOOP_WEIGHT * strict_loop_excess + _SPAN_WEIGHT * span_lengths * ~extends_word
        penalties += torch.where(state.is_strict, strict_penalties, _LOOP_WEIGHT * loop_excess)
        # Nor may a hypothesis avoid the penalty of its next word by omitting the space before it.
        best_penalties = self._compute_sibling_maxima(penalties * is_best, indices)
        return self._strength * torch.maximum(penalties, best_penalties * extends_word)

    def reorder_state(self, reorder: BeamReorder) -> None:
        super().reorder_state(reorder)
        self._parent_indices = reorder.beam_indices  # applied in `append_tokens`, after its n-gram lookup

    def append_tokens(self, tokens: Tensor) -> LastWords:
        indices, last_tokens = self._parent_indices, tokens[:, :, -1]
        state = self._state.select_rows(indices)
        extension = self._extend_state(state, indices, last_tokens)
        length = extension.length[..., None]
        line_state = self._text.next_states[last_tokens, state.line_state]
        is_row_number = (line_state == LineState.ROW_NUMBER) | (line_state == LineState.LEADING_NUMBER)
        is_row_number &= state.letter_distance < _MAX_ROW_NUMBER_DISTANCE
        keys = self._text.match_ids[last_tokens].masked_fill(is_row_number, _ROW_NUMBER)
        span_length = extension.span_lengths.gather(2, length)[..., 0]
        ends_span = (span_length == 0) | (line_state != LineState.PROSE)
        self._state = _State(
            context=extension.characters.gather(2, length + self._offsets[: _NGRAM_ORDER - 1]),
            copy_count=extension.copy_counts.gather(2, length)[..., 0] * (line_state < LineState.ROW_START),
            span_length=span_length,
            can_end_word=self._boundaries.can_end_word[last_tokens],
            line_state=line_state,
            letter_distance=(state.letter_distance + 1) * ~self._has_letter[last_tokens],
            active_steps=state.active_steps - 1,
            is_strict=(state.active_steps > 0) & (state.is_strict | ends_span),
            tokens=torch.cat([state.tokens, keys[..., None]], 2),
            positions=torch.cat([state.positions, state.positions[..., -1:] + length.int()], 2),
            match_lengths=extend_matches(state.match_lengths, state.tokens, keys),
            prompt=state.prompt,
            prompt_match_lengths=extension.prompt_match_lengths,
        ).flatten_rows()
        columns = torch.where(self._offsets[:-1] < length, extension.ngrams % _WINDOW_SIZE, _WINDOW_SIZE)
        self._ngrams = select_hypotheses(self._ngrams, indices).scatter_(2, columns, extension.ngrams)
        row_indices = torch.arange(indices.numel(), device=indices.device).view_as(indices)
        self._sorted_ngrams = _add_row_index(self._ngrams[..., :-1], row_indices).flatten().sort().values
        return super().append_tokens(tokens)

    def _extend_state(self, state: _State, indices: Tensor, tokens: Tensor) -> _Extension:
        """Append [batch, count] `tokens` to `state`, which holds the hypotheses at `indices`."""
        characters = self._text.characters[tokens]
        skips_space = (characters[..., 0] == SPACE) & (state.context[..., -1] == SPACE)
        characters = torch.where(skips_space[..., None], characters[..., 1:], characters[..., :-1])
        characters = torch.cat([state.context, characters], 2)
        windows = characters.unfold(2, MAX_TOKEN_LENGTH + 1, 1)
        hashes = torch.zeros_like(windows[:, :, 0])
        for window in windows.unbind(2):
            hashes.add_(window).mul_(_HASH_BASE)
        positions = state.positions[..., -1:] + self._offsets[1:]
        ends_word = (windows[:, :, -1] == SPACE) | (windows[:, :, -1] >= _FIRST_UNSPACED_LETTER)
        ngrams = hashes & ~(_WORD_END_BIT | _POSITION_MASK) | ends_word * _WORD_END_BIT | positions

        # Sorting puts each n-gram right after its previous occurrence.
        queries = _add_row_index(ngrams, indices)
        distances = queries - self._sorted_ngrams[torch.searchsorted(self._sorted_ngrams, queries) - 1]
        prompt_match_lengths = extend_matches(state.prompt_match_lengths, state.prompt, tokens.int())
        copy_lengths = prompt_match_lengths.amax(-1, keepdim=True).long()
        copy_starts = state.positions.gather(2, state.tokens.size(-1) + 1 - copy_lengths.clamp(min=1))
        is_repeat = (distances > 0) & (distances < positions) & (windows.amax(2) >= FIRST_LETTER)
        is_repeat &= (positions - distances <= copy_starts) | (copy_lengths == 0)

        gains = torch.where(is_repeat, 1 / distances.clamp(min=_MIN_DISTANCE), -_NOVEL_NGRAM_DISCOUNT)
        return _Extension(
            length=(self._text.lengths[tokens] - skips_space.long()).clamp_(min=0),
            characters=characters,
            ngrams=ngrams,
            distances=distances * is_repeat,
            copy_counts=_sum_with_floor(state.copy_count, gains),
            span_lengths=_sum_with_floor(state.span_length, torch.where(is_repeat, 1, -_POSITION_MASK)),
            prompt_match_lengths=prompt_match_lengths,
        )

    def _measure_copies(
        self, extension: _Extension, indices: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the largest copy count and span length within the word that each of `tokens` begins."""
        length = extension.length[..., None]
        # The space after a word is unavoidable, so it counts as part of that word, and not of the next.
        is_counted = (
            (self._offsets[:-1] <= length) & (extension.distances > 0) & self._has_letter[tokens, None]
        )
        is_counted[..., 0] &= extension.characters[..., _NGRAM_ORDER - 1] != SPACE
        copy_counts = (extension.copy_counts[..., 1:] * is_counted).amax(-1)

        # Assume that the word ends as it did at the previous occurrence.
        last_index = (length - 1).clamp_(min=0)
        distances = (extension.distances * is_counted).gather(2, last_index)
        columns = (extension.ngrams.gather(2, last_index) - distances + self._offsets) % _WINDOW_SIZE
        ends_word = self._ngrams.take(indices[..., None] * (_WINDOW_SIZE + 1) + columns) & _WORD_END_BIT > 0
        word_counts = ends_word.byte().argmax(2, keepdim=True) / distances.clamp(min=_MIN_DISTANCE)
        word_counts = (word_counts + extension.copy_counts.gather(2, length)) * (distances > 0)
        span_lengths = (extension.span_lengths[..., 1:] * is_counted).amax(-1)
        return torch.maximum(copy_counts, word_counts[..., 0]), span_lengths

    def _measure_exact_loops(
        self, state: _State, extension: _Extension, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return by how much each of `tokens` exceeds the loop limit, and that of a strict hypothesis."""
        match_lengths = extend_matches(state.match_lengths, state.tokens, self._text.match_ids[tokens])
        match_lengths *= match_lengths >= extension.prompt_match_lengths.amax(-1, keepdim=True)
        periods = torch.arange(match_lengths.size(-1), 0, -1, device=tokens.device, dtype=torch.int32)
        limits = (periods + periods.clamp(max=_MAX_THIRD_COPY_LENGTH)).clamp_(min=_MIN_LOOP_LIMIT)
        newline_excess = (match_lengths[..., -1] - _NEWLINE_LOOP_LIMIT) * self._is_newline[tokens]
        excess = torch.maximum((match_lengths - limits).amax(-1), newline_excess)
        strict_excess = (match_lengths - periods.clamp(min=_STRICT_LOOP_LIMIT)).amax(-1)
        return excess.clamp_(min=0), strict_excess.clamp_(min=0)

    def _compute_sibling_maxima(self, values: Tensor, indices: Tensor) -> Tensor:
        """Return, for each candidate, the maximum of `values` over the candidates of its hypothesis."""
        maxima = values.new_full((self._state.copy_count.numel(),), -math.inf)
        return maxima.scatter_reduce_(0, indices.flatten(), values.flatten(), "amax")[indices]


def _add_row_index(ngrams: Tensor, row_indices: Tensor) -> Tensor:
    """Make the hashes of [batch, count, n] `ngrams` specific to a hypothesis, so that all share one table."""
    return ngrams + (row_indices * _ROW_HASH_BASE & ~_POSITION_MASK)[..., None]


def _sum_with_floor(initial: Tensor, increments: Tensor) -> Tensor:
    """Return the running sum of `initial` and `increments`, which restarts wherever it falls below 0."""
    sums = torch.cat([initial[..., None], increments], -1).cumsum(-1)
    return sums - sums.cummin(-1).values.clamp_(max=0)
