"""The example subword scheme of CONTRIBUTING.md, added as one file."""

import sys

import pytest
import torch

from divgen_fairseq.decoding.word_segmentation import WordBoundaries, WordSegmenter
from divgen_fairseq.metrics import score
from divgen_fairseq.tokenization import schemes
from divgen_fairseq.tokenization.dictionary import SPECIAL_SYMBOLS
from tests.support.contributing import read_example

EXAMPLE = read_example("A subword scheme")


@pytest.fixture(autouse=True)
def install_example(tmp_path, monkeypatch):
    (tmp_path / "morfessor.py").write_text(EXAMPLE, encoding="utf-8")
    monkeypatch.setattr(schemes, "__path__", [*schemes.__path__, str(tmp_path)])
    schemes.list_schemes.cache_clear()
    yield
    schemes.list_schemes.cache_clear()
    sys.modules.pop(f"{schemes.__name__}.morfessor", None)


def test_score_merges_tokens_of_example_scheme():
    result = score(["it is an un+ break+ able vase"], ["it is an unbreakable vase"], ["bleu"])["bleu"]
    assert result.score == pytest.approx(100)
    assert "merge:morfessor" in result.signature


def test_word_segmentation_finds_words_of_example_scheme():
    symbols, token_ids = [*SPECIAL_SYMBOLS, "un+", "break+", "able", "vase"], [4, 5, 6, 7]
    boundaries = WordBoundaries.from_symbols(symbols, 4)
    assert boundaries.split_words(torch.tensor([token_ids]), ignored_ids=()) == [[(4, 5, 6), (7,)]]
    assert WordSegmenter(symbols, [1] * len(symbols), 4).split_words(token_ids) == ("unbreakable", "vase")
