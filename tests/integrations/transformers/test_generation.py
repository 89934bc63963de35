import math
import weakref

import pytest
import torch

from divgen_fairseq.decoding.incremental.base import BeamReorder
from divgen_fairseq.decoding.processors.context import BatchContext
from divgen_fairseq.decoding.processors.registry import build_processors
from divgen_fairseq.decoding.repeat_penalties import translation
from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers import RepeatControlLogitsProcessor, generate
from divgen_fairseq.integrations.transformers.lexicon import get_lexicon
from divgen_fairseq.integrations.transformers.sources import split_sources
from divgen_fairseq.integrations.transformers.vocabulary import get_vocabulary

SEARCHES = [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]


def count_repeats(sequences):
    rows = [[token for token in row if token > 1] for row in sequences.tolist()]
    return sum(len(row) - len(set(row)) for row in rows)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_generate_equals_model_generate_only_at_strength_zero(model, tokenizer, inputs, search):
    torch.manual_seed(0)
    expected = model.generate(**inputs, **search)
    torch.manual_seed(0)
    assert torch.equal(generate(model, tokenizer, **inputs, **search, repeat_control=0), expected)
    torch.manual_seed(0)
    sequences = generate(model, tokenizer, **inputs, **search, repeat_control=5)
    assert count_repeats(sequences) < 0.5 * count_repeats(expected)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_generate_output_is_independent_of_batch(model, tokenizer, inputs, beam_size):
    model.generation_config.num_beams = beam_size
    batch_rows = generate(model, tokenizer, **inputs)
    for batch_row, input_ids in zip(batch_rows, inputs.input_ids, strict=True):
        (row,) = generate(model, tokenizer, input_ids[input_ids > 0][None])
        assert row[row > 1].tolist() == batch_row[batch_row > 1].tolist()


@torch.no_grad()
def test_generate_beam_scores_equal_those_of_single_hypotheses(model, tokenizer, inputs, monkeypatch):
    # Activation and the length correction depend on the other hypotheses.
    monkeypatch.setattr(translation, "_MAX_INACTIVE_PENALTY", -1)
    monkeypatch.setattr(translation, "_FULL_CORRECTION_PENALTY", math.inf)
    options = {"num_beams": 3, "length_penalty": 0.0, "output_scores": True, "return_dict_in_generate": True}
    input_ids = inputs.input_ids[2:]
    result = generate(model, tokenizer, input_ids, **options, min_new_tokens=12, num_return_sequences=3)
    sources, vocabulary = split_sources(tokenizer, input_ids, None, True), get_vocabulary(tokenizer, 14)
    context = BatchContext(sources.tokens, vocabulary, get_lexicon(model, (1,), (0,)), [()], None, [(8, 9)])
    for tokens, score in zip(result.sequences, result.sequences_scores, strict=True):
        values = {"repeat_control": 1, "repeat_expectation": "source"}
        (processor,) = build_processors(values, context, per_model=False)
        log_probs = model(input_ids, decoder_input_ids=tokens[None]).logits.log_softmax(-1)
        expected_score = 0.0
        for end in range(1, 13):
            expected_score += processor(tokens[None, :end], log_probs[:, end - 1])[0, tokens[end]]
            processor.reorder_state(BeamReorder(torch.tensor([[0]]), None))
        assert float(score) == pytest.approx(float(expected_score), abs=1e-3)


def test_generate_keeps_logits_processors_of_caller(model, tokenizer, inputs, transformers):
    processors = [transformers.SequenceBiasLogitsProcessor([[[4], 1000.0]])]
    sequences = generate(model, tokenizer, **inputs, logits_processor=processors, max_new_tokens=2)
    assert (sequences.tolist(), len(processors)) == ([[0, 4, 4]] * 3, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat_control": -1}, "repeat_control must be at least 0"),
        ({"repeat_control": math.nan}, "but is nan"),
        ({"prefix": "a: "}, "input 0 does not begin with prefix='a: '"),
        ({"repeat_expectation": "all"}, "must be one of source, frequency, none, loops"),
        ({"input_ids": None, "repeat_expectation": "source"}, "Pass them as input_ids"),
    ],
)
def test_generate_rejects_invalid_argument(model, tokenizer, inputs, options, message):
    with pytest.raises(InputError, match=message):
        generate(model, tokenizer, **{**inputs, **options})


def test_logits_processor_rejects_other_beam_size_and_second_call(model, tokenizer, inputs):
    processors = [RepeatControlLogitsProcessor(model, tokenizer, inputs.input_ids, num_beams=2)]
    with pytest.raises(InputError, match="same input_ids and num_beams"):
        model.generate(**inputs, num_beams=4, logits_processor=processors)
    sequences = model.generate(**inputs, num_beams=2, logits_processor=processors)
    assert torch.equal(sequences, generate(model, tokenizer, **inputs, num_beams=2))
    with pytest.raises(InputError, match="new one for each call"):
        model.generate(**inputs, num_beams=2, logits_processor=processors)


@pytest.mark.parametrize(
    ("prefix", "infers_prefix", "expected_prefix"),
    [(None, True, (8, 9)), (None, False, ()), ("", True, ()), ("translate: ", False, (8, 9))],
)
def test_split_sources_separates_prefix_text_and_suffix(tokenizer, prefix, infers_prefix, expected_prefix):
    sources = split_sources(tokenizer, torch.tensor([[0, 8, 9, 3, 2, 1]]), prefix, infers_prefix)
    assert (sources.prefixes, sources.suffix) == ([expected_prefix], (1,))
    assert sources.tokens[sources.tokens > 0].tolist() == [8, 9, 3, 2][len(expected_prefix) :]


def test_get_vocabulary_finds_word_starts_in_byte_level_tokenizer(transformers):
    symbols = ["a", "Ġa", "<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = transformers.BartTokenizer({symbol: index for index, symbol in enumerate(symbols)}, [])
    assert get_vocabulary(tokenizer, 7).target_boundaries.can_start_word.tolist() == [False] + [True] * 6


def test_get_lexicon_is_cached_until_weights_change(model):
    lexicon = get_lexicon(model, (1,), (0,))
    assert get_lexicon(model, (1,), (0,)) is lexicon
    with torch.no_grad():
        model.shared.weight.add_(1)
    assert get_lexicon(model, (1,), (0,)) is not lexicon


def test_get_lexicon_does_not_keep_model_alive():
    model = torch.nn.Linear(1, 1)
    get_lexicon(model, (1,), (0,))
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_split_sources_accepts_special_token_in_prefix(tokenizer):
    sources = split_sources(tokenizer, torch.tensor([[1, 8, 9, 3, 1]]), "</s> translate: ", False)
    assert (sources.prefixes, sources.tokens[sources.tokens > 0].tolist()) == ([(1, 8, 9)], [3])


@pytest.mark.parametrize("model_type", ["marian", "fsmt"])
def test_generate_uses_loop_penalty_for_separate_vocabularies(tokenizer, inputs, transformers, model_type):
    options = {
        "marian": {"vocab_size": 12, "decoder_vocab_size": 6, "share_encoder_decoder_embeddings": False},
        "fsmt": {"src_vocab_size": 12, "tgt_vocab_size": 6},
    }[model_type]
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    options |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.AutoConfig.for_model(
        model_type, d_model=4, pad_token_id=0, decoder_start_token_id=1, **options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    expected = generate(model, tokenizer, **inputs, max_new_tokens=4, repeat_expectation="loops")
    assert torch.equal(generate(model, tokenizer, **inputs, max_new_tokens=4), expected)
    with pytest.raises(InputError, match="one vocabulary for both languages"):
        generate(model, tokenizer, **inputs, repeat_expectation="source")
