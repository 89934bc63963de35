import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.decoding.processors.ngram_blocking import block_repeated_ngrams

START, VOCAB_SIZE = 2, 8


def would_repeat(generated_tokens, token, ngram_size):
    sequence = [*generated_tokens, token]
    ngrams = [sequence[i : i + ngram_size] for i in range(len(sequence) - ngram_size + 1)]
    return bool(ngrams) and ngrams[-1] in ngrams[:-1]


TOKEN_ROWS = st.integers(0, 12).flatmap(
    lambda length: st.lists(
        st.lists(st.integers(4, 6), min_size=length, max_size=length), min_size=1, max_size=4
    )
)


@given(TOKEN_ROWS, st.integers(1, 5))
def test_block_repeated_ngrams_bans_exactly_the_repeating_tokens(rows, ngram_size):
    scores = torch.arange(len(rows) * VOCAB_SIZE, dtype=torch.float32).view(len(rows), -1)
    is_repeat = torch.tensor(
        [[would_repeat(row, token, ngram_size) for token in range(VOCAB_SIZE)] for row in rows]
    )
    expected = scores.masked_fill(is_repeat, -math.inf)
    block_repeated_ngrams(scores, torch.tensor([[START, *row] for row in rows]), ngram_size)
    assert torch.equal(scores, expected)


def test_block_repeated_ngrams_changes_nothing_at_size_zero():
    assert block_repeated_ngrams(torch.zeros(1, 8), torch.tensor([[START, 4, 4, 4]]), 0).eq(0).all()


def test_block_repeated_ngrams_keeps_forced_token_and_blocks_other_rows():
    scores = torch.zeros(2, VOCAB_SIZE)
    scores[0] = -math.inf
    scores[0, 5] = -1.5
    block_repeated_ngrams(scores, torch.tensor([[START, 4, 5, 4]] * 2), 2)
    assert scores[:, 5].tolist() == [-1.5, -math.inf]
