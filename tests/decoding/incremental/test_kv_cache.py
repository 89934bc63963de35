import math

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.decoding.incremental.kv_cache import BatchCompaction, KeyValueView, SharedKVCache


@given(
    batch_size=st.sampled_from([1, 3, 11]),
    beam_size=st.integers(1, 4),
    prefix_length=st.sampled_from([0, 5]),
    window_size=st.sampled_from([None, 1, 3, 12]),
    seed=st.integers(0, 99),
)
def test_shared_kv_cache_matches_per_beam_cache_when_beams_are_reordered(
    batch_size, beam_size, prefix_length, window_size, seed
):
    """The reference copies the keys and values of every beam at every step."""
    torch.manual_seed(seed)
    prefix = torch.randn(2, batch_size, 2, prefix_length, 4)  # [key or value, batch, heads, slots, head_dim]
    is_padding = torch.rand(batch_size, 1, 1, prefix_length) < 0.3
    prefix_mask = torch.zeros(is_padding.shape).masked_fill(is_padding, -math.inf)
    cache = SharedKVCache([KeyValueView(*prefix.clone(), prefix_mask.clone())], window_size)
    reference_cache, beam_count = prefix[:, :, :, :0], 1  # the first step has one beam

    for _ in range(25):
        queries, *step_keys_values = torch.randn(3, batch_size, 2, beam_count, 4)
        cache.begin_step()
        actual = cache.update_layer(0, *step_keys_values).compute_attention(queries)

        new_slots = torch.stack(step_keys_values).transpose(2, 3).flatten(1, 2)[:, :, :, None]
        reference_cache = torch.cat([reference_cache, new_slots], 3)
        window = reference_cache[:, :, :, -window_size:] if window_size else reference_cache
        keys, values = torch.cat([prefix.repeat_interleave(beam_count, 1), window], 3)
        mask = F.pad(prefix_mask.repeat_interleave(beam_count, 0), (0, window.size(3)))
        expected = F.scaled_dot_product_attention(
            queries.transpose(1, 2).flatten(0, 1)[:, :, None], keys, values, mask
        )
        assert torch.allclose(actual.transpose(1, 2).flatten(0, 1), expected[:, :, 0], atol=1e-5)

        batch_indices, compaction = torch.arange(batch_size), None
        if batch_size > 1 and torch.rand(()) < 0.2:  # the last sentence replaces a finished one
            batch_size -= 1
            finished_index = torch.randint(batch_size, (1,))
            batch_indices = batch_indices[:-1].index_fill(0, finished_index, batch_size)
            compaction = BatchCompaction(batch_indices[finished_index], finished_index, batch_size)
        beam_indices = batch_indices[:, None] * beam_count + torch.randint(
            beam_count, (batch_size, beam_size)
        )
        cache.reorder_beams(beam_indices, compaction)
        prefix, prefix_mask = prefix[:, batch_indices], prefix_mask[batch_indices]
        reference_cache, beam_count = reference_cache[:, beam_indices.flatten()], beam_size
