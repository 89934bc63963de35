"""The kernels that run on a GPU: the attention backend, the LSTM's dtype and the padded vocabulary."""

import pytest
import torch
from torch import nn

from divgen_fairseq.kernels.linear import apply_projection
from divgen_fairseq.layers.lstm import LSTMDecoder, LSTMEncoder
from divgen_fairseq.losses import RRMHead, chunked_projection, cross_entropy, rrm_term
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_rrm_term,
    compute_token_losses,
    sample_tokens,
)
from tests.support.gpu import DEVICES

VOCAB_SIZE = 19


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    return "cpu"


def test_plugin_disables_only_cudnn_attention():
    import divgen_fairseq.adapters  # noqa: F401

    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.mem_efficient_sdp_enabled()


def test_lstm_runs_in_fp32_under_bf16_autocast(device):
    embedding = nn.Embedding(VOCAB_SIZE, 8, PAD).to(device)
    encoder, decoder = LSTMEncoder(8, 1).to(device), LSTMDecoder(8, 1, has_attention=False).to(device)
    tokens, output_dtypes = sample_tokens([3, 5], VOCAB_SIZE).to(device), []
    for lstm in (*encoder.forwards, *encoder.backwards, *decoder.layers):
        lstm.register_forward_hook(lambda _module, _inputs, output: output_dtypes.append(output[0].dtype))
    with torch.autocast(device, torch.bfloat16):
        encoder_output = encoder(embedding, tokens, 0.0, return_states=False)
        features = decoder(embedding, tokens, encoder_output, 0.0)
        state = decoder.compute_initial_state(encoder_output)
        step_features, _ = decoder.decode_step(embedding, tokens[:, :1], state, encoder_output)
    assert output_dtypes == [torch.float32] * 4
    torch.testing.assert_close(step_features, features[:, :1], rtol=0, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_pad_vocabulary_and_match_reference_in_half_precision(device, monkeypatch, dtype):
    weight_shapes = []

    def record_projection(inputs, weight, bias=None):
        weight_shapes.append(tuple(weight.shape))
        return apply_projection(inputs, weight, bias)

    monkeypatch.setattr(chunked_projection, "apply_projection", record_projection)
    source, target = (sample_tokens(lengths, VOCAB_SIZE).to(device) for lengths in ([4, 2], [3, 5]))
    states = torch.randn(2, 5, 8, device=device, requires_grad=True)
    output, head = nn.Linear(8, VOCAB_SIZE).to(device), RRMHead(8, VOCAB_SIZE).to(device)
    with torch.autocast(device, dtype):
        actual = cross_entropy(states, output.weight, output.bias, target, pad=PAD, label_smoothing=0.1).loss
        actual = actual + 10 * rrm_term(states, head, output.weight, source, target, pad=PAD)
    expected = compute_token_losses(output(states), target, 0.1)[0].sum()
    expected = expected + 10 * compute_rrm_term(head(states), output.weight, source, target, "cosine")
    assert set(weight_shapes) == {(24, 8), (8, 24)}
    assert_same_gradients(actual, expected, [states, *output.parameters(), *head.parameters()], 0.03)
