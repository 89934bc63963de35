"""Prepares a model for decoding, with a fast implementation if it has one, otherwise with its own modules."""

from functools import partial
from typing import Any, Protocol

import torch
from fairseq.models import FairseqIncrementalDecoder
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor

from divgen_fairseq.adapters.models.fairseq_transformer import supports_fast_path, wrap_fairseq_transformer
from divgen_fairseq.adapters.models.inference_transformer import InferenceTransformer
from divgen_fairseq.adapters.models.output_projection import get_output_projection, outputs_logits
from divgen_fairseq.decoding.incremental.base import BeamReorder, IncrementalDecoder


class InferenceModel(Protocol):
    """A model prepared for inference: a factory of incremental decoders.

    Attributes:
        model: The underlying fairseq model.
    """

    model: Any

    def start_decoding(self, net_input: dict[str, Tensor], beam_size: int) -> IncrementalDecoder:
        """Encode a batch and return its incremental decoder.

        Args:
            net_input: The encoder's keyword arguments, each of shape [batch_size, ...].
            beam_size: The number of hypotheses per sentence after the first step.
        """

    def compute_features(
        self, net_input: dict[str, Tensor], batch_indices: Tensor, prev_output_tokens: Tensor
    ) -> Tensor:
        """Run the decoder on complete hypotheses, without the output projection.

        Args:
            net_input: The encoder's keyword arguments, each of shape [batch_size, ...].
            batch_indices: [hypothesis_count]. The row of `net_input` that each hypothesis belongs to.
            prev_output_tokens: [hypothesis_count, target_length]. The decoder's input tokens.

        Returns:
            [hypothesis_count, target_length, hidden_size].
        """


def build_inference_model(model: Any, *, use_fairseq_modules: bool = False) -> InferenceModel:
    """Select the fastest implementation that supports a model.

    Args:
        model: Any fairseq model with a decoder, in eval mode. It may define `build_inference_model()`.
        use_fairseq_modules: Whether to run the model's modules even if a faster implementation exists.
    """
    retains_dropout = any(getattr(module, "apply_during_inference", False) for module in model.modules())
    if use_fairseq_modules or retains_dropout:
        return ModuleInferenceModel(model)
    if hasattr(model, "build_inference_model"):
        return model.build_inference_model()
    if isinstance(model, TransformerModelBase) and supports_fast_path(model):
        output_projection = get_output_projection(model)
        if output_projection is not None:
            return InferenceTransformer(model, partial(wrap_fairseq_transformer, model), output_projection)
    return ModuleInferenceModel(model)


class ModuleInferenceModel:
    """An `InferenceModel` that runs the model's own modules.

    Args:
        model: Any fairseq encoder-decoder or language model.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        # fairseq's convolutional models store the beam size, and require that many rows per sentence.
        self._min_beam_size = max(getattr(module, "beam_size", None) or 1 for module in model.modules())

    def start_decoding(self, net_input: dict[str, Tensor], beam_size: int) -> IncrementalDecoder:
        return IncrementalModuleDecoder(self.model, net_input, max(beam_size, self._min_beam_size))

    def compute_features(
        self, net_input: dict[str, Tensor], batch_indices: Tensor, prev_output_tokens: Tensor
    ) -> Tensor:
        inputs = {name: value[batch_indices] for name, value in net_input.items()}
        return self.model(**{**inputs, "prev_output_tokens": prev_output_tokens}, features_only=True)[0]


class IncrementalModuleDecoder:
    """An `IncrementalDecoder` that runs the model's own modules.

    For a model with an adaptive or mixture softmax, `compute_logits` returns log-probabilities.

    Args:
        model: Any fairseq encoder-decoder or language model.
        net_input: The encoder's keyword arguments, each of shape [batch_size, ...].
        beam_size: The number of rows per sentence. The model gets this many even in the first step, because
            some modules require it.

    Attributes:
        attention: [batch_size * beam_size, source_length]. The last step's attention weights, or None if the
            model does not return them.
    """

    def __init__(self, model: Any, net_input: dict[str, Tensor], beam_size: int) -> None:
        self._model, self._beam_size = model, beam_size
        self._outputs_logits = outputs_logits(model)
        is_incremental = isinstance(model.decoder, FairseqIncrementalDecoder)
        self._incremental_state: dict | None = {} if is_incremental else None
        source = net_input["src_tokens"]
        batch_indices = torch.arange(len(source), device=source.device).repeat_interleave(beam_size)
        self._encoder_out = None
        if hasattr(model, "encoder"):
            encoder_out = model.encoder.forward_torchscript(net_input)
            self._encoder_out = model.encoder.reorder_encoder_out(encoder_out, batch_indices)
        self._rows_per_hypothesis = beam_size
        self.attention: Tensor | None = None

    def compute_logits(self, tokens: Tensor) -> Tensor:
        self._rows_per_hypothesis = self._beam_size // tokens.size(1)
        prev_output_tokens = tokens.expand(-1, self._beam_size, -1).flatten(0, 1)
        kwargs = {} if self._incremental_state is None else {"incremental_state": self._incremental_state}
        output = self._model.decoder(prev_output_tokens, encoder_out=self._encoder_out, **kwargs)
        logits, extra = output[0][:, -1:], output[1] if len(output) > 1 else None
        if not self._outputs_logits:
            logits = self._model.get_normalized_probs((logits, extra), log_probs=True, sample=None)

        attention = extra.get("attn") if isinstance(extra, dict) else extra
        attention = attention[0] if isinstance(attention, list) else attention
        self.attention = None if attention is None else attention[:, -1]
        return logits[:: self._rows_per_hypothesis, 0].contiguous()

    def reorder_state(self, reorder: BeamReorder) -> None:
        new_order = reorder.beam_indices.expand(-1, self._beam_size).flatten() * self._rows_per_hypothesis
        if self._incremental_state is not None:
            self._model.decoder.reorder_incremental_state_scripting(self._incremental_state, new_order)
        # Unless a sentence was removed, every row still belongs to the same one.
        if reorder.batch_indices is not None and self._encoder_out is not None:
            self._encoder_out = self._model.encoder.reorder_encoder_out(self._encoder_out, new_order)
