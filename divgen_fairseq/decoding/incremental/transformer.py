"""Incremental decoding for encoder-decoder, joint-attention and decoder-only Transformers."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.incremental.kv_cache import (
    BatchCompaction,
    BatchSelector,
    KeyValueView,
    SharedKVCache,
)
from divgen_fairseq.kernels.linear import Projection
from divgen_fairseq.layers.transformer import EncoderKVCache, PackedTransformer


class IncrementalTransformerDecoder:
    """An `IncrementalDecoder` for one batch of a `PackedTransformer`.

    Args:
        transformer: The model.
        output_projection: Maps the final hidden states to logits.
        encoder_cache: The encoded batch. Decoding uses its dtype and overwrites its tensors.
    """

    def __init__(
        self, transformer: PackedTransformer, output_projection: Projection, encoder_cache: EncoderKVCache
    ) -> None:
        self._stack, self._output_projection = transformer.target_stack, output_projection
        self._dtype = encoder_cache.layers[0][0].dtype
        attention_mask = encoder_cache.attention_mask
        self._padded_batch_size = len(attention_mask)  # the active sentences, followed by some finished ones
        self._beam_size = 1
        self._position_offsets = (
            transformer.get_position_offsets(encoder_cache) if transformer.is_decoder_only else None
        )

        bias = torch.zeros_like(attention_mask, dtype=self._dtype).masked_fill_(~attention_mask, -math.inf)
        sources = [
            KeyValueView(keys, values, bias[:, None, None].clone()) for keys, values in encoder_cache.layers
        ]
        # In joint attention the source is the prefix of the self-attention cache, so one softmax covers both.
        is_joint = transformer.has_joint_attention
        self._cross_attention_caches = [] if is_joint else sources
        prefixes = sources if is_joint else [_make_empty_view(source) for source in sources]

        window_sizes = [layer.window_size for layer in self._stack.layers]
        self._caches_by_window = {
            window_size: SharedKVCache(
                [prefix for prefix, size in zip(prefixes, window_sizes, strict=True) if size == window_size],
                window_size,
            )
            for window_size in set(window_sizes)
        }
        # Each layer's cache, and the layer's index within that cache.
        self._layer_caches = [
            (self._caches_by_window[window_size], window_sizes[:index].count(window_size))
            for index, window_size in enumerate(window_sizes)
        ]

    def compute_logits(self, tokens: Tensor) -> Tensor:
        """Implement `IncrementalDecoder.compute_logits`."""
        batch_size, self._beam_size, length = tokens.shape
        last_tokens = F.pad(tokens[:, :, -1], (0, 0, 0, self._padded_batch_size - batch_size)).flatten()
        positions = last_tokens.new_full((1,), length - 1)
        if self._position_offsets is not None:
            positions = positions + self._position_offsets.repeat_interleave(self._beam_size)
        states = self._stack.embedding(last_tokens, positions, length).to(self._dtype)
        for cache in self._caches_by_window.values():
            cache.begin_step()
        for index, layer in enumerate(self._stack.layers):
            states = layer(
                states,
                partial(self._compute_self_attention, index),
                partial(self._compute_cross_attention, index),
            )
        return self._output_projection(self._stack.apply_final_norm(states))[: batch_size * self._beam_size]

    def reorder_state(self, reorder: BeamReorder) -> None:
        """Implement `IncrementalDecoder.reorder_state`."""
        beam_indices, batch_indices = reorder
        compaction = None
        if batch_indices is not None:
            has_moved = batch_indices != torch.arange(len(batch_indices), device=batch_indices.device)
            target_indices = has_moved.nonzero()[:, 0]
            self._padded_batch_size = min(self._padded_batch_size, _round_up_batch_size(len(batch_indices)))
            compaction = BatchCompaction(
                batch_indices[target_indices], target_indices, self._padded_batch_size
            )
        # The beams of the finished sentences that pad the batch get parent 0. Their outputs are discarded.
        padding_size = self._padded_batch_size - len(beam_indices)
        self._reorder_caches(F.pad(beam_indices, (0, 0, 0, padding_size)), compaction)

    def reorder_batch(self, batch_indices: Tensor) -> None:
        """Reorder the cache as fairseq's `reorder_incremental_state` does. Requires a beam size of 1.

        Args:
            batch_indices: [new_batch], indices into the previous step's batch. May contain duplicates.
        """
        self._padded_batch_size = len(batch_indices)
        self._reorder_caches(batch_indices[:, None], lambda tensor: tensor.index_select(0, batch_indices))

    def _reorder_caches(self, beam_indices: Tensor, select_batch: BatchSelector | None) -> None:
        if select_batch is not None:
            self._cross_attention_caches = [
                KeyValueView(*map(select_batch, cache)) for cache in self._cross_attention_caches
            ]
            if self._position_offsets is not None:
                self._position_offsets = select_batch(self._position_offsets)
        for cache in self._caches_by_window.values():
            cache.reorder_beams(beam_indices, select_batch)

    def _compute_self_attention(self, layer_index: int, qkv: Tensor) -> Tensor:
        block = self._stack.layers[layer_index].self_attention
        qkv = qkv.view(self._padded_batch_size, self._beam_size, 3, block.num_heads, -1)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        cache, index_in_cache = self._layer_caches[layer_index]
        view = cache.update_layer(index_in_cache, keys, values)
        return _merge_heads(view.compute_attention(queries, block.dropout_rate))

    def _compute_cross_attention(self, layer_index: int, queries: Tensor) -> Tensor:
        cache = self._cross_attention_caches[layer_index]
        queries = queries.view(self._padded_batch_size, self._beam_size, cache.keys.size(1), -1)
        return _merge_heads(cache.compute_attention(queries.transpose(1, 2)))


def _make_empty_view(view: KeyValueView) -> KeyValueView:
    """Return a view with 0 slots and the other dimensions of `view`."""
    return KeyValueView(view.keys[:, :, :0], view.values[:, :, :0], view.mask[..., :0])


def _merge_heads(head_states: Tensor) -> Tensor:
    """Reshape [batch, heads, beam_size, head_dim] to [batch * beam_size, hidden_size]."""
    return head_states.transpose(1, 2).reshape(head_states.size(0) * head_states.size(2), -1)


def _round_up_batch_size(batch_size: int) -> int:
    """Round up: oneDNN compiles a kernel per batch size, which costs more than a few extra sentences."""
    multiple = 1 << max(batch_size.bit_length() - 4, 1 if batch_size > 4 else 0)
    return -(-batch_size // multiple) * multiple
