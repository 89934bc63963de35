"""The networks of Nakamura et al. (2018): a residual LSTM encoder and decoder, and a memory network.

The LSTMs run on torch's fused kernel, over tokens that are packed in time-major order.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divgen_fairseq.kernels.attention import compute_attention, make_attention_bias
from divgen_fairseq.kernels.dropout import dropout
from divgen_fairseq.kernels.layer_norm import layer_norm
from divgen_fairseq.kernels.linear import get_compute_dtype, linear
from divgen_fairseq.layers.packing import TimeMajorPacking

type LayerState = tuple[Tensor, Tensor]  # one layer's hidden and cell state, each [row_count, hidden_size]
type LSTMCell = Callable[[Tensor, LayerState], LayerState]  # from inputs [row_count, hidden_size] and state


class LSTMEncoderOutput(NamedTuple):
    """The encoder's output.

    Attributes:
        summary: [batch_size, hidden_size]. The vector from which the decoder is initialized.
        states: [batch_size, source_length, hidden_size], or None if the decoder has no attention.
        token_mask: [batch_size, source_length]. False at padding. None if `states` is None.
    """

    summary: Tensor
    states: Tensor | None = None
    token_mask: Tensor | None = None

    def select_sentences(self, batch_indices: Tensor) -> "LSTMEncoderOutput":
        """Index the batch dimension.

        Args:
            batch_indices: [new_batch_size]. The sentences to keep, which may repeat.
        """
        return LSTMEncoderOutput._make(
            None if tensor is None else tensor.index_select(0, batch_indices) for tensor in self
        )


class LSTMDecoderState(NamedTuple):
    """The decoder's state between two steps.

    Attributes:
        input_offset: [batch_size, hidden_size]. Added to the embedding of every input token.
        layer_states: The state of each layer, with batch_size * beam_size rows.
    """

    input_offset: Tensor
    layer_states: list[LayerState]

    def select_beams(self, beam_indices: Tensor, batch_indices: Tensor | None) -> "LSTMDecoderState":
        """Reorder the state for the next step.

        Args:
            beam_indices: [new_batch_size * beam_size]. The parent row of each hypothesis.
            batch_indices: [new_batch_size]. The sentences to keep, or None for all.
        """
        return LSTMDecoderState(
            self.input_offset if batch_indices is None else self.input_offset.index_select(0, batch_indices),
            [
                (hidden.index_select(0, beam_indices), cell.index_select(0, beam_indices))
                for hidden, cell in self.layer_states
            ],
        )


class LSTMEncoder(nn.Module):
    """A stack of layers that each add the concatenated outputs of a bidirectional LSTM to their input.

    Args:
        hidden_size: The size of the embeddings and states. Each direction has half of it.
        layer_count: The number of layers.
    """

    def __init__(self, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        # The left-to-right and right-to-left LSTM of each layer.
        self.forwards: Any = nn.ModuleList(
            _build_lstm(hidden_size, hidden_size // 2) for _ in range(layer_count)
        )
        self.backwards: Any = nn.ModuleList(
            _build_lstm(hidden_size, hidden_size // 2) for _ in range(layer_count)
        )
        self.norm = nn.LayerNorm(hidden_size)

    def forward(
        self, embedding: nn.Embedding, tokens: Tensor, dropout_rate: float, return_states: bool
    ) -> LSTMEncoderOutput:
        """Encode a batch.

        Args:
            embedding: The source token embedding.
            tokens: [batch_size, source_length], padded on either side.
            dropout_rate: The dropout probability of the embeddings and residual branches.
            return_states: Whether to return every token's state, for attention.
        """
        packing = TimeMajorPacking(_get_token_mask(embedding, tokens))
        reverse_indices = packing.get_reverse_indices()
        states = dropout(_embed_tokens(embedding, packing.pack_tokens(tokens)), dropout_rate)
        for forward_lstm, backward_lstm in zip(self.forwards, self.backwards, strict=True):
            backward_output = _run_lstm(backward_lstm, states.index_select(0, reverse_indices), packing)
            backward_output = backward_output.index_select(0, reverse_indices)
            output = torch.cat([_run_lstm(forward_lstm, states, packing), backward_output], 1)
            states = dropout(output, dropout_rate, residual=states)
        states = layer_norm(states, self.norm).to(states.dtype)
        first_halves, last_halves = (
            states.index_select(0, indices).chunk(2, 1) for indices in packing.get_boundary_indices()
        )
        summary = torch.cat([last_halves[0], first_halves[1]], 1)  # the final state of each direction
        if not return_states:
            return LSTMEncoderOutput(summary)
        return LSTMEncoderOutput(summary, packing.unpack_states(states), packing.token_mask)


class LSTMDecoder(nn.Module):
    """A stack of residual LSTMs with optional attention on the top layer's output.

    There is no input feeding, so in training the fused kernel processes entire sequences.

    Args:
        hidden_size: The size of the embeddings and states.
        layer_count: The number of layers.
        has_attention: Whether to attend to the encoder's states.
    """

    def __init__(self, hidden_size: int, layer_count: int, has_attention: bool) -> None:
        super().__init__()
        # Projects the encoder's summary to the input offset and each layer's initial cell state.
        self.bridge = nn.Linear(hidden_size, (1 + layer_count) * hidden_size)
        self.layers: Any = nn.ModuleList(_build_lstm(hidden_size, hidden_size) for _ in range(layer_count))
        self.query = nn.Linear(hidden_size, hidden_size, bias=False) if has_attention else None
        # Projects the top layer's output, concatenated with any attention output, to the features.
        self.combine = nn.Linear((1 + has_attention) * hidden_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)

    def compute_initial_state(self, encoder_output: LSTMEncoderOutput) -> LSTMDecoderState:
        """Compute the state before the first step, which has one hypothesis per sentence.

        Args:
            encoder_output: The encoder's output for the batch.
        """
        projection = linear(encoder_output.summary, self.bridge.weight, self.bridge.bias)
        input_offset, *cell_states = projection.chunk(1 + len(self.layers), 1)
        # cuDNN requires contiguous states.
        return LSTMDecoderState(input_offset, [(cell.tanh(), cell.contiguous()) for cell in cell_states])

    def forward(
        self, embedding: nn.Embedding, tokens: Tensor, encoder_output: LSTMEncoderOutput, dropout_rate: float
    ) -> Tensor:
        """Decode complete sequences with teacher forcing.

        Args:
            embedding: The target token embedding.
            tokens: [batch_size, target_length]. The input tokens.
            encoder_output: The encoder's output for the batch.
            dropout_rate: The dropout probability of the embeddings and residual branches.

        Returns:
            The input of the output projection, [batch_size, target_length, hidden_size].
        """
        packing = TimeMajorPacking(_get_token_mask(embedding, tokens))
        input_offset, layer_states = self.compute_initial_state(encoder_output)
        states = _embed_tokens(embedding, packing.pack_tokens(tokens))
        # Index in fp32, because the backward pass sums the gradients of all of a sentence's tokens.
        token_offsets = input_offset.to(embedding.weight.dtype)[packing.batch_indices].to(states.dtype)
        states = dropout(states, dropout_rate, residual=token_offsets)
        for lstm, layer_state in zip(self.layers, layer_states, strict=True):
            states = dropout(_run_lstm(lstm, states, packing, layer_state), dropout_rate, residual=states)
        return self._compute_features(packing.unpack_states(states), encoder_output)

    def decode_step(
        self,
        embedding: nn.Embedding,
        tokens: Tensor,
        state: LSTMDecoderState,
        encoder_output: LSTMEncoderOutput,
        dropout_rate: float = 0.0,
        cells: Sequence[LSTMCell] | None = None,
    ) -> tuple[Tensor, LSTMDecoderState]:
        """Decode one token of each hypothesis.

        Args:
            embedding: The target token embedding.
            tokens: [batch_size, beam_size]. The last token of each hypothesis.
            state: The state after the previous step.
            encoder_output: The encoder's output, with one row per sentence.
            dropout_rate: The dropout probability of the embeddings and residual branches.
            cells: A faster implementation of each layer, or None to call the modules.

        Returns:
            The input of the output projection [batch_size, beam_size, hidden_size], and the next state.
        """
        layer_cells: Sequence[LSTMCell] = cells or [partial(_run_lstm_step, lstm) for lstm in self.layers]
        states = dropout(_embed_tokens(embedding, tokens), dropout_rate, residual=state.input_offset[:, None])
        states, layer_states = states.flatten(0, 1), []
        for run_cell, layer_state in zip(layer_cells, state.layer_states, strict=True):
            hidden, cell = run_cell(states, layer_state)
            states = dropout(hidden.to(states.dtype), dropout_rate, residual=states)
            layer_states.append((hidden, cell))
        features = self._compute_features(states.view(*tokens.shape, -1), encoder_output)
        return features, LSTMDecoderState(state.input_offset, layer_states)

    def _compute_features(self, top_states: Tensor, encoder_output: LSTMEncoderOutput) -> Tensor:
        """Apply attention and the final layers to [batch_size, target_length or beam_size, hidden_size]."""
        states = top_states.flatten(0, 1)
        _, source_states, source_mask = encoder_output
        if self.query is not None and source_states is not None and source_mask is not None:
            query = linear(states, self.query.weight).view_as(top_states)[:, None]
            keys = values = source_states[:, None]
            attention_bias = make_attention_bias(source_mask[:, None, None], query.dtype)
            attention_output = compute_attention(query, keys, values, attention_bias)
            states = torch.cat([states, attention_output.reshape(states.shape)], 1)
        states = linear(states, self.combine.weight, self.combine.bias)
        return layer_norm(states, self.norm).to(states.dtype).view_as(top_states)


class MemoryNetwork(nn.Module):
    """An end-to-end memory network (Sukhbaatar et al. 2015) over the earlier turns of a dialogue.

    All hops share their weights. One empty memory slot is never masked, so attention can ignore every turn.

    Args:
        hidden_size: The size of the embeddings and of the query.
        max_turns: The number of most recent turns to attend to.
        hop_count: The number of attention hops.
    """

    def __init__(self, hidden_size: int, max_turns: int, hop_count: int) -> None:
        super().__init__()
        self.hop_count = hop_count
        self.keys_values = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        # The temporal embedding: the oldest turn first, as in a batch, and the empty slot last.
        self.ages = nn.Parameter(torch.randn(max_turns + 1, 2 * hidden_size) * 0.1)
        # The hop projection. It starts as the identity, so training starts near the model without memory.
        self.between_hops = nn.Linear(hidden_size, hidden_size, bias=False)
        nn.init.eye_(self.between_hops.weight)

    def forward(self, embedding: nn.Embedding, history: Tensor, query: Tensor, dropout_rate: float) -> Tensor:
        """Update a query by attending to the history.

        Args:
            embedding: The token embedding.
            history: [batch_size, turn_count, turn_length]. Right-padded turns, with the most recent last.
            query: [batch_size, hidden_size].
            dropout_rate: The dropout probability of the turn embeddings.

        Returns:
            The query after the last hop, [batch_size, hidden_size].
        """
        history = F.pad(history[:, 1 - len(self.ages) :], (0, 0, 0, 1), value=embedding.padding_idx)
        padding_mask = ~_get_token_mask(embedding, history).any(2)
        padding_mask[:, -1] = False
        turn_embeddings = dropout(_embed_turns(embedding, history), dropout_rate)
        keys, values = (self.keys_values(turn_embeddings) + self.ages[-history.size(1) :]).chunk(2, 2)
        for _ in range(self.hop_count):
            scores = (keys * query[:, None]).sum(2) * query.size(1) ** -0.5
            weights = scores.masked_fill(padding_mask, -torch.inf).softmax(1)
            query = self.between_hops(query) + (weights[:, :, None] * values).sum(1)
        return query


def _get_token_mask(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    return tokens != cast(int, embedding.padding_idx)


def _embed_tokens(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    return (embedding(tokens) * embedding.embedding_dim**0.5).to(get_compute_dtype(embedding.weight))


def _embed_turns(embedding: nn.Embedding, turns: Tensor) -> Tensor:
    """Map right-padded turns [batch_size, turn_count, turn_length] to [batch_size, turn_count, hidden_size].

    In the position encoding of Sukhbaatar et al., token j of J has the weight (1 - j/J) - (k/H)(1 - 2j/J) in
    dimension k of H. That is linear in k, so two weighted embedding bags replace a per-token tensor.
    """
    hidden_size = embedding.embedding_dim
    token_mask = _get_token_mask(embedding, turns).flatten(0, 1)
    lengths = token_mask.sum(1)
    turn_indices, positions = token_mask.nonzero(as_tuple=True)
    relative_positions = (positions + 1) / lengths[turn_indices]
    scale = (hidden_size / lengths[turn_indices]).sqrt()  # makes the norm independent of the turn's length
    weights = torch.cat([(1 - relative_positions) * scale, (2 * relative_positions - 1) * scale])
    token_ids, offsets = turns.flatten(0, 1)[turn_indices, positions], lengths.cumsum(0) - lengths
    intercept, slope = F.embedding_bag(
        token_ids.repeat(2),
        embedding.weight,
        torch.cat([offsets, offsets + len(token_ids)]),
        mode="sum",
        per_sample_weights=weights.to(embedding.weight.dtype),
    ).view(2, *turns.shape[:2], hidden_size)
    relative_dimensions = torch.arange(1, hidden_size + 1, device=turns.device) / hidden_size
    return intercept + slope * relative_dimensions.to(slope.dtype)


def _build_lstm(input_size: int, hidden_size: int) -> nn.LSTM:
    lstm: Any = nn.LSTM(input_size, hidden_size)
    with torch.no_grad():
        lstm.bias_ih_l0[hidden_size : 2 * hidden_size] += 1  # the forget gate's bias
    return lstm


def _run_lstm(
    lstm: nn.LSTM, inputs: Tensor, packing: TimeMajorPacking, initial_state: LayerState | None = None
) -> Tensor:
    """Map packed inputs [row_count, input_size] to [row_count, hidden_size], one kernel call per segment."""
    state = None
    if initial_state is not None:
        state = tuple(tensor[None, packing.sorted_indices] for tensor in initial_state)
    segment_inputs = inputs.split([step_count * batch_size for step_count, batch_size in packing.segments])
    outputs = []
    for segment_input, (step_count, batch_size) in zip(segment_inputs, packing.segments, strict=True):
        if state is not None:
            state = tuple(tensor[:, :batch_size] for tensor in state)
        output, state = _call_lstm(lstm, segment_input.view(step_count, batch_size, -1), state)
        outputs.append(output.flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(inputs.dtype)


def _run_lstm_step(lstm: nn.LSTM, inputs: Tensor, state: LayerState) -> LayerState:
    _, (hidden, cell) = _call_lstm(lstm, inputs[None], tuple(tensor[None] for tensor in state))
    return hidden[0], cell[0]


def _call_lstm(lstm: nn.LSTM, inputs: Tensor, state: tuple[Tensor, ...] | None) -> Any:
    """Call `lstm` with `state` cast to the dtype of `inputs`. On a GPU, bf16 autocast is disabled.

    Any autocast runs cuDNN's LSTM in fp16, whose gradients underflow because bf16 has no loss scaling.
    """
    context: AbstractContextManager = nullcontext()
    if not inputs.is_cpu and inputs.dtype == torch.bfloat16:
        inputs = inputs.to(next(lstm.parameters()).dtype)
        context = torch.autocast(inputs.device.type, enabled=False)
    with context:
        return lstm(inputs, None if state is None else tuple(tensor.to(inputs.dtype) for tensor in state))
