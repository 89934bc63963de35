import pytest
import torch

from divgen_fairseq.decoding.word_segmentation import WordBoundaries, WordSegmenter
from divgen_fairseq.tokenization.dictionary import EOS_ID, PAD_ID, SPECIAL_SYMBOLS
from divgen_fairseq.tokenization.schemes.byte_level import ByteLevelScheme
from divgen_fairseq.tokenization.schemes.wordpiece import WordPieceScheme


def split_line(line, other_symbols=(), scheme=None):
    pieces = line.split()
    symbols = [*SPECIAL_SYMBOLS, *sorted({*pieces, *other_symbols} - {*SPECIAL_SYMBOLS})]
    tokens = torch.tensor([[PAD_ID, *map(symbols.index, pieces), EOS_ID]])
    (words,) = WordBoundaries.from_symbols(symbols, 4, scheme).split_words(tokens, (PAD_ID, EOS_ID))
    return ["+".join(symbols[token] for token in word) for word in words]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("▁it ▁& apos ; s ▁the ory", "▁it ▁&+apos+;+s ▁the+ory"),
        ("▁dog , ▁dog s .", "▁dog , ▁dog+s ."),
        ("▁a <unk> ▁b", "▁a <unk> ▁b"),
        ("the@@ or@@ y of the", "the@@+or@@+y of the"),
        ("whole words only", "whole words only"),
        ("▁ 猫 が 好き です 。", "▁ 猫 が 好き です 。"),
    ],
)
def test_word_boundaries_split_words_in_each_detected_scheme(line, expected):
    assert split_line(line) == expected.split()


def test_word_boundaries_ignore_single_marker_in_word_level_vocabulary():
    assert split_line("a b", ["▁x", *(f"word{n}" for n in range(100))]) == ["a", "b"]


def test_word_boundaries_detect_sentencepiece_in_character_level_vocabulary():
    assert split_line("▁ a b ▁ c", "defghijklmnopqrstuvwxyz") == ["▁+a+b", "▁+c"]


@pytest.mark.parametrize(
    ("scheme", "line", "expected_tokens", "expected_words"),
    [
        (WordPieceScheme(), "Play ##ers sang .", "Play+##ers sang .", ("players", "sang")),
        (ByteLevelScheme(), "The Ġcaf Ã© Ġopen s .", "The Ġcaf+Ã© Ġopen+s .", ("the", "café", "opens")),
    ],
)
def test_word_segmentation_uses_pretrained_scheme_only_when_specified(
    scheme, line, expected_tokens, expected_words
):
    assert split_line(line) == line.split()
    assert split_line(line, scheme=scheme) == expected_tokens.split()
    symbols = [*SPECIAL_SYMBOLS, *line.split()]
    segmenter = WordSegmenter(symbols, [1] * len(symbols), 4, scheme)
    assert segmenter.split_words(range(4, len(symbols))) == expected_words
