import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.layers.packing import BatchMajorPacking, TimeMajorPacking, round_up_rows
from tests.support.equations import PAD, sample_tokens


@given(st.integers(1, 10**6))
def test_round_up_rows_adds_bounded_padding(row_count):
    upper_bound = max(row_count * 33 / 32, min(row_count * 5 / 4, row_count + 31))
    assert row_count <= round_up_rows(row_count) <= upper_bound


@given(st.integers(1, 9), st.integers(1, 20), st.floats(0, 1))
def test_batch_major_packing_round_trips_with_padding_anywhere(batch_size, length, density):
    torch.manual_seed(length)
    token_mask = torch.rand(batch_size, length) < density
    packing = BatchMajorPacking(token_mask)
    tokens = torch.arange(2, 2 + token_mask.numel()).view_as(token_mask)
    states = packing.pack_tokens(tokens, PAD)[:, None].repeat(1, 6).float().requires_grad_()
    (head_states,) = packing.split_heads(states, 1, 2)
    assert head_states[:, 1, :, 0][packing.attention_mask].tolist() == tokens[token_mask].tolist()
    padded_states = packing.unpack_states(packing.merge_heads(head_states))
    assert torch.equal(padded_states[..., 5], tokens * token_mask)
    (gradient,) = torch.autograd.grad(padded_states.square().sum(), states)
    assert torch.equal(gradient, 2 * states * (states > PAD))  # zero in the padding rows


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.booleans())
def test_time_major_packing_round_trips_and_reverses_with_padding_on_either_side(lengths, left_pad):
    tokens = sample_tokens(lengths, 1000, left_pad)
    token_mask = tokens != PAD
    packing = TimeMajorPacking(token_mask)
    packed_tokens = packing.pack_tokens(tokens)
    assert len(packed_tokens) == sum(step_count * batch_size for step_count, batch_size in packing.segments)
    assert (packed_tokens != PAD).sum() == sum(lengths)
    assert (
        packing.unpack_states(packed_tokens[:, None])[token_mask, 0].tolist() == tokens[token_mask].tolist()
    )

    sequences = [row[row != PAD].tolist() for row in tokens]
    reversed_tokens = packing.unpack_states(packed_tokens[packing.get_reverse_indices(), None])[token_mask, 0]
    assert reversed_tokens.tolist() == [token for sequence in sequences for token in sequence[::-1]]
    first_indices, last_indices = packing.get_boundary_indices()
    assert packed_tokens[first_indices].tolist() == [sequence[0] for sequence in sequences]
    assert packed_tokens[last_indices].tolist() == [sequence[-1] for sequence in sequences]


def test_time_major_packing_splits_segments_when_one_sequence_is_long():
    assert TimeMajorPacking(sample_tokens([5] * 99 + [200], 9) != PAD).segments == [(5, 100), (195, 4)]
