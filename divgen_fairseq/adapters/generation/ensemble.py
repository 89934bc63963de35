"""An ensemble of fairseq models, and the decoders and logits processors that it builds for each batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.generation.inference_model import InferenceModel
from divgen_fairseq.adapters.generation.prompts import PrefilledDecoder, PromptSkippingProcessor
from divgen_fairseq.adapters.generation.task_format import Affixes, InputType, SplitBatch, TaskFormat
from divgen_fairseq.decoding.incremental.base import IncrementalDecoder, compute_next_log_probs
from divgen_fairseq.decoding.lexicon import Lexicon, Word
from divgen_fairseq.decoding.processors.base import LogitsProcessor, OptionValues
from divgen_fairseq.decoding.processors.context import BatchContext, Responses
from divgen_fairseq.decoding.processors.ngram_blocking import NGramBlocking
from divgen_fairseq.decoding.processors.registry import ProcessedDecoder, list_enabled_classes

NetInput = dict[str, Tensor]


class InferenceEnsemble:
    """The models of an ensemble, with the state that they keep between batches.

    Args:
        models: The models, prepared for inference.
        task_format: The format of their sequences.
    """

    def __init__(self, models: Sequence[InferenceModel], task_format: TaskFormat) -> None:
        self.models, self.task_format, self.vocabulary = models, task_format, task_format.vocabulary
        self._device = next(models[0].model.parameters()).device
        self._lexicons: dict[Affixes, Lexicon] = {}

    def start_decoders(self, net_input: NetInput, beam_size: int) -> list[IncrementalDecoder]:
        """Encode `net_input`, and return each model's decoder for up to `beam_size` hypotheses a sentence."""
        return [
            model.start_decoding(self.select_inputs(model, net_input), beam_size) for model in self.models
        ]

    def build_rules(
        self,
        decoders: Sequence[IncrementalDecoder],
        values: OptionValues,
        batch: SplitBatch,
        earlier_responses: Sequence[Responses],
        beam_size: int,
    ) -> tuple[list[IncrementalDecoder], list[LogitsProcessor]]:
        """Build the enabled processors for one batch.

        Args:
            decoders: The result of `start_decoders`.
            values: The option values.
            batch: The result of `TaskFormat.split_batch`.
            earlier_responses: For each sentence, its speaker's earlier responses.
            beam_size: The value that was passed to `start_decoders`.

        Returns:
            Each decoder, wrapped in its own instances of the per-model processors; and the other processors.
        """
        prompt_lengths = [len(affixes.decoder_prompt) for affixes in batch.affixes]
        all_rows = list(range(len(prompt_lengths)))

        def build_for_rows(
            cls: type[LogitsProcessor], model: InferenceModel | None, rows: list[int]
        ) -> LogitsProcessor:
            affixes = batch.affixes[rows[0]]
            has_source = self.task_format.input_type is InputType.TEXT
            context = BatchContext(
                batch.source_tokens[rows],
                self.vocabulary,
                self._get_lexicon(affixes) if has_source else None,
                [earlier_responses[row] for row in rows],
                partial(self._start_decoder, model, affixes, beam_size) if model and has_source else None,
                [affixes.source_prefix] * len(rows),
            )
            return cls.from_options(values, context)

        def build_processor(cls: type[LogitsProcessor], model: InferenceModel | None) -> LogitsProcessor:
            # As in fairseq, --no-repeat-ngram-size also bans the n-grams of the prompt.
            if cls is NGramBlocking or (len(batch.row_groups) == 1 and prompt_lengths[0] == 1):
                return build_for_rows(cls, model, all_rows)
            build = partial(build_for_rows, cls, model)
            return PromptSkippingProcessor(build, batch.row_groups, prompt_lengths, self._device)

        classes = list_enabled_classes(values)
        wrapped_decoders: list[IncrementalDecoder] = []
        for model, decoder in zip(self.models, decoders, strict=True):
            processors = [build_processor(cls, model) for cls in classes if cls.stage.is_per_model]
            wrapped_decoders.append(ProcessedDecoder(decoder, processors) if processors else decoder)
        return wrapped_decoders, [build_processor(cls, None) for cls in classes if not cls.stage.is_per_model]

    def select_inputs(self, model: InferenceModel, net_input: NetInput) -> NetInput:
        """Return the part of `net_input` that `model` reads."""
        return DialogueNeeds.from_model(model.model).select_decoding_inputs(net_input, self.vocabulary.pad)

    def _get_lexicon(self, affixes: Affixes) -> Lexicon:
        """Return the lexicon for a language pair. Its caller adds the source prefix to each word."""
        if affixes not in self._lexicons:
            self._lexicons[affixes] = Lexicon(partial(self._compute_first_log_probs, affixes))
        return self._lexicons[affixes]

    def _start_decoder(
        self, model: InferenceModel, affixes: Affixes, beam_size: int, sources: list[Word]
    ) -> IncrementalDecoder:
        """Implement `BatchContext.start_decoder`, for `sources` that end in EOS and have no tags."""
        sources = [
            affixes.source_prefix + source[:-1] + (affixes.source_suffix or source[-1:]) for source in sources
        ]
        decoder = model.start_decoding(self.select_inputs(model, self._collate_sources(sources)), beam_size)
        return PrefilledDecoder(decoder, self._expand_prompt(affixes.decoder_prompt, len(sources))[:, :, :-1])

    def _compute_first_log_probs(self, affixes: Affixes, sources: list[Word]) -> Tensor:
        prompt, generated_prefix = affixes.decoder_prompt, self.task_format.generated_prefix
        prompt += tuple(token for token in generated_prefix if token not in prompt)
        tokens = self._expand_prompt(prompt, len(sources))
        net_input = self._collate_sources([source + affixes.source_suffix for source in sources])
        decoders = [
            PrefilledDecoder(decoder, tokens[:, :, :-1]) for decoder in self.start_decoders(net_input, 1)
        ]
        return compute_next_log_probs(decoders, tokens[:, :, -1:])

    def _expand_prompt(self, prompt: Word, batch_size: int) -> Tensor:
        return torch.tensor(prompt, device=self._device).repeat(batch_size, 1, 1)

    def _collate_sources(self, sources: list[Word]) -> NetInput:
        padding = (self.vocabulary.pad,) * max(map(len, sources))
        pads_left = self.task_format.left_pad_source
        rows = [
            padding[len(source) :] + source if pads_left else source + padding[len(source) :]
            for source in sources
        ]
        return {
            "src_tokens": torch.tensor(rows, device=self._device),
            "src_lengths": torch.tensor(list(map(len, sources)), device=self._device),
        }
