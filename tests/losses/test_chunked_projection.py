"""Precision, memory use and degenerate inputs of both users of the projection: cross-entropy and RRM."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from divgen_fairseq.losses import RRMHead, cross_entropy, rrm_term
from tests.support.equations import (
    PAD,
    assert_same_gradients,
    compute_rrm_term,
    compute_token_losses,
    sample_tokens,
)
from tests.support.losses import patch_chunk_size, sample_parameter


class TensorSizeRecorder(TorchDispatchMode):
    """Records the number of elements in the largest tensor that any operator returns."""

    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
def test_losses_match_reference_and_return_fp32_in_half_precision(dtype, tolerance):
    torch.manual_seed(0)
    vocab_size = 300
    target, source = sample_tokens([40, 9, 33, 1], vocab_size), sample_tokens([7, 30, 2, 11], vocab_size)
    states, embedding = sample_parameter(4, 40, 16), sample_parameter(vocab_size, 16, scale=0.25)
    head = RRMHead(16, vocab_size)
    with torch.autocast("cpu", dtype), patch_chunk_size(70, vocab_size):
        loss = cross_entropy(states, embedding, None, target, pad=PAD, label_smoothing=0.1).loss
        rrm_loss = rrm_term(states, head, embedding, source, target, pad=PAD)
    assert loss.dtype == rrm_loss.dtype == torch.float32
    expected_loss = compute_token_losses(states @ embedding.T, target, 0.1)[0].sum()
    assert_same_gradients(loss, expected_loss, [states, embedding], tolerance)
    expected_rrm_loss = compute_rrm_term(head(states), embedding, source, target, "cosine")
    inputs = [states, embedding, head.weight, head.bias]
    assert_same_gradients(1000 * rrm_loss, 1000 * expected_rrm_loss, inputs, tolerance)


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@pytest.mark.parametrize("embedding_scale", [0.0, 1.0])
def test_losses_and_gradients_are_bounded_with_empty_sentences_and_zero_embeddings(distance, embedding_scale):
    torch.manual_seed(0)
    source, target = sample_tokens([0, 3, 2], 9), sample_tokens([4, 1, 0], 9)
    states, embedding = sample_parameter(3, 4, 5), sample_parameter(9, 5, scale=embedding_scale)
    head = RRMHead(5, 9)
    loss = rrm_term(states, head, embedding, source, target, pad=PAD, distance=distance)
    loss = loss + cross_entropy(states, embedding, None, target, pad=PAD).loss
    for value in (loss, *torch.autograd.grad(loss, [states, embedding, head.weight, head.bias])):
        assert value.abs().max() < 100


def test_losses_are_zero_when_batch_is_all_padding():
    states, embedding, padding = sample_parameter(2, 3, 5), sample_parameter(9, 5), torch.full((2, 3), PAD)
    loss = cross_entropy(states, embedding, None, padding, pad=PAD).loss
    loss = loss + rrm_term(states, RRMHead(5, 9), embedding, padding, padding, pad=PAD, distance="euclidean")
    loss.backward()
    assert loss == 0
    assert not states.grad.any()


def test_losses_allocate_no_tensor_larger_than_a_chunk():
    vocab_size, tokens = 500, sample_tokens([10] * 40, 500)
    states, embedding = sample_parameter(40, 10, 8), sample_parameter(vocab_size, 8)
    head = RRMHead(8, vocab_size)
    with patch_chunk_size(50, vocab_size), TensorSizeRecorder() as recorder:
        loss = cross_entropy(states, embedding, None, tokens, pad=PAD).loss
        (loss + rrm_term(states, head, embedding, tokens, tokens, pad=PAD)).backward()
    assert 40 * vocab_size <= recorder.max_numel <= 60 * vocab_size
