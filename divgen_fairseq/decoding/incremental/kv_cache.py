"""A key-value cache that the beams of a sentence share, so that each key and value is stored once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divgen_fairseq.kernels.attention import compute_attention_weights

_COMPACTION_INTERVAL_STEPS = 4
_CAPACITY_MULTIPLE = 16
_MAX_BATCH_SIZE_FOR_FUSED_CPU_KERNEL = 8

# Maps a tensor [batch, ...] of the previous decoding step to [new_batch, ...] for the next step.
BatchSelector = Callable[[Tensor], Tensor]


class KeyValueView(NamedTuple):
    """One layer's keys and values, with the mask of each beam.

    Attributes:
        keys: [batch, heads, slots, head_dim].
        values: The same shape as `keys`.
        mask: [batch, 1, beam_size or 1, slots], 0 where a beam attends to a slot and -inf elsewhere.
    """

    keys: Tensor
    values: Tensor
    mask: Tensor

    def compute_attention(self, queries: Tensor, dropout_rate: float = 0.0) -> Tensor:
        """Compute scaled dot-product attention over the keys and values.

        Args:
            queries: [batch, heads, beam_size, head_dim].
            dropout_rate: Dropout probability of the attention weights.

        Returns:
            The same shape as `queries`.
        """
        if dropout_rate or not queries.is_cpu or len(queries) <= _MAX_BATCH_SIZE_FOR_FUSED_CPU_KERNEL:
            return F.scaled_dot_product_attention(queries, *self, dropout_rate)
        # With so few queries per sentence, two batched matmuls are faster than the fused CPU kernel.
        return compute_attention_weights(queries.contiguous(), self.keys, self.mask) @ self.values


@dataclass(frozen=True)
class BatchCompaction:
    """Removes finished sentences from a batch by moving active ones to their indices.

    Attributes:
        source_indices: The previous batch indices of the sentences that move.
        target_indices: Their new batch indices.
        batch_size: The new batch size.
    """

    source_indices: Tensor
    target_indices: Tensor
    batch_size: int

    def __call__(self, tensor: Tensor) -> Tensor:
        """Compact the batch dimension in place.

        Args:
            tensor: [batch, ...], overwritten.

        Returns:
            A view [batch_size, ...] of `tensor`.
        """
        if len(self.target_indices):
            tensor.index_copy_(0, self.target_indices, tensor.index_select(0, self.source_indices))
        return tensor[: self.batch_size]


class SharedKVCache:
    """The self-attention keys and values of all layers that have the same window size.

    Every beam appends its key and value to its sentence's slots, and a mask selects the slots of its
    ancestors. Reordering the beams therefore copies only the mask. Slots that all beams mask are freed
    periodically, so a sentence needs little more memory than a single beam would.

    Args:
        prefixes: For each layer, the keys and values that precede the target, possibly with 0 slots. The
            window does not apply to them, and all layers have the same mask.
        window_size: Number of most recent target tokens to attend to, or None for all.
    """

    def __init__(self, prefixes: list[KeyValueView], window_size: int | None = None) -> None:
        self._buffers = [tensor for prefix in prefixes for tensor in (prefix.keys, prefix.values)]
        self._mask = prefixes[0].mask[:, 0]  # [batch, beam_size, slots]
        self._window_size = window_size
        # [batch, slots]: the step at which a slot leaves the window, or -1 if it never does.
        self._eviction_steps = torch.full_like(self._mask[:, 0], -1, dtype=torch.int32)
        self._slot_count = self._mask.size(2)  # in use; the buffers may have spare capacity
        self._step = 0

    def begin_step(self) -> None:
        """Mask the slots that leave the window, and allocate one new slot per beam."""
        beam_size = self._mask.size(1)
        if self._window_size is not None:
            self._mask.masked_fill_((self._eviction_steps == self._step)[:, None], -math.inf)
        if self._slot_count + beam_size > self._mask.size(2):
            self._compact_slots(spare_capacity=max(beam_size, 2) * _COMPACTION_INTERVAL_STEPS)
        self._mask.diagonal(self._slot_count, 1, 2).narrow(1, 0, beam_size).zero_()
        if self._window_size is not None:
            self._eviction_steps.narrow(1, self._slot_count, beam_size).fill_(self._step + self._window_size)
        self._slot_count += beam_size
        self._step += 1

    def update_layer(self, layer_index: int, keys: Tensor, values: Tensor) -> KeyValueView:
        """Store one layer's keys and values in the slots that `begin_step` allocated.

        Args:
            layer_index: Index into the constructor's `prefixes`.
            keys: [batch, heads, beam_size, head_dim].
            values: The same shape as `keys`.

        Returns:
            All keys and values of that layer, including the new ones.
        """
        beam_size, slot_count = keys.size(2), self._slot_count
        key_buffer, value_buffer = self._buffers[2 * layer_index : 2 * layer_index + 2]
        key_buffer.narrow(2, slot_count - beam_size, beam_size).copy_(keys)
        value_buffer.narrow(2, slot_count - beam_size, beam_size).copy_(values)
        mask = self._mask[:, None]
        if keys.dtype == torch.bfloat16:
            # Include the spare capacity: oneDNN would copy a slice, and compile a kernel for each length.
            return KeyValueView(key_buffer, value_buffer, mask)
        return KeyValueView(
            key_buffer.narrow(2, 0, slot_count),
            value_buffer.narrow(2, 0, slot_count),
            mask.narrow(3, 0, slot_count),
        )

    def reorder_beams(self, beam_indices: Tensor, select_batch: BatchSelector | None) -> None:
        """Make each new beam attend to the slots of its parent.

        Args:
            beam_indices: [new_batch, new_beam_size], each beam's parent, as an index into the previous
                step's flattened [batch, beam_size].
            select_batch: Selects the new batch, or None if the batch is unchanged.
        """
        parent_masks = self._mask.flatten(0, 1).index_select(0, beam_indices.flatten())
        self._mask = parent_masks.view(*beam_indices.shape, -1)
        if select_batch is not None:
            self._buffers = list(map(select_batch, self._buffers))
            self._eviction_steps = select_batch(self._eviction_steps)

    def _compact_slots(self, spare_capacity: int) -> None:
        """Copy the slots that any beam attends to into new buffers with `spare_capacity` free slots."""
        batch_size, num_heads, old_capacity, head_dim = self._buffers[0].shape
        beam_size = self._mask.size(1)
        is_in_use = (self._mask == 0).any(1)  # [batch, slots]
        self._slot_count = int(is_in_use.sum(1).max())
        capacity = -(-(self._slot_count + spare_capacity) // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        if not old_capacity:
            shape = (batch_size, num_heads, capacity, head_dim)
            self._buffers = [buffer.new_zeros(shape) for buffer in self._buffers]
            self._mask = self._mask.new_full((batch_size, beam_size, capacity), -math.inf)
            self._eviction_steps = self._eviction_steps.new_full((batch_size, capacity), -1)
            return

        slot_indices = is_in_use.argsort(dim=1, descending=True, stable=True)[:, : self._slot_count]
        # The free slots are masked copies of slot 0.
        slot_indices = F.pad(slot_indices, (0, capacity - self._slot_count))
        self._mask = self._mask.gather(2, slot_indices[:, None].expand(-1, beam_size, -1))
        self._mask[:, :, self._slot_count :] = -math.inf
        self._eviction_steps = self._eviction_steps.gather(1, slot_indices)
        head_offsets = torch.arange(
            0, batch_size * num_heads * old_capacity, old_capacity, device=slot_indices.device
        )
        flat_indices = (head_offsets.view(batch_size, num_heads, 1) + slot_indices[:, None]).flatten()
        for index, buffer in enumerate(self._buffers):
            vectors = buffer.reshape(-1, head_dim).index_select(0, flat_indices)
            self._buffers[index] = vectors.view(batch_size, num_heads, -1, head_dim)
