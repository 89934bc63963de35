import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.building import TINY_JOINT, build_training_setup
from tests.support.equations import PAD, assert_same_gradients, compute_joint_attention_logits, sample_tokens

WINDOW_SIZES_BY_ARCH = {
    "local_joint_attention_iwslt_de_en": [3, 5, 7],
    "local_joint_attention_iwslt_de_en --kernel-size-list 4,2,6": [4, 2, 6],
    "joint_attention_iwslt_de_en": [None] * 3,
}
LENGTH_PAIRS = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 12)), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=WINDOW_SIZES_BY_ARCH)
def model_and_window_sizes(request, joined_data):
    model = build_training_setup(joined_data, "--arch", request.param, TINY_JOINT).model
    return model.eval(), WINDOW_SIZES_BY_ARCH[request.param]


def sample_batch(length_pairs, left_pad):
    torch.manual_seed(len(length_pairs))
    source_lengths, target_lengths = zip(*length_pairs, strict=True)
    return sample_tokens(source_lengths, 20, left_pad), sample_tokens(target_lengths, 20)


@settings(max_examples=15)
@given(LENGTH_PAIRS, st.booleans())
def test_forward_matches_per_sentence_reference_on_padded_batch(
    model_and_window_sizes, length_pairs, left_pad
):
    model, window_sizes = model_and_window_sizes
    source, target = sample_batch(length_pairs, left_pad)
    weights = model.state_dict(keep_vars=True)
    expected = [
        compute_joint_attention_logits(
            weights, source_row[source_row != PAD], target_row[target_row != PAD], 2, window_sizes
        )
        for source_row, target_row in zip(source, target, strict=True)
    ]
    actual = model(source, None, target)[0][target != PAD]
    assert_same_gradients(actual.sin().sum(), torch.cat(expected).sin().sum(), list(model.parameters()))


@settings(max_examples=10)
@given(LENGTH_PAIRS)
def test_incremental_decoding_matches_forward_when_beams_are_reordered(model_and_window_sizes, length_pairs):
    model, _ = model_and_window_sizes
    source, target = sample_batch([(source_length, 11) for source_length, _ in length_pairs], True)
    expected = model(source, None, target)[0]
    encoder_out, incremental_state = model.encoder(source), {}
    for position in range(11):
        logits = model.decoder(target[:, : position + 1], encoder_out, incremental_state=incremental_state)[0]
        torch.testing.assert_close(logits[:, 0], expected[:, position], rtol=0, atol=1e-5)
        new_order = torch.randint(len(target), (len(target),))
        model.decoder.reorder_incremental_state_scripting(incremental_state, new_order)
        encoder_out = model.encoder.reorder_encoder_out(encoder_out, new_order)
        target, expected = target[new_order], expected[new_order]


def test_iwslt_architecture_matches_paper_in_size_windows_and_initialization(joined_data):
    setup = build_training_setup(joined_data, "--arch local_joint_attention_iwslt_de_en")
    layers = setup.model.decoder.layers
    parameter_count = sum(parameter.numel() for parameter in setup.model.parameters())
    assert parameter_count == 11_057_152 + 256 * len(setup.task.target_dictionary)
    assert [layer.window_size for layer in layers] == [3, 5, 7, 9, 11, 13, 15, 17, 21, 25, 29, 33, 37, 41]
    assert (layers[0].dropout.p, layers[0].attention_dropout.p, layers[0].num_heads) == (0.3, 0.1, 4)
    assert layers[0].in_proj.weight.max().item() == pytest.approx((6 / (256 + 768)) ** 0.5, rel=1e-3)


def test_encoder_uses_copied_decoder_after_deepcopy(model_and_window_sizes):
    model_copy = copy.deepcopy(model_and_window_sizes[0])  # as --store-ema does
    assert model_copy.encoder.build_packed_transformer.__self__ is model_copy.decoder
