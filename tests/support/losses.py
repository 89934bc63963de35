"""Inputs and chunk sizes for the tests of `divgen_fairseq.losses`."""

from unittest import mock

import torch
from hypothesis import strategies as st

from divgen_fairseq.losses import chunked_projection

SENTENCE_LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=7)


def patch_chunk_size(chunk_size, vocab_size):
    """Return a context manager that sets chunks of `chunk_size` tokens and blocks of 3 tokens."""
    return mock.patch.multiple(
        chunked_projection, CHUNK_NUMEL=chunk_size * vocab_size, BLOCK_NUMEL=3 * vocab_size
    )


def sample_parameter(*shape, scale=1.0):
    """Return a normally distributed leaf tensor that requires a gradient."""
    return (scale * torch.randn(*shape)).requires_grad_()
