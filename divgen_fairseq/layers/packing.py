"""Conversions between padded batches and packed tensors, which have one row per token."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each additional LSTM kernel call reorders the weights again, which costs about as much as this many rows.
_MIN_ROWS_SAVED_PER_SPLIT = 200
_BATCH_SIZE_MULTIPLE = 4  # oneDNN compiles a kernel for each batch size


def round_up_rows(row_count: int) -> int:
    """Round a dimension up, so that the kernels that oneDNN compiles for each shape are reused.

    Args:
        row_count: Number of rows.

    Returns:
        A positive number that is larger by at most 3% or 31 rows.
    """
    multiple = 1 << max(row_count.bit_length() - 6, min(row_count.bit_length() - 3, 5), 0)
    return max(-(-row_count // multiple) * multiple, 1)


class _Gather(NamedTuple):
    """Output row i is input row `source_indices[i]`, or zero if i is in `padding_indices`."""

    source_indices: Tensor
    padding_indices: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs.index_select(0, self.source_indices).index_fill_(0, self.padding_indices, 0)


class _InvertibleGather(torch.autograd.Function):
    """A gather that reads no row twice, so its backward pass is a gather too, and not a slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gather: _Gather, inverse_gather: _Gather) -> Tensor:
        ctx.inverse_gather = inverse_gather
        return gather(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.inverse_gather(grad.contiguous()), None, None


class BatchMajorPacking:
    """Packs a batch sequence by sequence, so that a Transformer computes on padding only in attention.

    Padding rows round the packed length up. No output depends on them, so their gradient is zero.

    Args:
        token_mask: [batch, length], False at padding, which may be anywhere.

    Attributes:
        row_count: Number of packed rows, including the padding rows.
        attention_mask: [batch, length], `token_mask` left-aligned, as in the results of `split_heads`.
    """

    def __init__(self, token_mask: Tensor) -> None:
        self.batch_size, self.length = token_mask.shape
        self._batch_indices, self._column_indices = token_mask.nonzero(as_tuple=True)
        self._positions = token_mask.cumsum(1)[self._batch_indices, self._column_indices] - 1
        self._token_count = len(self._batch_indices)
        self.row_count = round_up_rows(self._token_count)
        self.attention_mask = self._make_range(self.length) < token_mask.sum(1, keepdim=True)
        self._head_gathers: dict[tuple[int, int], tuple[_Gather, _Gather]] = {}

    @property
    def positions(self) -> Tensor:
        """The zero-based position [rows] of each token in its sequence, not counting padding."""
        return self._append_padding(self._positions, 0)

    def pack_tokens(self, tokens: Tensor, padding_value: int) -> Tensor:
        """Remove the padding of a batch.

        Args:
            tokens: [batch, length], token ids or any other value per token.
            padding_value: Value of the padding rows.

        Returns:
            [rows].
        """
        return self._append_padding(tokens[self._batch_indices, self._column_indices], padding_value)

    def unpack_states(self, states: Tensor) -> Tensor:
        """Restore the layout of `token_mask`.

        Args:
            states: [rows, hidden_size].

        Returns:
            [batch, length, hidden_size], zero at padding.
        """
        padded_indices = self._batch_indices * self.length + self._column_indices
        gathers = self._build_gathers(padded_indices, self.row_count, self.batch_size * self.length)
        return _InvertibleGather.apply(states, *gathers).view(self.batch_size, self.length, -1)

    def split_heads(self, states: Tensor, chunk_count: int, num_heads: int) -> tuple[Tensor, ...]:
        """Convert packed projections to attention's left-aligned layout.

        Args:
            states: [rows, chunk_count * num_heads * head_dim].
            chunk_count: Number of concatenated projections, such as 3 for query, key and value.
            num_heads: Number of attention heads.

        Returns:
            `chunk_count` tensors [batch, num_heads, length, head_dim], zero at padding.
        """
        head_dim = states.size(1) // (chunk_count * num_heads)
        gathers = self._get_head_gathers(chunk_count, num_heads)
        head_states = _InvertibleGather.apply(states.reshape(-1, head_dim), *gathers)
        if chunk_count == 1:
            return (head_states.view(self.batch_size, num_heads, self.length, head_dim),)
        return head_states.view(chunk_count, self.batch_size, num_heads, self.length, head_dim).unbind()

    def merge_heads(self, head_states: Tensor) -> Tensor:
        """Invert `split_heads` for one tensor.

        Args:
            head_states: [batch, num_heads, length, head_dim].

        Returns:
            [rows, num_heads * head_dim].
        """
        to_padded, to_packed = self._get_head_gathers(1, head_states.size(1))
        states = _InvertibleGather.apply(head_states.reshape(-1, head_states.size(3)), to_packed, to_padded)
        return states.view(self.row_count, -1)

    def _get_head_gathers(self, chunk_count: int, num_heads: int) -> tuple[_Gather, _Gather]:
        if (chunk_count, num_heads) not in self._head_gathers:
            chunk, head = self._make_range(chunk_count)[:, None], self._make_range(num_heads)
            sequence, position = self._batch_indices[:, None, None], self._positions[:, None, None]
            indices = ((chunk * self.batch_size + sequence) * num_heads + head) * self.length + position
            vectors_per_token = chunk_count * num_heads
            self._head_gathers[chunk_count, num_heads] = self._build_gathers(
                indices.flatten(),
                self.row_count * vectors_per_token,
                self.attention_mask.numel() * vectors_per_token,
            )
        return self._head_gathers[chunk_count, num_heads]

    def _build_gathers(
        self, padded_indices: Tensor, packed_size: int, padded_size: int
    ) -> tuple[_Gather, _Gather]:
        """Build the gather that moves packed row i to row `padded_indices[i]`, and its inverse."""
        count = len(padded_indices)
        packed_indices = padded_indices.new_full((padded_size,), -1)
        packed_indices.index_copy_(0, padded_indices, self._make_range(count))
        padding_indices = (packed_indices < 0).nonzero().flatten()
        to_packed = _Gather(
            torch.cat([padded_indices, padded_indices.new_zeros(packed_size - count)]),
            self._make_range(packed_size)[count:],
        )
        return _Gather(packed_indices.clamp_(min=0), padding_indices), to_packed

    def _append_padding(self, values: Tensor, padding_value: int) -> Tensor:
        return torch.cat([values, values.new_full((self.row_count - self._token_count,), padding_value)])

    def _make_range(self, end: int) -> Tensor:
        return torch.arange(end, device=self._batch_indices.device)


class DensePacking:
    """Has the interface of `BatchMajorPacking`, but keeps a row for every padding position.

    No shape depends on the data, and no value is read on the host. Each sequence is left-aligned, and its
    padding rows contain finite values on which no token depends.

    Args:
        token_mask: [batch, length], False at padding, which may be anywhere.

    Attributes:
        attention_mask: [batch, length], `token_mask` left-aligned.
    """

    def __init__(self, token_mask: Tensor) -> None:
        # A permutation of each sequence's columns, which moves its padding to the end.
        padding_columns = token_mask.size(1) - (~token_mask).cumsum(1)
        self._aligned_columns = torch.where(token_mask, token_mask.cumsum(1) - 1, padding_columns)
        self.attention_mask = self._align_left(token_mask)

    # The sizes are properties, because `torch.compile` would specialize on integer attributes.
    @property
    def batch_size(self) -> int:
        """The number of sequences."""
        return self.attention_mask.size(0)

    @property
    def length(self) -> int:
        """The number of rows of each sequence, including padding."""
        return self.attention_mask.size(1)

    @property
    def positions(self) -> Tensor:
        """The zero-based position [batch * length] of each token in its sequence, and 0 at padding."""
        return (torch.arange(self.length, device=self.attention_mask.device) * self.attention_mask).flatten()

    def pack_tokens(self, tokens: Tensor, padding_value: int) -> Tensor:
        """Implement `BatchMajorPacking.pack_tokens`."""
        return self._align_left(tokens).where(self.attention_mask, padding_value).flatten()

    def unpack_states(self, states: Tensor) -> Tensor:
        """Implement `BatchMajorPacking.unpack_states`."""
        states = states.view(self.batch_size, self.length, -1) * self.attention_mask[:, :, None]
        return states.gather(1, self._aligned_columns[:, :, None].expand_as(states))

    def split_heads(self, states: Tensor, chunk_count: int, num_heads: int) -> tuple[Tensor, ...]:
        """Implement `BatchMajorPacking.split_heads`, except that padding is not zero."""
        chunks = states.view(self.batch_size, self.length, chunk_count, num_heads, -1).unbind(2)
        # Copies, because compiled layers exchange these tensors, and would be specialized on their aliasing.
        return tuple(chunk.transpose(1, 2).contiguous() for chunk in chunks)

    def merge_heads(self, head_states: Tensor) -> Tensor:
        """Implement `BatchMajorPacking.merge_heads`."""
        return head_states.transpose(1, 2).reshape(self.batch_size * self.length, -1)

    def _align_left(self, values: Tensor) -> Tensor:
        return values.scatter(1, self._aligned_columns, values)


type TransformerPacking = BatchMajorPacking | DensePacking


def _find_split_steps(batch_sizes: list[int], start: int, stop: int) -> list[int]:
    """Return the steps in `range(start, stop)` that start a segment, given each step's batch size."""
    saved_row_count, split_step = max(
        ((batch_sizes[start] - batch_sizes[step]) * (stop - step), step) for step in range(start, stop)
    )
    if saved_row_count < _MIN_ROWS_SAVED_PER_SPLIT:
        return []
    return [
        *_find_split_steps(batch_sizes, start, split_step),
        split_step,
        *_find_split_steps(batch_sizes, split_step, stop),
    ]


class TimeMajorPacking:
    """Packs a batch for an LSTM: by time step, and within a step from the longest sequence to the shortest.

    oneDNN's fused LSTM accepts only dense batches, and torch falls back to a loop for a `PackedSequence`.
    So time is split into a few dense segments, each with the sequences that have not ended before it.
    Padding rows come after a sequence's last token, so they never affect a token's state.

    Args:
        token_mask: [batch, length], False at padding, which may be on either side.

    Attributes:
        sorted_indices: [batch], the batch indices by descending length.
        segments: The step count and batch size of each segment.
        batch_indices: [rows], the batch index of each packed row.
    """

    def __init__(self, token_mask: Tensor) -> None:
        self.token_mask = token_mask
        device = token_mask.device
        self._lengths = lengths = token_mask.sum(1).clamp_(min=1)
        self.sorted_indices = lengths.argsort(descending=True, stable=True)
        self._unsorted_indices = self.sorted_indices.argsort()

        max_length = int(lengths.max())
        active_counts = (lengths > torch.arange(max_length, device=device)[:, None]).sum(1).tolist()
        batch_sizes = [
            min(-(-count // _BATCH_SIZE_MULTIPLE) * _BATCH_SIZE_MULTIPLE, len(token_mask))
            for count in active_counts
        ]
        split_steps = _find_split_steps(batch_sizes, 0, max_length) if token_mask.is_cpu else []
        self.segments = [
            (stop - start, batch_sizes[start]) for start, stop in pairwise([0, *split_steps, max_length])
        ]

        rows_per_step = lengths.new_tensor(
            [batch_size for step_count, batch_size in self.segments for _ in range(step_count)]
        )
        self._step_offsets = rows_per_step.cumsum(0) - rows_per_step  # the first row of each step
        self._row_steps = torch.repeat_interleave(rows_per_step)
        self._row_indices = torch.arange(len(self._row_steps), device=device)
        self.batch_indices = self.sorted_indices[self._row_indices - self._step_offsets[self._row_steps]]

    def pack_tokens(self, tokens: Tensor) -> Tensor:
        """Convert a padded batch to the time-major layout.

        Args:
            tokens: [batch, length].

        Returns:
            [rows], with the padding token in the padding rows.
        """
        column_indices = self.token_mask.argsort(dim=1, descending=True, stable=True)
        return tokens[self.batch_indices, column_indices[self.batch_indices, self._row_steps]]

    def unpack_states(self, states: Tensor) -> Tensor:
        """Restore the layout of `token_mask`.

        Args:
            states: [rows, hidden_size].

        Returns:
            [batch, length, hidden_size]. Padding positions contain a copy of some token's state.
        """
        steps = (self.token_mask.cumsum(1) - 1).clamp_(min=0)
        row_indices = self._step_offsets[steps] + self._unsorted_indices[:, None]
        return states.index_select(0, row_indices.flatten()).view(*row_indices.shape, -1)

    def get_reverse_indices(self) -> Tensor:
        """Return the permutation [rows] that reverses every sequence. It is its own inverse."""
        reverse_steps = self._lengths[self.batch_indices] - 1 - self._row_steps
        reverse_indices = (
            self._step_offsets[reverse_steps.clamp(min=0)] + self._unsorted_indices[self.batch_indices]
        )
        return torch.where(reverse_steps >= 0, reverse_indices, self._row_indices)

    def get_boundary_indices(self) -> tuple[Tensor, Tensor]:
        """Return the row indices [batch] of each sequence's first token, and those of its last token."""
        return self._unsorted_indices, self._step_offsets[self._lengths - 1] + self._unsorted_indices
