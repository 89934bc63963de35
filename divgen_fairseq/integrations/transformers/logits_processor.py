"""Runs the project's logits processors inside the searches of transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.base import apply_processors
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.registry import build_processors
from divgen_fairseq.decoding.processors.repeat_control import RepeatControl
from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers.expectation import (
    has_joined_vocabulary,
    has_source_text,
    infer_expectation,
)
from divgen_fairseq.integrations.transformers.lexicon import get_lexicon
from divgen_fairseq.integrations.transformers.sources import split_sources
from divgen_fairseq.integrations.transformers.vocabulary import get_vocabulary


class RepeatControlLogitsProcessor(LogitsProcessor):
    """Repeat control for one call of a model's `generate`. For a speech model, it serves any number of calls.

    Args:
        model: An encoder-decoder, decoder-only or speech model.
        tokenizer: Its tokenizer, or the processor that has one.
        input_ids: [batch, source_length] padded sources of that call. Only an encoder of text uses them.
        num_beams: The `num_beams` of that call.
        strength: The multiplier of the penalties.
        repeat_expectation: A value of `--repeat-expectation`. The default is "source" if the model or every
            input's instruction shows that the task is translation, and "loops" otherwise.
        prefix: The task prefix that every source begins with. Its words are not translated. By default, a
            T5 model's prefix ends at a colon in the first 12 tokens, and other models have none.
        forced_bos_token_id: The target language tag of that call, if it has one.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        input_ids: Tensor | None = None,
        *,
        num_beams: int,
        strength: float = 1.0,
        repeat_expectation: str | None = None,
        prefix: str | None = None,
        forced_bos_token_id: int | None = None,
    ) -> None:
        validate_options(strength, repeat_expectation)
        self._model, self._tokenizer = model, getattr(tokenizer, "tokenizer", tokenizer)
        self._input_ids = input_ids if has_source_text(model) and has_joined_vocabulary(model) else None
        if repeat_expectation is None:
            rows = [[]] if self._input_ids is None else self._input_ids.tolist()
            is_translation = all(infer_expectation(model, self._tokenizer, row) == "source" for row in rows)
            repeat_expectation = "source" if is_translation else "loops"
        self._values = {"repeat_control": strength, "repeat_expectation": repeat_expectation}
        self._sources = None
        if repeat_expectation == "source" and has_source_text(model):
            if not has_joined_vocabulary(model):
                raise InputError(
                    "repeat_expectation source needs one vocabulary for both languages, but the model has "
                    "two. Use loops instead."
                )
            if input_ids is None:
                raise InputError("repeat control reads the source tokens. Pass them as input_ids.")
            self._sources = split_sources(self._tokenizer, input_ids, prefix, "t5" in model.config.model_type)
        self._beam_size = num_beams
        self._forced_tokens = () if forced_bos_token_id is None else (forced_bos_token_id,)
        self._previous_tokens: Tensor | None = None  # [batch * beam, length]
        self._prompt_length = 0

    def set_begin_index(self, begin_index: int) -> None:
        """Start a new search. Whisper calls this before each 30-second window."""
        self._previous_tokens = None

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        """Adjust the [batch * beam, vocab] `scores` that follow the [batch * beam, length] `input_ids`."""
        # Beam search passes log-probabilities, and the other searches pass logits that they may keep.
        needs_softmax = self._sources is not None and self._beam_size == 1
        scores = scores.float().log_softmax(-1) if needs_softmax else scores.to(torch.float32, copy=True)
        # The rules are many small operations, which this mode speeds up. They write to `scores`, so that the
        # caller still gets an ordinary tensor.
        with torch.inference_mode():
            scores.copy_(self._process_scores(input_ids, scores))
        return scores

    def _process_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Only the translation penalty compares the hypotheses of a sentence. For the others, each hypothesis
        # is a sentence, so they do not depend on the beam size, which Whisper's temperature fallback changes.
        group_size = 1 if self._sources is None else self._beam_size
        is_fallback = self._model.main_input_name != "input_ids" and input_ids.size(1) == self._prompt_length
        if self._previous_tokens is None or is_fallback:
            self._start_processors(input_ids, scores.size(1), group_size)
            stride = group_size  # the hypotheses of a sentence are still identical
        else:
            parent_indices = _find_parents(self._previous_tokens, input_ids, self._beam_size)
            if input_ids.size(1) == self._prompt_length + 1:
                parent_indices //= group_size
            for processor in self._processors:
                processor.reorder_state(BeamReorder(parent_indices.view(-1, group_size), None))
            stride = 1
        self._previous_tokens = input_ids.clone()
        tokens = F.pad(input_ids[::stride, self._prompt_length :], (1, 0))  # no rule reads the start token
        scores = apply_processors(self._processors, tokens, scores[::stride].contiguous())
        return scores if stride == 1 else scores.repeat_interleave(stride, 0)

    def _start_processors(self, prompts: Tensor, vocab_size: int, group_size: int) -> None:
        """Build the processors, given the [batch * beam, length] decoder prompts."""
        self._prompt_length = prompts.size(1)
        sentence_count = len(prompts) // group_size
        source_tokens = prompts[:, :0] if self._model.config.is_encoder_decoder else prompts
        lexicon, prefixes = None, []
        if self._input_ids is not None:
            source_count = len(self._input_ids)
            if len(prompts) % source_count or self._beam_size not in (1, len(prompts) // source_count):
                raise InputError(
                    f"generate has {len(prompts)} hypotheses, but the processor has {source_count} sources "
                    f"and num_beams={self._beam_size}. Pass the same input_ids and num_beams to both."
                )
            source_tokens, copy_count = self._input_ids, sentence_count // source_count
            if self._sources is not None:
                source_tokens = self._sources.tokens
                decoder_prompt = (int(prompts[0, 0]), *self._forced_tokens)
                lexicon = get_lexicon(self._model, self._sources.suffix, decoder_prompt)
                prefixes = [prefix for prefix in self._sources.prefixes for _ in range(copy_count)]
            source_tokens = source_tokens.to(prompts.device).repeat_interleave(copy_count, 0)
        vocabulary = get_vocabulary(self._tokenizer, vocab_size)
        context = BatchContext(
            source_tokens, vocabulary, lexicon, [()] * sentence_count, task_prefixes=prefixes
        )
        self._processors = build_processors(self._values, context, per_model=False)


def validate_options(strength: float, repeat_expectation: str | None) -> None:
    """Raise `InputError` unless both are valid arguments of `RepeatControlLogitsProcessor`."""
    strength_option, expectation_option = RepeatControl.options
    if not strength_option.at_least <= strength < strength_option.below:
        raise InputError(
            f"repeat_control must be at least {strength_option.at_least:g} and below "
            f"{strength_option.below:g}, but is {strength}"
        )
    if repeat_expectation not in (None, *expectation_option.choices):
        raise InputError(
            f"repeat_expectation must be one of {', '.join(expectation_option.choices)}, "
            f"but is {repeat_expectation!r}"
        )


def _find_parents(previous_tokens: Tensor, tokens: Tensor, beam_size: int) -> Tensor:
    """Return the row of `previous_tokens` that each row of `tokens` extends, which transformers omits."""
    if tokens[:, :-1].shape != previous_tokens.shape:
        raise InputError(
            "RepeatControlLogitsProcessor must see each step of one generate call exactly once. Build a "
            "new one for each call, and do not use assisted generation."
        )
    rows = torch.arange(len(tokens), device=tokens.device)[:, None]
    # The rows of the same beam, beginning with the row itself.
    siblings = rows - rows % beam_size + (rows + torch.arange(beam_size, device=tokens.device)) % beam_size
    siblings.clamp_(max=len(tokens) - 1)
    is_parent = (tokens[:, None, :-1] == previous_tokens[siblings]).all(-1)
    if not is_parent.any(1).all():
        raise InputError(
            f"a hypothesis extends none of the num_beams={beam_size} hypotheses of the previous step. "
            "Build a RepeatControlLogitsProcessor for each generate call, with that call's num_beams."
        )
    return siblings.gather(1, is_parent.byte().argmax(1, keepdim=True))[:, 0]
