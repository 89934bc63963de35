import io
from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st
from subword_nmt.learn_bpe import learn_bpe

from divgen_fairseq.tokenization.subwords import learn_merges

WORDS = st.text("abcä\\", min_size=2, max_size=9)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.dictionaries(WORDS, st.integers(1, 5), min_size=1, max_size=40), st.integers(1, 150))
def test_learn_merges_matches_subword_nmt(word_counts, merge_count):
    codes = io.StringIO()
    learn_bpe([f"{word} {count}" for word, count in word_counts.items()], codes, merge_count, is_dict=True)
    actual = [" ".join(pair) for pair in islice(learn_merges(word_counts), merge_count)]
    assert actual == codes.getvalue().splitlines()[1:]
