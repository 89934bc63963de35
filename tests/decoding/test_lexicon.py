import pytest
import torch

from divgen_fairseq.decoding.lexicon import Lexicon

A, B, C = 4, 5, 6


def test_lexicon_caches_words_and_clears_cache_when_full(monkeypatch):
    monkeypatch.setattr("divgen_fairseq.decoding.lexicon._MAX_CACHED_WORDS", 2)
    calls = []

    def record_call(words):
        calls.append(words)
        return (8 * torch.eye(9)[[word[0] for word in words]]).log_softmax(-1)

    lexicon = Lexicon(record_call)
    for words in ([(A,), (B, C), (A,)], [(C,), (A,)], [(B, C)]):
        tokens, probs = lexicon.get_translations(words)
        assert tokens[:, 0].tolist() == [word[0] for word in words]
        assert probs.sum(1).tolist() == pytest.approx([1] * len(words))
    assert calls == [[(B, C), (A,)], [(C,)], [(B, C)]]
