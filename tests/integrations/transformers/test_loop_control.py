"""The loop penalty in the searches of transformers."""

import numpy as np
import pytest
import torch

from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers import RepeatControlLogitsProcessor, generate
from divgen_fairseq.integrations.transformers.expectation import infer_expectation
from divgen_fairseq.integrations.transformers.vocabulary import get_vocabulary
from divgen_fairseq.metrics import detect_loops
from tests.support.tiny_transformers import build_gpt2, build_t5, build_whisper, build_word_tokenizer

SEARCHES = [
    {},
    {"num_beams": 3},
    {"do_sample": True, "top_k": 1},
    {"do_sample": True, "top_p": 0.3, "temperature": 0.2, "num_return_sequences": 2},
]
PROMPTS = {
    "input_ids": torch.tensor([[7, 7, 1], [0, 2, 3]]),
    "attention_mask": torch.tensor([[0, 0, 1], [1, 1, 1]]),
}


def count_loops(tokenizer, sequences):
    texts = tokenizer.batch_decode(sequences, skip_special_tokens=True)
    return sum(bool(detect_loops([text])) for text in texts)


def generate_with_seed(function, *arguments, **options):
    torch.manual_seed(0)
    return function(*arguments, **options)


@pytest.mark.parametrize("scheme", ["byte-level", "wordpiece"])
@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_generate_ends_loops_of_decoder_only_model(scheme, search):
    model, tokenizer = build_gpt2(scheme)
    options = {**PROMPTS, **search, "max_new_tokens": 8}
    expected = generate_with_seed(model.generate, **options)
    assert torch.equal(generate_with_seed(generate, model, tokenizer, **options, repeat_control=0), expected)
    sequences = generate_with_seed(generate, model, tokenizer, **options)
    assert count_loops(tokenizer, sequences[:, 3:]) == 0 < count_loops(tokenizer, expected[:, 3:])


@pytest.mark.parametrize("search", [*SEARCHES[:2], {"do_sample": True, "top_p": 0.9}], ids=str)
def test_generate_keeps_tokens_scores_and_logits_without_loop(search):
    model, tokenizer = build_gpt2()
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options = {**PROMPTS, **search, **outputs, "max_new_tokens": 2}
    expected = generate_with_seed(model.generate, **options)
    result = generate_with_seed(generate, model, tokenizer, **options)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(result[name], expected[name], rtol=0, atol=0)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_generate_output_is_independent_of_left_padding(beam_size):
    model, tokenizer = build_gpt2()
    options = {"num_beams": beam_size, "max_new_tokens": 10}
    expected = generate(model, tokenizer, torch.tensor([[1]]), **options)[0]
    assert generate(model, tokenizer, **PROMPTS, **options)[0, 2:].tolist() == expected.tolist()


def test_generate_allows_loop_that_prompt_contains():
    model, tokenizer = build_gpt2()
    options = {"max_new_tokens": 8, "sequence_bias": [[[1], 7.0]]}
    assert generate(model, tokenizer, torch.tensor([[1] * 8]), **options)[0].tolist() == [1] * 16
    assert generate(model, tokenizer, torch.tensor([[1]]), **options)[0].tolist() != [1] * 9


def test_generate_accepts_prompt_embeddings():
    model, tokenizer = build_gpt2()
    embeddings = model.get_input_embeddings()(torch.tensor([[1]]))
    sequences = generate(model, tokenizer, inputs_embeds=embeddings, max_new_tokens=8)
    assert (sequences.shape, count_loops(tokenizer, sequences)) == ((1, 8), 0)


@pytest.mark.parametrize(("name", "value"), [("prompt_lookup_num_tokens", 3), ("use_mtp", True)])
def test_generate_rejects_assisted_generation(name, value):
    with pytest.raises(InputError, match=f"Remove {name}"):
        generate(*build_gpt2(), **PROMPTS, **{name: value})


@pytest.mark.parametrize(
    ("seconds", "search"),
    [
        ([1, 1], {}),
        ([1, 1], {"num_beams": 2, "return_timestamps": True}),
        ([1, 3], {"return_timestamps": True, "condition_on_prev_tokens": True}),
        (
            [2, 1],
            {"return_timestamps": True, "num_beams": 2, "temperature": (0.0, 0.01), "logprob_threshold": 0},
        ),
    ],
    ids=["short", "timestamps", "long", "fallback"],
)
def test_generate_ends_loops_in_each_whisper_window(seconds, search):
    model, processor = build_whisper()
    audio = [np.random.default_rng(0).standard_normal(16000 * duration) for duration in seconds]
    padding = {"padding": "longest", "truncation": False, "return_attention_mask": True}
    inputs = processor(audio, sampling_rate=16000, return_tensors="pt", **padding)
    options = {**inputs, **search, "language": "en", "max_new_tokens": 8, "return_segments": True}
    expected = generate_with_seed(model.generate, **options)
    result = generate_with_seed(generate, model, processor, **options, repeat_control=0)
    assert torch.equal(result["sequences"], expected["sequences"])
    result = generate_with_seed(generate, model, processor, **options)
    windows, expected_windows = (
        [segment["tokens"] for segments in output["segments"] for segment in segments]
        for output in (result, expected)
    )
    assert len(windows) == sum(seconds)
    assert count_loops(processor, windows) == 0 < count_loops(processor, expected_windows)


def test_logits_processor_serves_several_whisper_calls():
    model, processor = build_whisper()
    options = {"input_features": torch.ones(1, 8, 100), "language": "en", "max_new_tokens": 8}
    processors = [RepeatControlLogitsProcessor(model, processor, num_beams=1)]
    expected = generate(model, processor, **options)
    for _ in range(2):
        assert torch.equal(model.generate(**options, logits_processor=processors), expected)


def test_get_vocabulary_gives_timestamps_one_id_and_no_text():
    text = get_vocabulary(build_whisper()[1].tokenizer, 14).token_text
    assert text.match_ids[10:].tolist() == [10, 11, 12, 12]
    assert text.lengths.tolist() == [6] * 6 + [0] * 8


def test_get_vocabulary_removes_wordpiece_markers():
    text = get_vocabulary(build_word_tokenizer(["[SEP]"], "wordpiece"), 8).token_text
    assert ["".join(map(chr, row)).rstrip() for row in text.characters[5:].tolist()] == [" house", "s", ""]


@pytest.mark.parametrize(
    ("name", "model_type", "text", "expected"),
    [
        ("t5-small", "t5", "translate: apple", "source"),
        ("t5-small", "t5", "summarize: translate apple", "loops"),
        ("t5-small", "t5", "apple", "loops"),
        ("me/t5-wmt16", "t5", "apple", "source"),
        ("opus-mt-en-de", "marian", "apple", "source"),
        ("mbart-xlsum", "mbart", "apple", "loops"),
        ("facebook/bart-large-cnn", "bart", "apple", "loops"),
    ],
)
def test_infer_expectation_selects_source_only_for_translation(name, model_type, text, expected):
    model, tokenizer = build_t5()
    model.config.name_or_path, model.config.model_type = name, model_type
    assert infer_expectation(model, tokenizer, [0, *tokenizer.encode(text)]) == expected


def test_generate_uses_inferred_expectation_unless_one_is_given():
    model, tokenizer = build_t5()
    for text, expectation, other in [("summarize", "loops", "source"), ("translate", "source", "loops")]:
        options = {**tokenizer(f"{text}: apple river", return_tensors="pt"), "max_new_tokens": 8}
        default, expected, other_result = (
            generate(model, tokenizer, **options, repeat_expectation=value).tolist()
            for value in (None, expectation, other)
        )
        assert default == expected != other_result


def test_logits_processor_rejects_beam_search_when_num_beams_is_one():
    model, tokenizer = build_gpt2()
    processors = [RepeatControlLogitsProcessor(model, tokenizer, num_beams=1)]
    with pytest.raises(InputError, match="that call's num_beams"):
        model.generate(**PROMPTS, num_beams=3, max_new_tokens=8, logits_processor=processors)
