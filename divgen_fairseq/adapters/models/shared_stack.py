"""fairseq modules for models that run source and target through one stack: joint attention and GPT."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fairseq.models import FairseqEncoder, transformer
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from divgen_fairseq.adapters.models.base import DivgenDecoder
from divgen_fairseq.adapters.models.fairseq_transformer import ProjectionFactory, get_dropout_rate
from divgen_fairseq.decoding.incremental.transformer import IncrementalTransformerDecoder
from divgen_fairseq.kernels.linear import fuse_linear_layers
from divgen_fairseq.layers.transformer import EncoderKVCache, PackedTransformer
from divgen_fairseq.layers.transformer_blocks import (
    AttentionBlock,
    FeedForwardBlock,
    ResidualConnection,
    TransformerLayer,
)

_DECODER_STATE_KEY = "incremental_decoder"


class JointLayer(nn.Module):
    """The parameters of a Transformer layer without cross-attention.

    Args:
        args: Provides the `decoder_*` sizes and the three dropout probabilities.
        window_size: See `TransformerLayer`.
    """

    norm_first = False
    activation: Callable[[Tensor], Tensor] = torch.relu_

    def __init__(self, args: Namespace, window_size: int | None) -> None:
        super().__init__()
        embed_dim, ffn_dim = args.decoder_embed_dim, args.decoder_ffn_embed_dim
        self.num_heads, self.window_size = args.decoder_attention_heads, window_size
        # fairseq's `Linear` has Xavier initialization. The attribute names are checkpoint keys.
        self.in_proj = transformer.Linear(embed_dim, 3 * embed_dim)  # query, key and value
        self.out_proj = transformer.Linear(embed_dim, embed_dim)
        self.self_attn_layer_norm = nn.LayerNorm(embed_dim)
        self.fc1 = transformer.Linear(embed_dim, ffn_dim)
        self.fc2 = transformer.Linear(ffn_dim, embed_dim)
        self.final_layer_norm = nn.LayerNorm(embed_dim)  # of the feed-forward sublayer
        # --retain-dropout-modules selects these by the name "JointLayer".
        self.dropout = FairseqDropout(args.dropout, "JointLayer")
        self.attention_dropout = FairseqDropout(args.attention_dropout, "JointLayer")
        self.activation_dropout = FairseqDropout(args.activation_dropout, "JointLayer")

    def build_packed_layer(self, make_projection: ProjectionFactory) -> TransformerLayer:
        """Wrap the parameters, with the dropout rates of the current training or evaluation mode.

        Args:
            make_projection: Wraps the linear layers.
        """
        wrap_norm = partial(
            ResidualConnection, norm_first=self.norm_first, dropout_rate=get_dropout_rate(self.dropout)
        )
        self_attention = AttentionBlock(
            make_projection(self.in_proj),
            make_projection(self.out_proj),
            self.num_heads,
            get_dropout_rate(self.attention_dropout),
            wrap_norm(self.self_attn_layer_norm),
        )
        feed_forward = FeedForwardBlock(
            make_projection(self.fc1),
            self.activation,
            get_dropout_rate(self.activation_dropout),
            make_projection(self.fc2),
            wrap_norm(self.final_layer_norm),
        )
        return TransformerLayer(self_attention, feed_forward, window_size=self.window_size)


class SharedStackDecoder(DivgenDecoder):
    """A decoder whose layers also encode the source. Only it registers them, so checkpoints have one copy."""

    def build_packed_transformer(
        self, make_projection: ProjectionFactory = fuse_linear_layers
    ) -> PackedTransformer:
        """Wrap the parameters, with the dropout rates of the current training or evaluation mode.

        Args:
            make_projection: Wraps the linear layers.
        """
        raise NotImplementedError

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict,
        incremental_state: dict | None = None,
        **unused: Any,
    ) -> tuple[Tensor, dict]:
        encoder_cache: EncoderKVCache = encoder_out["encoder_cache"]
        if incremental_state is None:
            features = self.build_packed_transformer().decode_target(prev_output_tokens, encoder_cache)
            return features, {"attn": None}
        decoder = self.get_incremental_state(incremental_state, _DECODER_STATE_KEY)
        if decoder is None:
            # With the identity as its output projection, `compute_logits` returns the features.
            decoder = IncrementalTransformerDecoder(
                self.build_packed_transformer(), nn.Identity(), encoder_cache
            )
            self.set_incremental_state(incremental_state, _DECODER_STATE_KEY, decoder)
        # Each of fairseq's hypotheses is decoded as a separate sentence with a beam size of 1.
        return decoder.compute_logits(prev_output_tokens[:, None])[:, None], {"attn": None}

    def reorder_incremental_state(self, incremental_state: dict, new_order: Tensor) -> None:
        if decoder := self.get_incremental_state(incremental_state, _DECODER_STATE_KEY):
            decoder.reorder_batch(new_order)


class SharedStackEncoder(FairseqEncoder):
    """Runs the source through the decoder's layers, once per sentence.

    Args:
        decoder: The decoder that owns the parameters.
    """

    def __init__(self, decoder: SharedStackDecoder) -> None:
        super().__init__(decoder.dictionary)
        self.embed_tokens = decoder.embed_tokens
        self.build_packed_transformer = decoder.build_packed_transformer
        self.max_source_positions = decoder.max_source_positions

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None, **unused: Any) -> dict:
        return {"encoder_cache": self.build_packed_transformer().encode_source(src_tokens)}

    def reorder_encoder_out(self, encoder_out: dict, new_order: Tensor) -> dict:
        return {"encoder_cache": encoder_out["encoder_cache"].select_batch(new_order)}

    def max_positions(self) -> int:
        return self.max_source_positions
