"""The GPT of TransferTransfo as a fairseq encoder and decoder, and its inference model."""

import logging
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.data import Dictionary
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from divgen_fairseq.adapters.models.fairseq_transformer import ProjectionFactory, get_dropout_rate
from divgen_fairseq.adapters.models.inference_transformer import InferenceTransformer
from divgen_fairseq.adapters.models.pretrained_weights import GptShape
from divgen_fairseq.adapters.models.shared_stack import JointLayer, SharedStackDecoder, SharedStackEncoder
from divgen_fairseq.kernels.linear import fuse_linear_layers
from divgen_fairseq.layers.dialogue_prompt import (
    DialoguePrompt,
    SpeakerEmbedding,
    SpecialTokenIds,
    build_prompt,
)
from divgen_fairseq.layers.transformer import PackedTransformer
from divgen_fairseq.layers.transformer_blocks import TransformerStack
from divgen_fairseq.tokenization.pretrained import PARTNER_SPEAKER_TOKEN, SELF_SPEAKER_TOKEN

logger = logging.getLogger(__name__)

_RESERVED_RESPONSE_POSITIONS = 64
_UNLIMITED_POSITIONS = 10**6


class GptDecoder(SharedStackDecoder):
    """The parameters of a GPT. They are uninitialized: load a pretrained model or a checkpoint.

    Args:
        args: The fields of `TransferTransfoConfig`.
        shape: The architecture of the pretrained model.
        dictionary: The task's dictionary, including the speaker tokens.
    """

    def __init__(self, args: Namespace, shape: GptShape, dictionary: Dictionary) -> None:
        super().__init__(dictionary)
        speaker_ids = map(dictionary.index, (SELF_SPEAKER_TOKEN, PARTNER_SPEAKER_TOKEN))
        self.special_ids = SpecialTokenIds(dictionary.bos(), dictionary.pad(), dictionary.eos(), *speaker_ids)
        # The limit is independent of the response, so training, scoring and decoding use the same prompt.
        self.max_prompt_length = shape.positions - min(_RESERVED_RESPONSE_POSITIONS, shape.positions // 4)
        self.max_source_positions = self.max_target_positions = _UNLIMITED_POSITIONS
        layer_args = Namespace(
            decoder_embed_dim=shape.width,
            decoder_ffn_embed_dim=shape.inner_width,
            decoder_attention_heads=shape.heads,
            dropout=args.dropout,
            attention_dropout=args.attention_dropout,
            activation_dropout=0.0,
        )
        self.embed_tokens, self.embed_positions = (
            nn.Embedding.from_pretrained(torch.empty(num_embeddings, shape.width), freeze=False)
            for num_embeddings in (len(dictionary), shape.positions)
        )
        with torch.device("meta"):
            layers = [JointLayer(layer_args, None) for _ in range(shape.layers)]
            self.output_projection = nn.Linear(shape.width, len(dictionary), bias=False)
        self.layers: Any = nn.ModuleList(layers).to_empty(device="cpu")
        for layer in layers:
            layer.norm_first, layer.activation = shape.norm_first, partial(F.gelu, approximate="tanh")
        self.layer_norm = nn.LayerNorm(shape.width) if shape.norm_first else None
        self.dropout = FairseqDropout(args.dropout, "GptDecoder")
        self.output_projection.weight = self.embed_tokens.weight

    def build_packed_transformer(
        self, make_projection: ProjectionFactory = fuse_linear_layers
    ) -> PackedTransformer:
        layers = [layer.build_packed_layer(make_projection) for layer in self.layers]
        embedding = SpeakerEmbedding(
            self.embed_tokens, self.embed_positions, self.special_ids, get_dropout_rate(self.dropout)
        )
        return PackedTransformer(
            TransformerStack(embedding, layers, self.layer_norm),
            TransformerStack(replace(embedding, is_response_only=True), layers, self.layer_norm),
            self.special_ids.pad,
            is_decoder_only=True,
        )

    def compute_centered_weight(self) -> Tensor:
        """Return the output weight minus its mean row, which changes no probability and no gradient.

        GPT-2's uncentered logits are near -70, where bf16 has a resolution of 0.5 and where
        `--repeat-suppressor`, which divides only positive logits, has no effect.
        """
        weight = self.output_projection.weight
        return weight - weight.detach().mean(0)

    def output_layer(self, features: Tensor) -> Tensor:
        """Compute the same logits as a projection by `compute_centered_weight`."""
        weight = self.output_projection.weight
        with torch.autocast(weight.device.type, enabled=False):
            logits = F.linear(features.to(weight.dtype), weight)
        return logits - logits.mean(-1, keepdim=True)


class PromptEncoder(SharedStackEncoder):
    """Builds each example's prompt and runs it through the decoder's layers.

    Args:
        decoder: The decoder that owns the parameters.
    """

    def __init__(self, decoder: GptDecoder) -> None:
        super().__init__(decoder)
        self._special_ids, self._max_prompt_length = decoder.special_ids, decoder.max_prompt_length
        self._truncated_count = 0

    def build_prompt(
        self, src_tokens: Tensor, history: Tensor | None = None, persona: Tensor | None = None, **unused: Any
    ) -> DialoguePrompt:
        """Build the prompts from the entries of a batch's `net_input`.

        Args:
            src_tokens: [batch, length], the contexts.
            history: [batch, turns, length].
            persona: [batch, sentences, length].
        """
        return build_prompt(src_tokens, history, persona, self._special_ids, self._max_prompt_length)

    def build_decoding_prompt(self, net_input: dict[str, Any]) -> Tensor:
        """Build the prompts, and log a warning with the running total if any is truncated.

        Args:
            net_input: The keyword arguments of `build_prompt`.

        Returns:
            The tokens [batch, prompt_length].
        """
        prompt = self.build_prompt(**net_input)
        if prompt.truncated_count:
            self._truncated_count += prompt.truncated_count
            logger.warning(
                f"{self._truncated_count:,} prompt(s) so far truncated to {self._max_prompt_length} tokens, "
                "oldest history first"
            )
        return prompt.tokens

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None, **kwargs: Any) -> dict:
        return super().forward(self.build_decoding_prompt({"src_tokens": src_tokens, **kwargs}))


class InferenceGpt(InferenceTransformer):
    """An `InferenceTransformer` whose source is the prompt, and whose logits are centered.

    Args:
        model: A `TransferTransfoModel`.
    """

    def __init__(self, model: Any) -> None:
        output_projection = Namespace(weight=model.decoder.compute_centered_weight(), bias=None)
        super().__init__(model, model.decoder.build_packed_transformer, output_projection)

    def compute_features(
        self, net_input: dict[str, Tensor], batch_indices: Tensor, prev_output_tokens: Tensor
    ) -> Tensor:
        """Skip the truncation warning, since `start_decoding` has already counted these prompts."""
        encoder_cache = self._transformer.encode_source(self.model.encoder.build_prompt(**net_input).tokens)
        return self._transformer.decode_target(prev_output_tokens, encoder_cache.select_batch(batch_indices))

    def _get_source_tokens(self, net_input: dict[str, Tensor]) -> Tensor:
        return self.model.encoder.build_decoding_prompt(net_input)
