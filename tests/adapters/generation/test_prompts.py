from functools import partial

import torch
from fairseq.data import Dictionary
from hypothesis import given, settings
from hypothesis import strategies as st

from divgen_fairseq.adapters.generation.prompts import PrefilledDecoder, PromptSkippingProcessor
from divgen_fairseq.adapters.generation.task_format import Affixes, TaskFormat, build_vocabulary_cache
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.repeat_control import RepeatControl
from divgen_fairseq.decoding.search import SearchConfig, run_search

PAD, EOS, UNK = 1, 2, 3
DICTIONARY = Dictionary()
FIRST_WORD, *_, LAST_WORD, TAG = map(DICTIONARY.add_symbol, [*"abcde", "[en]"])
VOCABULARY = build_vocabulary_cache(DICTIONARY, DICTIONARY, joined=False, final_tag=TAG)
BIGRAM_LOGITS = 2 * torch.randn(len(DICTIONARY), len(DICTIONARY), generator=torch.Generator().manual_seed(0))


class PositionalBigramDecoder:
    """The position scales the logits, so that hypotheses with reordered tokens do not tie."""

    def compute_logits(self, tokens):
        return BIGRAM_LOGITS[tokens[:, :, -1].flatten()] * (1 + tokens.size(2) ** 0.5 / 7)

    def reorder_state(self, reorder):
        pass


def build_processor(extra_candidate_count, rows):
    context = BatchContext(torch.zeros(len(rows), 0, dtype=torch.long), VOCABULARY, None, [()] * len(rows))
    processor = RepeatControl.from_options({"repeat_control": 3, "repeat_expectation": "none"}, context)
    processor.extra_candidate_count = extra_candidate_count  # 0 selects the form on the full vocabulary
    return processor


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(FIRST_WORD, LAST_WORD), max_size=4), min_size=1, max_size=5),
    st.sampled_from([0, 10]),
)
def test_prompt_skipping_equals_search_that_starts_after_each_prompt(prompts, extra_candidate_count):
    config, build = SearchConfig(PAD, EOS, UNK, 2, 0, 0), partial(build_processor, extra_candidate_count)
    # A sentence whose prompt contains EOS leaves the batch before its group starts.
    all_prompts = [[EOS, FIRST_WORD, FIRST_WORD], *prompts]
    lengths = [len(prompt) + 1 for prompt in all_prompts]
    groups = [[row for row, other in enumerate(lengths) if other == length] for length in set(lengths)]
    processor = PromptSkippingProcessor(build, groups, lengths, torch.device("cpu"))
    prefix_tokens = torch.tensor([prompt + [PAD] * (4 - len(prompt)) for prompt in all_prompts])
    start_tokens, max_lengths = torch.full((len(lengths),), EOS), [length + 5 for length in lengths]
    results = run_search(
        [PositionalBigramDecoder()], start_tokens, max_lengths, config, [processor], prefix_tokens
    )

    for prompt, hypotheses in zip(prompts, results[1:], strict=True):
        tokens = torch.tensor([[[EOS, *prompt]]])
        decoder = PrefilledDecoder(PositionalBigramDecoder(), tokens[:, :, :-1])
        (expected,) = run_search([decoder], tokens[:, 0, -1], [6], config, [build([0])])
        assert hypotheses[0].tokens.tolist() == prompt + expected[0].tokens.tolist()
        torch.testing.assert_close(
            hypotheses[0].token_scores[len(prompt) :], expected[0].token_scores, atol=1e-4, rtol=0
        )


def test_split_batch_separates_tags_from_words():
    task_format = TaskFormat(VOCABULARY, source_tags=frozenset([TAG]), target_tags=frozenset([TAG]))
    word = FIRST_WORD
    source = torch.tensor([[TAG, word, EOS], [word, EOS, TAG], [PAD, PAD, TAG], [TAG, EOS, PAD]])
    prefix_tokens = torch.tensor([[TAG, word], [word, TAG], [PAD, PAD], [TAG, PAD]])
    batch = task_format.split_batch(source, EOS, prefix_tokens)
    assert batch.source_tokens.tolist() == [[PAD, word, EOS], [word, EOS, PAD], [PAD] * 3, [PAD, EOS, PAD]]
    assert batch.affixes[:3] == [
        Affixes((TAG,), (), (EOS, TAG)),
        Affixes((), (EOS, TAG), (EOS,)),
        Affixes((), (TAG,), (EOS,)),
    ]
    assert batch.row_groups == [[0, 3], [1], [2]]
    assert VOCABULARY.target_boundaries.can_start_word[[word, TAG]].tolist() == [True, False]
