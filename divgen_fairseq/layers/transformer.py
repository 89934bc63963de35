"""The forward passes of encoder-decoder, joint-attention and decoder-only Transformers on packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.kernels.attention import compute_attention, make_attention_bias, make_window_mask
from divgen_fairseq.kernels.linear import get_compute_dtype
from divgen_fairseq.kernels.recompute import call_recomputable
from divgen_fairseq.layers.packing import BatchMajorPacking, TransformerPacking, round_up_rows
from divgen_fairseq.layers.transformer_blocks import AttentionBlock, TransformerLayer, TransformerStack

# One layer's keys and values: two tensors [batch, heads, length, head_dim].
KeyValuePair = tuple[Tensor, ...]


class EncoderKVCache(NamedTuple):
    """The source keys and values that the decoder attends to, left-aligned.

    Attributes:
        layers: For each decoder layer, keys and values [batch, heads, source_length, head_dim].
        attention_mask: [batch, source_length], False at padding.
    """

    layers: list[KeyValuePair]
    attention_mask: Tensor

    def select_batch(self, batch_indices: Tensor) -> "EncoderKVCache":
        """Copy the cache of some sentences.

        Args:
            batch_indices: [new_batch], may contain duplicates.
        """
        layers = [tuple(tensor.index_select(0, batch_indices) for tensor in pair) for pair in self.layers]
        return EncoderKVCache(layers, self.attention_mask.index_select(0, batch_indices))


def _concatenate_sequences(prefix: Tensor, suffix: Tensor) -> Tensor:
    return torch.cat([prefix, suffix], 2)


def _compute_self_attention(
    packing: TransformerPacking,
    block: AttentionBlock,
    bias: Tensor,
    qkv: Tensor,
    *,
    prefix: KeyValuePair | None = None,
    output_cache: list[KeyValuePair] | None = None,
) -> Tensor:
    """Compute self-attention over complete sequences.

    Args:
        packing: The layout of `qkv` and of the result.
        block: Provides the number of heads and the dropout rate.
        bias: Additive mask that broadcasts to [batch, heads, length, prefix_length + length].
        qkv: [tokens, 3 * hidden_size].
        prefix: Keys and values to prepend to those in `qkv`.
        output_cache: A list to which the keys and values in `qkv` are appended.

    Returns:
        [tokens, hidden_size].
    """
    query, key, value = packing.split_heads(qkv, 3, block.num_heads)
    if output_cache is not None:
        output_cache.append((key, value))
    if prefix is not None:
        prefix_key, prefix_value = prefix
        key = call_recomputable(_concatenate_sequences, prefix_key, key)
        value = call_recomputable(_concatenate_sequences, prefix_value, value)
    return packing.merge_heads(compute_attention(query, key, value, bias, block.dropout_rate))


def _compute_cross_attention(
    packing: TransformerPacking, block: AttentionBlock, bias: Tensor, source: KeyValuePair, queries: Tensor
) -> Tensor:
    """Compute attention from packed `queries` [tokens, hidden_size] to the keys and values in `source`."""
    (query,) = packing.split_heads(queries, 1, block.num_heads)
    key, value = source
    return packing.merge_heads(compute_attention(query, key, value, bias, block.dropout_rate))


def apply_layer(
    layer: TransformerLayer,
    packing: TransformerPacking,
    states: Tensor,
    bias: Tensor,
    source: KeyValuePair | None = None,
    source_bias: Tensor | None = None,
    *,
    return_cache: bool = False,
) -> tuple[Tensor, list[KeyValuePair]]:
    """Apply one layer to complete sequences. It has no side effects, so it is the unit of compilation.

    Args:
        layer: The layer.
        packing: The layout of `states`.
        states: [tokens, hidden_size].
        bias: Additive self-attention mask that broadcasts to [batch, heads, length, key_length].
        source: The source's keys and values. Without `source_bias`, they are a prefix in self-attention.
        source_bias: Additive cross-attention mask [batch, 1, 1, source_length].
        return_cache: Whether to return the keys and values of `states`.

    Returns:
        The new states [tokens, hidden_size], and a list that has the keys and values if `return_cache`.
    """
    output_cache: list[KeyValuePair] = []
    compute_cross_attention = None
    if layer.cross_attention is not None and source is not None and source_bias is not None:
        compute_cross_attention = partial(
            _compute_cross_attention, packing, layer.cross_attention, source_bias, source
        )
    compute_self_attention = partial(
        _compute_self_attention,
        packing,
        layer.self_attention,
        bias,
        prefix=source if source_bias is None else None,
        output_cache=output_cache if return_cache else None,
    )
    return layer(states, compute_self_attention, compute_cross_attention), output_cache


@dataclass(frozen=True)
class PackedTransformer:
    """A Transformer that by default computes on padding only inside attention.

    Attributes:
        is_decoder_only: Whether source and target are one causal sequence with consecutive positions.
        packing_class: The layout of the states. With `DensePacking`, no shape depends on the data.
        layer_function: `apply_layer`, or a compiled version of it.
    """

    source_stack: TransformerStack
    target_stack: TransformerStack
    padding_idx: int
    is_decoder_only: bool = False
    packing_class: Callable[[Tensor], TransformerPacking] = BatchMajorPacking
    layer_function: Callable[..., tuple[Tensor, list[KeyValuePair]]] = apply_layer

    @property
    def has_joint_attention(self) -> bool:
        """Whether the target's self-attention also covers the source, instead of cross-attention."""
        return self.target_stack.layers[0].cross_attention is None

    def get_position_offsets(self, encoder_cache: EncoderKVCache) -> Tensor:
        """Return the position [batch] of each sentence's first target token.

        Args:
            encoder_cache: The result of `encode_source`.
        """
        return encoder_cache.attention_mask.sum(1) * self.is_decoder_only

    def encode_source(self, tokens: Tensor) -> EncoderKVCache:
        """Compute the source keys and values of every decoder layer.

        Args:
            tokens: [batch, source_length], padded on either side.
        """
        packing, states = self._embed_tokens(self.source_stack, tokens)
        layers, is_joint = self.source_stack.layers, self.has_joint_attention
        layer_caches: list[KeyValuePair] = []

        @cache
        def get_bias(window_size: int | None) -> Tensor:
            mask = packing.attention_mask[:, None, None]
            if self.is_decoder_only:  # the causal mask also covers the padding, which is on the right
                mask = make_window_mask(packing.length, packing.length, 0, tokens.device)
            elif window_size is not None:
                left_context, right_context = window_size // 2, (window_size - 1) // 2
                mask = mask & make_window_mask(packing.length, left_context, right_context, tokens.device)
                # Unmask the padding queries: fused GPU attention can give NaN gradients for a fully
                # masked query.
                mask |= ~packing.attention_mask[:, None, :, None]
            return make_attention_bias(mask, states.dtype)

        # Joint attention uses the keys and values of each layer's input, so the last output is not needed.
        for layer in layers[:-1] if is_joint else layers:
            bias = get_bias(layer.window_size)
            states, output_cache = self.layer_function(layer, packing, states, bias, return_cache=is_joint)
            layer_caches += output_cache
        if is_joint:
            last_block = layers[-1].self_attention
            qkv = last_block.project_input(states)
            layer_caches.append(packing.split_heads(qkv, 3, last_block.num_heads)[1:])
        else:
            states = self.source_stack.apply_final_norm(states)
            for layer in self.target_stack.layers:
                if (block := layer.cross_attention) and block.encoder_kv_proj:
                    layer_caches.append(
                        packing.split_heads(block.encoder_kv_proj(states), 2, block.num_heads)
                    )
        return EncoderKVCache(layer_caches, packing.attention_mask)

    def decode_target(self, tokens: Tensor, encoder_cache: EncoderKVCache) -> Tensor:
        """Compute the decoder's final hidden states with teacher forcing.

        Args:
            tokens: [batch, target_length], the decoder inputs.
            encoder_cache: The result of `encode_source`.

        Returns:
            [batch, target_length, hidden_size], zero at padding.
        """
        stack, is_joint = self.target_stack, self.has_joint_attention
        packing, states = self._embed_tokens(stack, tokens, self.get_position_offsets(encoder_cache))
        dtype = states.dtype
        source_bias = make_attention_bias(encoder_cache.attention_mask[:, None, None], dtype)

        @cache
        def get_bias(window_size: int | None) -> Tensor:
            # Attention's inputs are left-aligned, so the causal mask also covers the padding.
            mask = make_window_mask(packing.length, (window_size or packing.length) - 1, 0, tokens.device)
            target_bias = make_attention_bias(mask, dtype)
            if not is_joint:
                return target_bias
            shape = (packing.batch_size, 1, packing.length, -1)
            return torch.cat([source_bias.expand(shape), target_bias.expand(shape)], -1)

        for layer, source in zip(stack.layers, encoder_cache.layers, strict=True):
            bias = get_bias(layer.window_size)
            states, _ = self.layer_function(
                layer, packing, states, bias, source, None if is_joint else source_bias
            )
        states = stack.apply_final_norm(states)
        return packing.unpack_states(states.to(get_compute_dtype(states)))

    def _embed_tokens(
        self, stack: TransformerStack, tokens: Tensor, position_offsets: Tensor | None = None
    ) -> tuple[TransformerPacking, Tensor]:
        packing = self.packing_class(tokens != self.padding_idx)
        packed_tokens, positions = packing.pack_tokens(tokens, self.padding_idx), packing.positions
        if position_offsets is not None:
            positions = positions + packing.pack_tokens(position_offsets[:, None].expand_as(tokens), 0)
        return packing, stack.embedding(packed_tokens, positions, packing.length)


def compute_candidate_states(
    stack: TransformerStack, tokens: Tensor, candidate_ids: Tensor, output_mask: Tensor, padding_idx: int
) -> Tensor:
    """Run a causal stack on several continuations of a shared prefix, computing the prefix only once.

    A token attends to the prefix and to its own candidate, and has the position that it would have without
    the other candidates.

    Args:
        stack: The embedding and layers of a decoder-only model.
        tokens: [batch, length], the prefix and then each candidate. Padding may be anywhere.
        candidate_ids: [batch, length], 0 in the prefix and then ascending, with one id per candidate.
        output_mask: [batch, length], True at the tokens whose states to return.
        padding_idx: Id of the padding token.

    Returns:
        The final hidden states [output_mask.sum(), hidden_size], in row-major order.
    """
    token_mask = tokens != padding_idx
    max_length = int(token_mask.sum(1).max())
    left_align_indices = token_mask.argsort(dim=1, descending=True, stable=True)[:, :max_length]
    tokens, candidate_ids, output_mask, token_mask = (
        tensor.gather(1, left_align_indices) for tensor in (tokens, candidate_ids, output_mask, token_mask)
    )
    packing = BatchMajorPacking(token_mask)
    key_ids, query_ids = candidate_ids[:, None], candidate_ids[:, :, None]
    causal_mask = make_window_mask(packing.length, packing.length, 0, tokens.device)
    attention_mask = ((key_ids == 0) | (key_ids == query_ids)) & causal_mask  # [batch, length, length]
    positions = packing.pack_tokens(attention_mask.sum(2) - 1, 0)
    states = stack.embedding(packing.pack_tokens(tokens, padding_idx), positions, packing.length)
    bias = make_attention_bias(attention_mask[:, None], states.dtype)

    for layer in stack.layers[:-1]:
        states, _ = apply_layer(layer, packing, states, bias)

    # After the last layer's attention, only the tokens in `output_mask` are needed.
    output_indices = packing.pack_tokens(output_mask, False).nonzero()[:, 0]
    output_count = len(output_indices)
    output_indices = F.pad(output_indices, (0, round_up_rows(output_count) - output_count))
    last_layer = stack.layers[-1]
    block = last_layer.self_attention
    attention_output = _compute_self_attention(packing, block, bias, block.project_input(states))
    attention_output = attention_output.index_select(0, output_indices)
    states = block.residual.add_residual(
        states.index_select(0, output_indices), block.out_proj(attention_output)
    )
    return stack.apply_final_norm(last_layer.feed_forward(states))[:output_count]
