"""Incremental matching of the end of a hypothesis against every position of a token sequence."""

import torch.nn.functional as F
from torch import Tensor


def extend_matches(
    match_lengths: Tensor, sequence: Tensor, tokens: Tensor, increments: Tensor | int = 1
) -> Tensor:
    """Return the match lengths after each hypothesis has appended one of `tokens`.

    Args:
        match_lengths: [..., length + 1] number of tokens before each index of `sequence` that equal the end
            of the hypothesis. The last entry is ignored, and may be missing.
        sequence: [..., length] tokens to search.
        tokens: [...] appended tokens.
        increments: [..., 1] length that a matching token adds, for lengths in other units than tokens.

    Returns:
        [..., length + 1] match lengths.
    """
    return F.pad(
        (match_lengths[..., : sequence.size(-1)] + increments) * (sequence == tokens[..., None]), (1, 0)
    )
