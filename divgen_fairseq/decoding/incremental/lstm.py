"""Incremental decoding of the residual LSTM with prepacked weights."""

import torch
from torch import Tensor, nn

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.incremental.prepacked_linear import PrepackedLinear
from divgen_fairseq.kernels.linear import get_compute_dtype
from divgen_fairseq.layers.lstm import LayerState, LSTMDecoder, LSTMEncoderOutput


class PrepackedLSTMCell:
    """An `LSTMCell` with prepacked weights. torch's fused kernel would repack them for every token.

    Args:
        lstm: A single-layer unidirectional LSTM, whose weights are copied.
        dtype: The dtype of the copy.
    """

    def __init__(self, lstm: nn.LSTM, dtype: torch.dtype) -> None:
        weight_ih, weight_hh, bias_ih, bias_hh = lstm.parameters()
        self._gate_projection = PrepackedLinear(
            torch.cat([weight_ih, weight_hh], 1), bias_ih + bias_hh, dtype
        )

    def __call__(self, inputs: Tensor, state: LayerState) -> LayerState:
        hidden, cell = state
        gates = self._gate_projection(torch.cat([inputs, hidden], 1))
        cell_candidate = gates.chunk(4, 1)[2].tanh()
        input_gate, forget_gate, _, output_gate = gates.sigmoid_().chunk(4, 1)
        cell = (forget_gate * cell).addcmul_(input_gate, cell_candidate)
        return cell.tanh().mul_(output_gate), cell


class PrepackedLSTMDecoder:
    """A decoder with prepacked copies of its largest weights, in the current autocast dtype.

    Args:
        embedding: The target token embedding.
        module: The decoder, whose LSTM weights are copied.
        output_projection: The projection onto the vocabulary, which is copied.
    """

    def __init__(self, embedding: nn.Embedding, module: LSTMDecoder, output_projection: nn.Linear) -> None:
        dtype = get_compute_dtype(embedding.weight)
        self.embedding, self.module = embedding, module
        self.cells = [PrepackedLSTMCell(layer, dtype) for layer in module.layers]
        self.output_projection = PrepackedLinear.from_output_projection(output_projection, dtype)


class IncrementalLSTMDecoder:
    """An `IncrementalDecoder` that stores the encoder output once per sentence, not once per hypothesis.

    Args:
        decoder: The prepacked decoder.
        encoder_output: The encoder's output for the batch.
    """

    def __init__(self, decoder: PrepackedLSTMDecoder, encoder_output: LSTMEncoderOutput) -> None:
        self._decoder, self._encoder_output = decoder, encoder_output
        self._state = decoder.module.compute_initial_state(encoder_output)

    def compute_logits(self, tokens: Tensor) -> Tensor:
        decoder = self._decoder
        features, self._state = decoder.module.decode_step(
            decoder.embedding, tokens[:, :, -1], self._state, self._encoder_output, cells=decoder.cells
        )
        return decoder.output_projection(features.flatten(0, 1))

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._state = self._state.select_beams(reorder.beam_indices.flatten(), reorder.batch_indices)
        if reorder.batch_indices is not None:
            self._encoder_output = self._encoder_output.select_sentences(reorder.batch_indices)
