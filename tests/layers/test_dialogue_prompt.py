import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from divgen_fairseq.layers.dialogue_prompt import SpecialTokenIds, build_prompt

SPECIAL_IDS = SpecialTokenIds(bos=0, pad=1, eos=2, self_speaker=3, partner_speaker=4)
UTTERANCE = st.lists(st.integers(5, 99), max_size=6)


def collate_utterances(utterances):
    """Return [1, 1 + len(utterances), length]. The first utterance is absent, so it consists of padding."""
    rows = [[SPECIAL_IDS.pad], *([*utterance, SPECIAL_IDS.eos] for utterance in utterances)]
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=SPECIAL_IDS.pad)[None]


def build_single_prompt(persona, history, context, max_length):
    prompt = build_prompt(
        collate_utterances([context])[:, 1],
        collate_utterances(history),
        collate_utterances(persona),
        SPECIAL_IDS,
        max_length,
    )
    return prompt.tokens[0].tolist(), prompt.segment_ids[0].tolist(), prompt.truncated_count


def test_build_prompt_truncates_history_then_persona_then_context_when_too_long():
    example = ([[10, 11], [12]], [[], [20, 21], [22], [23]], [30, 31])
    expected_by_max_length = {
        15: ([0, 10, 11, 12, 4, 3, 20, 21, 4, 22, 3, 23, 4, 30, 31], [0] * 4 + [1] * 8 + [2] * 3, 0),
        13: ([0, 10, 11, 12, 4, 22, 3, 23, 4, 30, 31], [0] * 4 + [1] * 4 + [2] * 3, 1),
        6: ([0, 10, 11, 4, 30, 31], [0, 0, 0, 2, 2, 2], 1),
        3: ([0, 4, 31], [0, 2, 2], 1),
    }
    for max_length, expected in expected_by_max_length.items():
        assert build_single_prompt(*example, max_length) == expected


@given(st.lists(UTTERANCE, max_size=3), st.lists(UTTERANCE, max_size=4), UTTERANCE, st.integers(3, 40))
def test_build_prompt_counts_truncation_only_when_max_length_is_exceeded(
    persona, history, context, max_length
):
    tokens, _, truncated_count = build_single_prompt(persona, history, context, max_length)
    all_tokens, _, _ = build_single_prompt(persona, history, context, 999)
    assert len(tokens) <= max_length
    assert truncated_count == (tokens != all_tokens) == (len(all_tokens) > max_length)
