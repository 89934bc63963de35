"""Runs the logits processors inside fairseq's search, for the options that only that search supports."""

from collections.abc import Sequence

import torch
from fairseq.sequence_generator import EnsembleModelWithAlignment
from torch import Tensor

from divgen_fairseq.adapters.generation.ensemble import InferenceEnsemble, NetInput
from divgen_fairseq.decoding.incremental.base import BeamReorder, compute_next_log_probs
from divgen_fairseq.decoding.processors.base import OptionValues, apply_processors
from divgen_fairseq.decoding.processors.context import Responses

# A key of `net_input`: each row's index in the full batch, of which the search may decode a subset.
BATCH_INDICES_KEY = "batch_indices"


class FairseqSearchAdapter(EnsembleModelWithAlignment):
    """Replaces the `model` of a `SequenceGenerator` for one batch.

    Args:
        ensemble: Models that run their fairseq modules, which provide the attention weights.
        values: The option values.
        beam_size: The generator's beam size.
        earlier_responses: For each sentence of the full batch, its speaker's earlier responses.
        start_token: The first decoder input.
        prefix_tokens: [full_batch, length] tokens that the search forces, if any.
    """

    def __init__(
        self,
        ensemble: InferenceEnsemble,
        values: OptionValues,
        beam_size: int,
        earlier_responses: Sequence[Responses],
        start_token: int,
        prefix_tokens: Tensor | None,
    ) -> None:
        super().__init__([inference_model.model for inference_model in ensemble.models])
        self._ensemble, self._values, self._beam_size = ensemble, values, beam_size
        self._earlier_responses = earlier_responses
        self._start_token, self._prefix_tokens = start_token, prefix_tokens

    def forward_encoder(self, net_input: NetInput) -> list:
        """Start the decoders and processors. They keep the encoder outputs, so the result is empty."""
        net_input = dict(net_input)
        rows = net_input.pop(BATCH_INDICES_KEY).tolist()
        responses = [self._earlier_responses[row] for row in rows]
        prefix_tokens = None if self._prefix_tokens is None else self._prefix_tokens[rows]
        batch = self._ensemble.task_format.split_batch(
            net_input["src_tokens"], self._start_token, prefix_tokens
        )
        self._base_decoders = self._ensemble.start_decoders(net_input, self._beam_size)
        self._decoders, self._processors = self._ensemble.build_rules(
            self._base_decoders, self._values, batch, responses, self._beam_size
        )
        return []

    def reorder_encoder_out(self, encoder_outs: list, new_order: Tensor) -> list:
        return []

    def forward_decoder(
        self, tokens: Tensor, encoder_outs: list, incremental_states: list, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        # In the first step, a decoder has one hypothesis per sentence, and fairseq a beam of identical ones.
        self._active_beam_size = self._beam_size if tokens.size(1) > 1 else 1
        self._batch_size = len(tokens) // self._beam_size
        tokens = tokens.unflatten(0, (self._batch_size, self._beam_size))[:, : self._active_beam_size]
        log_probs = compute_next_log_probs(self._decoders, tokens, temperature).float()
        log_probs = apply_processors(self._processors, tokens.flatten(0, 1), log_probs)
        log_probs = log_probs.unflatten(0, tokens.shape[:2]).expand(-1, self._beam_size, -1)
        attentions = [
            attention
            for decoder in self._base_decoders
            if (attention := getattr(decoder, "attention", None)) is not None
        ]
        return log_probs.flatten(0, 1).contiguous(), torch.stack(attentions).mean(0) if attentions else None

    def reorder_incremental_state(self, incremental_states: list, new_order: Tensor) -> None:
        beam_indices = new_order.view(-1, self._beam_size)
        batch_indices = (
            beam_indices[:, 0] // self._beam_size if len(beam_indices) < self._batch_size else None
        )
        reorder = BeamReorder(beam_indices // (self._beam_size // self._active_beam_size), batch_indices)
        for decoder in self._decoders:
            decoder.reorder_state(reorder)
        for processor in self._processors:
            processor.reorder_state(reorder)
