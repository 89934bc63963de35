import itertools
import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from divgen_fairseq.decoding.candidates import Sampler
from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.context import BatchContext, VocabularyCache
from divgen_fairseq.decoding.processors.repeat_control import RepeatControl
from divgen_fairseq.decoding.search import SearchConfig, run_search
from divgen_fairseq.decoding.word_segmentation import WordBoundaries
from divgen_fairseq.metrics import detect_loops
from tests.support.bigram_decoder import BigramDecoder

PAD, EOS, UNK = 1, 2, 3
SPECIAL_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]
SENTENCE = " The committee has not yet reached a decision."


def split_tokens(text):
    """Split text into sentencepiece tokens of at most five letters."""
    return [piece.replace(" ", "▁") for piece in re.findall(r"(?s) ?[A-Za-zа-я]{1,5}| ?\S|.", text)]


def build_processor(symbols, prompts, strength=1.0, expectation="source", lexicon=None):
    symbols = (*SPECIAL_SYMBOLS, *symbols)
    vocabulary = VocabularyCache(PAD, EOS, WordBoundaries.from_symbols(symbols, 4), symbols, (), 4, False)
    context = BatchContext(prompts, vocabulary, lexicon, [()] * len(prompts))
    return RepeatControl.from_options(
        {"repeat_control": strength, "repeat_expectation": expectation}, context
    )


def iter_penalties(text, prompt="", extra_symbols=(), **options):
    """Yield the penalties of all symbols at each token of `text`, when that token is the most probable."""
    pieces = split_tokens(text)
    symbols = list(dict.fromkeys([*pieces, *split_tokens(prompt), *extra_symbols, "▁", "▁a", "▁b"]))
    ids = {symbol: index for index, symbol in enumerate(symbols, 4)}
    tokens = torch.tensor([[EOS, *map(ids.get, pieces)]])
    prompts = torch.tensor([list(map(ids.get, split_tokens(prompt)))], dtype=torch.long)
    processor = build_processor(symbols, prompts, **options)
    for end, piece in enumerate(pieces, 1):
        scores = torch.zeros(1, len(symbols) + 4).index_fill(1, tokens[0, end], 1)
        penalties = (scores - processor(tokens[:, :end], scores.clone()))[0, 4:].tolist()
        yield piece, dict(zip(symbols, penalties, strict=True))
        processor.reorder_state(BeamReorder(torch.tensor([[0]]), None))


def find_free_prefix(text, prompt="", **options):
    """Return `text` up to its first token that has a penalty."""
    steps = itertools.takewhile(lambda step: not step[1][step[0]], iter_penalties(text, prompt, **options))
    return "".join(piece for piece, _ in steps).replace("▁", " ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SENTENCE * 3, SENTENCE + " The committee has not yet reached a"),
        (" no," * 9, " no, no, no,"),
        (" cyber" + "-to" * 9, " cyber-to-to-to-"),
        (" Go on. GO ON! go on, Go on.", " Go on. GO ON!"),
        (" мы идем домой" * 3, " мы идем домой" * 2),
        ("今日は晴れです。" * 3, "今日は晴れです。今日は晴れで"),
        (" Score" + " 0" * 40, " Score" + " 0" * 25),
        (" Wow" + "!" * 40, " Wow" + "!" * 25),
        (" End." + "\n" * 9, " End." + "\n" * 4),
        ("- one red apple\n" * 9, "- one red apple\n" * 5 + "- one red apple"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_loop_penalty_starts_at_limit(text, expected):
    assert find_free_prefix(text) == expected


def test_loop_penalty_ends_numbered_list_of_identical_items():
    text = "".join(f"{number}. Drink more water every day.\n" for number in range(1, 10))
    assert find_free_prefix(text).endswith("\n4. Drink more water every")


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"- The {item} is in stock and ships today.\n" for item in ("cup", "pen", "hat", "map")),
        "".join(f"| {a} | {b} | {a and b} |\n" for a, b in itertools.product([True, False], repeat=2)),
        "".join(f"    self.{name}_count = {name}_count\n" for name in ("row", "cell", "page")),
        "".join(f"{day}: closed for repairs\n" for day in ("Monday", "Tuesday", "Friday")),
        "Count:\n" + "".join(f"{number}\n" for number in range(1, 25)),
        " It was very, very cold in New York, and more and more people left New York.",
    ],
    ids=["list", "table", "code", "unmarked list", "numbers", "prose"],
)
def test_loop_penalty_is_zero_for_intended_repetition(text):
    assert find_free_prefix(text) == text


def test_loop_penalty_allows_only_repeats_that_prompt_has():
    assert find_free_prefix(SENTENCE * 2, prompt=f"Copy:{SENTENCE * 2}") == SENTENCE * 2
    assert find_free_prefix(SENTENCE * 2, prompt=f"Copy:{SENTENCE}").endswith("reached a")
    assert find_free_prefix("!" * 28, prompt="!" * 28) == "!" * 28


def test_loop_penalty_ignores_source_in_other_vocabulary():
    prefix = find_free_prefix(SENTENCE * 3, prompt=SENTENCE * 3, expectation="loops", lexicon=object())
    assert prefix.endswith("reached a")


def test_loop_penalty_applies_at_start_of_word_and_to_omitted_space():
    assert find_free_prefix(" We met Balasubramanian." * 2).endswith(". We met")
    steps = iter_penalties(" We met Balasubramanian." * 2, extra_symbols=["Balas"], strength=2)
    penalties = next(penalties for piece, penalties in steps if penalties[piece])
    assert penalties["Balas"] == penalties["▁Balas"] > 16
    assert penalties["▁a"] == penalties["."] == 0


@settings(max_examples=10)
@given(st.lists(st.sampled_from([" red", " Red", " green", " sky,", " of", " the", " river"]), max_size=24))
def test_loop_penalty_starts_when_detect_loops_reaches_limit(words):
    expected_count = next(
        (end - 1 for end in range(len(words) + 1) if detect_loops(["".join(words[:end])], threshold=0.7201)),
        len(words),
    )
    assert find_free_prefix("".join(words)) == "".join(words[:expected_count])


@settings(max_examples=4)
@given(beam_size=st.integers(1, 3), sampler=st.sampled_from([None, Sampler()]), seed=st.integers(0, 99))
def test_loop_penalty_in_search_equals_that_of_single_hypothesis(beam_size, sampler, seed):
    torch.manual_seed(seed)
    symbols, logits = ["▁one", "▁two", "▁three", "s"], 3 * torch.randn(8, 8)
    logits[:, [0, PAD, UNK]] = -math.inf
    prompts, max_lengths = torch.tensor([[PAD, 4, 5], [6, 6, 6]]), [8, 12]
    config = SearchConfig(PAD, EOS, UNK, beam_size, min_length=8, length_penalty=0, sampler=sampler)
    start_tokens, processors = torch.full((2,), EOS), [build_processor(symbols, prompts)]
    results = run_search([BigramDecoder(logits)], start_tokens, max_lengths, config, processors)
    for prompt, max_length, hypotheses in zip(prompts, max_lengths, results, strict=True):
        tokens, expected_score = torch.cat([start_tokens[:1], hypotheses[-1].tokens]), 0.0
        processor = build_processor(symbols, prompt[None])
        for end in range(1, len(tokens)):
            log_probs = logits.log_softmax(-1)[tokens[end - 1]][None]
            if end <= 8:
                log_probs[:, EOS] = -math.inf
            expected_score += processor(tokens[None, :end], log_probs)[0, tokens[end]]
            processor.reorder_state(BeamReorder(torch.tensor([[0]]), None))
        assert len(tokens) <= max_length + 2
        assert float(hypotheses[-1].score) == pytest.approx(float(expected_score), abs=1e-3)


@pytest.mark.parametrize("symbol", ["▁no", "o", "7", "!", "<0x0A>"])
def test_loop_penalty_ends_loop_when_model_is_confident(symbol):
    logits = torch.full((7, 7), -60.0)
    logits[:, 4], logits[:, EOS] = 0, -15
    processors = [build_processor([symbol, "▁a", "▁b"], torch.zeros(1, 0, dtype=torch.long))]
    config = SearchConfig(PAD, EOS, UNK, 1)
    ((hypothesis,),) = run_search([BigramDecoder(logits)], torch.tensor([EOS]), [99], config, processors)
    assert 3 < len(hypothesis.tokens) < 40


def test_loop_penalty_reads_no_value_on_host():
    tokens = torch.zeros(2, 3, dtype=torch.long, device="meta")
    processor = build_processor(["▁a", "▁b"], tokens)
    for length in (1, 2, 3):
        assert processor(tokens[:, :length], torch.zeros(2, 6, device="meta")).shape == (2, 6)
        processor.reorder_state(BeamReorder(tokens[:, :1], None))
