"""Wraps the modules of a fairseq Transformer as a `PackedTransformer` that uses the same parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.transformer import (
    TransformerDecoder,
    TransformerDecoderBase,
    TransformerEncoder,
    TransformerEncoderBase,
)
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase
from torch import Tensor, nn

from divgen_fairseq.kernels.linear import Projection, fuse_linear_layers
from divgen_fairseq.layers.transformer import PackedTransformer
from divgen_fairseq.layers.transformer_blocks import (
    AttentionBlock,
    FeedForwardBlock,
    InputEmbedding,
    ResidualConnection,
    TransformerLayer,
    TransformerStack,
)

# Maps `nn.Linear` modules to one function that computes their concatenated outputs.
ProjectionFactory = Callable[..., Projection]
type FairseqModule = Any  # fairseq has no type annotations

_SUPPORTED_LAYER_TYPES = (TransformerEncoderLayerBase, TransformerDecoderLayerBase)
_UNSUPPORTED_LAYER_FEATURES = (
    "cross_self_attention",
    "quant_noise",
    "attn_ln",
    "c_attn",
    "ffn_layernorm",
    "w_resid",
)
_UNSUPPORTED_STACK_FEATURES = ("quant_noise", "project_in_dim", "project_out_dim", "adaptive_softmax")


def supports_fast_path(model: FairseqModule) -> bool:
    """Check whether `wrap_fairseq_transformer` computes the same function as a model's own modules.

    Args:
        model: Any fairseq model.
    """
    encoder, decoder = getattr(model, "encoder", None), getattr(model, "decoder", None)
    return (
        type(encoder) in (TransformerEncoder, TransformerEncoderBase)
        and type(decoder) in (TransformerDecoder, TransformerDecoderBase)
        and _is_supported_stack(model.encoder)
        and _is_supported_stack(model.decoder)
        and len(model.decoder.layers) > 0
        and all(layer.encoder_attn is not None for layer in model.decoder.layers)
    )


def _is_supported_stack(stack: FairseqModule) -> bool:
    return (
        type(stack.embed_tokens) is nn.Embedding
        and type(stack.layers) is nn.ModuleList  # excludes LayerDrop
        and not _has_any_feature(stack, _UNSUPPORTED_STACK_FEATURES)
        and all(_is_supported_layer(layer) for layer in stack.layers)
    )


def _is_supported_layer(layer: FairseqModule) -> bool:
    return (
        type(layer) in _SUPPORTED_LAYER_TYPES  # excludes sharding wrappers
        and "forward" not in vars(layer)  # excludes --checkpoint-activations
        and type(layer.fc1) is nn.Linear  # excludes quantization
        and not _has_any_feature(layer, _UNSUPPORTED_LAYER_FEATURES)
        and not any(getattr(child, "use_xformers", False) for child in layer.children())
    )


def _has_any_feature(module: FairseqModule, attribute_names: tuple[str, ...]) -> bool:
    values = (getattr(module, name, None) for name in attribute_names)
    return any(isinstance(value, Tensor) or bool(value) for value in values)


def wrap_fairseq_transformer(
    model: FairseqModule, make_projection: ProjectionFactory = fuse_linear_layers
) -> PackedTransformer:
    """Wrap a model, with the dropout rates of its current training or evaluation mode.

    Args:
        model: A model for which `supports_fast_path` is true.
        make_projection: Wraps its linear layers.
    """
    return PackedTransformer(
        _wrap_stack(model.encoder, make_projection),
        _wrap_stack(model.decoder, make_projection),
        model.decoder.padding_idx,
    )


def get_dropout_rate(module: FairseqModule) -> float:
    """Return the effective dropout probability, which is 0 in evaluation mode without `--retain-dropout`.

    Args:
        module: A `FairseqDropout`.
    """
    return module.p if module.training or module.apply_during_inference else 0.0


def compute_position_embeddings(embed_positions: FairseqModule, token_weight: Tensor, length: int) -> Tensor:
    """Compute the embeddings of the first positions.

    Args:
        embed_positions: fairseq's learned or sinusoidal positional embedding.
        token_weight: The token embedding matrix, which gives the result's device and dtype.
        length: Number of positions.

    Returns:
        [min(length, embed_positions.max_positions), hidden_size].
    """
    length = min(length, embed_positions.max_positions)  # a padded batch may exceed the maximum length
    non_padding_tokens = torch.full((1, length), embed_positions.padding_idx + 1, device=token_weight.device)
    return embed_positions(non_padding_tokens)[0].to(token_weight)


def _wrap_stack(stack: FairseqModule, make_projection: ProjectionFactory) -> TransformerStack:
    get_position_embeddings = None
    if stack.embed_positions is not None:
        get_position_embeddings = partial(
            compute_position_embeddings, stack.embed_positions, stack.embed_tokens.weight
        )
    embedding = InputEmbedding(
        stack.embed_tokens,
        stack.embed_scale,
        get_position_embeddings,
        get_dropout_rate(stack.dropout_module),
        norm=stack.layernorm_embedding,
    )
    layers = [_wrap_layer(layer, make_projection) for layer in stack.layers]
    return TransformerStack(embedding, layers, stack.layer_norm)


def _wrap_layer(layer: FairseqModule, make_projection: ProjectionFactory) -> TransformerLayer:
    def wrap_norm(norm: nn.LayerNorm) -> ResidualConnection:
        return ResidualConnection(norm, layer.normalize_before, get_dropout_rate(layer.dropout_module))

    def wrap_attention(module: FairseqModule, norm: nn.LayerNorm) -> AttentionBlock:
        q_proj, kv_projs = module.q_proj, (module.k_proj, module.v_proj)
        return AttentionBlock(
            make_projection(q_proj, *kv_projs) if module.self_attention else make_projection(q_proj),
            make_projection(module.out_proj),
            module.num_heads,
            get_dropout_rate(module.dropout_module),
            wrap_norm(norm),
            None if module.self_attention else make_projection(*kv_projs),
        )

    encoder_attn = getattr(layer, "encoder_attn", None)
    return TransformerLayer(
        wrap_attention(layer.self_attn, layer.self_attn_layer_norm),
        FeedForwardBlock(
            make_projection(layer.fc1),
            torch.relu_ if layer.activation_fn is F.relu else layer.activation_fn,
            get_dropout_rate(layer.activation_dropout_module),
            make_projection(layer.fc2),
            wrap_norm(layer.final_layer_norm),
        ),
        None if encoder_attn is None else wrap_attention(encoder_attn, layer.encoder_attn_layer_norm),
    )
