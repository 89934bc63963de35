import math
from itertools import chain

import pytest
import torch
from fairseq import utils
from fairseq.models import FairseqLanguageModel
from fairseq.models.lstm import LSTMDecoder

from divgen_fairseq.adapters.generation.inference_model import build_inference_model
from divgen_fairseq.adapters.models.inference_transformer import InferenceTransformer
from divgen_fairseq.decoding.processors.repeat_control import RepeatControl
from divgen_fairseq.errors import InputError
from divgen_fairseq.losses import rrm_term
from tests.support.gpu import needs_gpu

FAST_PATH_ARCHITECTURES = ["transformer", "pre-norm", "rrm", "joint"]
OTHER_ARCHITECTURES = ["lstm", "convolution", "adaptive"]
RULES = [{"repeat_control": 2}, {"repeat_suppressor": 1}, {"mmi_lambda": 0.5, "mmi_steps": 3}]
ALL_RULES = {name: value for rule in RULES for name, value in rule.items()}


def list_tokens(results):
    return [[hypothesis["tokens"].tolist() for hypothesis in hypotheses] for hypotheses in results]


def assert_same_results(results, expected):
    assert list_tokens(results) == list_tokens(expected)
    for actual, reference in zip(chain(*results), chain(*expected), strict=True):
        assert float(actual["score"]) == pytest.approx(float(reference["score"]), abs=1e-4)
        assert torch.allclose(actual["positional_scores"], reference["positional_scores"], atol=1e-4)


def iter_hypotheses(decoding, results):
    for source, hypotheses in zip(decoding.sample["net_input"]["src_tokens"], results, strict=True):
        for hypothesis in hypotheses:
            yield source, hypothesis["tokens"], hypothesis


@pytest.mark.parametrize("architecture", FAST_PATH_ARCHITECTURES + OTHER_ARCHITECTURES)
@pytest.mark.parametrize("beam", [1, 4])
def test_generator_matches_fairseq_for_each_architecture(decoding, architecture, beam):
    expected = decoding.decode(architecture, use_plugin=False, beam=beam)
    assert (
        len({max(map(len, row)) for row in list_tokens(expected)}) > 1
    )  # sentences finish at different steps
    assert isinstance(build_inference_model(decoding.get_model(architecture)), InferenceTransformer) == (
        architecture in FAST_PATH_ARCHITECTURES
    )
    assert_same_results(decoding.decode(architecture, beam=beam), expected)


@pytest.mark.parametrize("architecture", ["transformer", "joint", "lstm"])
@pytest.mark.parametrize(
    "flags",
    [
        {"lenpen": 1.7, "temperature": 2.0},
        {"unnormalized": True, "unkpen": -6.0},
        {"min_len": 30, "max_len_b": 34},
        {"max_len_a": 0.3, "max_len_b": 1},
        {"no_repeat_ngram_size": 2},
        {"diverse_beam_groups": 3},
        {"diversity_rate": 0.7},
        {"match_source_len": True},
    ],
    ids=str,
)
def test_generator_matches_fairseq_under_search_options(decoding, architecture, flags):
    sample_without_ids = {
        "net_input": decoding.sample["net_input"]
    }  # fairseq's diverse beam search uses them as batch indices
    expected = decoding.decode(architecture, use_plugin=False, sample=sample_without_ids, **flags)
    assert list_tokens(expected) != list_tokens(decoding.decode(architecture))
    assert_same_results(decoding.decode(architecture, **flags), expected)


def test_generator_matches_fairseq_for_mixed_ensemble(decoding):
    architectures = ("transformer", "lstm", "joint")
    assert_same_results(
        decoding.decode(*architectures, temperature=0.7),
        decoding.decode(*architectures, temperature=0.7, use_plugin=False),
    )


def test_processors_apply_to_convolutional_model_with_fixed_beam_size(decoding):
    model = decoding.copy_model("convolution")
    model.make_generation_fast_(beamable_mm_beam_size=3)
    assert_same_results(decoding.decode(model, **ALL_RULES), decoding.decode("convolution", **ALL_RULES))


def test_generator_fuses_language_model_with_and_without_processors(decoding):
    language_model = FairseqLanguageModel(
        LSTMDecoder(decoding.task.tgt_dict, 8, 8, 8, attention=False, encoder_output_units=0)
    )
    fusion = {"generator_kwargs": {"lm_model": language_model, "lm_weight": 9.0}}
    assert_same_results(
        decoding.decode("joint", **fusion), decoding.decode("joint", use_plugin=False, **fusion)
    )
    combined_tokens = list_tokens(decoding.decode("joint", **fusion, **ALL_RULES))
    assert (
        list_tokens(decoding.decode("joint", **fusion))
        != combined_tokens
        != list_tokens(decoding.decode("joint", **ALL_RULES))
    )


def test_generator_matches_fairseq_when_prefix_contains_eos(decoding):
    prefixes = decoding.sample["target"][:, :4]
    results = decoding.decode("transformer", prefix_tokens=prefixes)
    expected = decoding.decode("transformer", prefix_tokens=prefixes, use_plugin=False)
    assert (prefixes == 2).any()
    assert_same_results(results, expected)


@pytest.mark.parametrize("rules", [{}, ALL_RULES], ids=["without rules", "with rules"])
def test_diverse_beam_search_is_independent_of_sample_ids(decoding, rules):
    shifted_sample = {**decoding.sample, "id": decoding.sample["id"] + 1000}
    assert_same_results(
        decoding.decode("transformer", sample=shifted_sample, diverse_beam_groups=3, **rules),
        decoding.decode("transformer", diverse_beam_groups=3, **rules),
    )


@pytest.mark.parametrize("architecture", ["transformer", "joint", "lstm"])
def test_processors_are_independent_of_batch_size(decoding, architecture):
    batch_results = decoding.decode(architecture, **ALL_RULES)
    for index in (0, 9, 20):
        source = decoding.sample["net_input"]["src_tokens"][index]
        source = source[source != 1][None]
        single_sample = {"net_input": {"src_tokens": source, "src_lengths": torch.tensor([source.size(1)])}}
        assert_same_results(
            decoding.decode(architecture, sample=single_sample, **ALL_RULES), batch_results[index : index + 1]
        )


@pytest.mark.parametrize("flags", [{"beam": 1}, {}, {"sampling": True, "sampling_topk": 5}], ids=str)
@pytest.mark.parametrize("architectures", [("joint",), ("transformer", "lstm")], ids=str)
def test_suppressor_and_anti_lm_match_reference_equations(decoding, architectures, flags):
    results = decoding.decode(*architectures, repeat_suppressor=1, mmi_lambda=0.5, mmi_steps=3, **flags)
    for source, tokens, hypothesis in iter_hypotheses(decoding, results):
        probabilities = []
        for architecture in architectures:
            logits = decoding.compute_logits(architecture, source, tokens)
            one_hot = torch.nn.functional.one_hot(tokens, logits.size(1))
            logits = torch.where(logits > 0, logits / (1 + one_hot.cumsum(0) - one_hot), logits)
            logits[:3] -= 0.5 * decoding.compute_logits(architecture, torch.tensor([2]), tokens)[:3]
            probabilities.append(logits.softmax(-1)[range(len(tokens)), tokens])
        assert torch.allclose(
            hypothesis["positional_scores"], torch.stack(probabilities).mean(0).log(), atol=1e-4
        )


@pytest.mark.parametrize("architecture", ["rrm", "joint"])
@pytest.mark.parametrize("flags", [{}, {"diversity_rate": 0.0}], ids=["plugin search", "fairseq search"])
def test_rrm_rescoring_subtracts_training_term_and_sorts_hypotheses(decoding, architecture, flags):
    model, results = (
        decoding.get_model(architecture),
        decoding.decode(architecture, rrm_rescore=30, lenpen=1.5, **flags),
    )
    for source, tokens, hypothesis in iter_hypotheses(decoding, results):
        log_probability = (
            decoding.compute_logits(architecture, source, tokens)
            .log_softmax(-1)[range(len(tokens)), tokens]
            .sum()
        )
        with torch.no_grad():
            states = model(source[None], None, tokens.roll(1)[None], features_only=True)[0]
            term = rrm_term(
                states, model.rrm_head, model.source_embedding_weight, source[None], tokens[None], pad=1
            )
        assert float(hypothesis["score"]) == pytest.approx(
            float(log_probability - 30 * term) / len(tokens) ** 1.5, abs=1e-3
        )
    scores = [[float(hypothesis["score"]) for hypothesis in hypotheses] for hypotheses in results]
    assert scores == [sorted(row, reverse=True) for row in scores]
    assert list_tokens(results) != list_tokens(decoding.decode(architecture, lenpen=1.5))


@pytest.mark.parametrize("rule", [*RULES, {**ALL_RULES, "no_repeat_ngram_size": 2}], ids=str)
def test_processors_give_same_results_in_both_searches(decoding, monkeypatch, rule):
    # fairseq's search rescores the entire toy vocabulary, whose distributions are flat.
    monkeypatch.setattr(RepeatControl, "extra_candidate_count", 100)
    plugin_results = decoding.decode("transformer", beam=2, **rule)
    fairseq_results = decoding.decode("transformer", beam=2, print_alignment="hard", **rule)
    assert list_tokens(plugin_results) != list_tokens(decoding.decode("transformer", beam=2))
    assert_same_results(fairseq_results, plugin_results)
    assert all(len(best["alignment"]) == len(best["tokens"]) - 1 for best, *_ in fairseq_results)


@pytest.mark.parametrize("architecture", ["transformer", "joint", "lstm"])
@pytest.mark.parametrize("flags", [{}, {"diversity_rate": 0.0}], ids=["plugin search", "fairseq search"])
def test_generator_scores_are_close_to_fp32_in_bf16(decoding, architecture, flags):
    fp32_scores, bf16_scores = (
        torch.stack(
            [
                row[0]["score"]
                for row in decoding.decode(architecture, compute_dtype=dtype, **ALL_RULES, **flags)
            ]
        )
        for dtype in ("fp32", "bf16")
    )
    assert 0 < (fp32_scores - bf16_scores).abs().median() < 0.03


@pytest.mark.parametrize("architecture", ["transformer", "joint"])
def test_generator_scores_are_close_to_fp32_for_fp16_model(decoding, architecture):
    fp32_scores, fp16_scores = (
        torch.stack([row[0]["score"] for row in decoding.decode(model, **ALL_RULES)])
        for model in (architecture, decoding.copy_model(architecture).half())
    )
    assert 0 < (fp32_scores - fp16_scores).abs().median() < 0.01


def test_generator_uses_current_weights_when_model_is_trainable(decoding):
    model = decoding.copy_model("transformer")
    generator = decoding.build_generator([model], repeat_control=1)
    initial_results = generator.generate([model], decoding.sample)
    model.decoder.output_projection.weight.data.neg_()
    updated_results = generator.generate([model], decoding.sample)
    assert list_tokens(updated_results) != list_tokens(initial_results)
    assert_same_results(updated_results, decoding.decode(model, repeat_control=1))


def test_generator_applies_retained_dropout(decoding):
    model = decoding.copy_model("transformer")
    attention = model.decoder.layers[0].self_attn.dropout_module
    attention.p, attention.apply_during_inference = 0.9, True
    assert list_tokens(decoding.decode(model)) != list_tokens(decoding.decode(model))


@pytest.mark.parametrize(
    ("architecture", "flags", "message"),
    [
        ("transformer", {"rrm_rescore": 1}, "--rrm-rescore"),
        ("adaptive", {"repeat_suppressor": 1}, "--repeat-suppressor"),
        ("lstm", {"repeat_control": -1}, "--repeat-control"),
        ("lstm", {"mmi_lambda": math.nan}, "--mmi-lambda"),
        ("lstm", {"mmi_steps": 2}, "--mmi-lambda"),
        ("lstm", {"repeat_control": 1, "score_reference": True}, "--score-reference"),
        ("lstm", {"sampling_topk": 3}, "--sampling"),
        ("lstm", {"beam": 0}, "--beam"),
        ("lstm", {"min_len": 99}, "--min-len"),
        ("lstm", {"lenpen": math.nan}, "--lenpen"),
        ("lstm", {"lenpen": 1000.0}, "--lenpen"),
        ("lstm", {"unkpen": math.nan}, "--unkpen"),
        ("lstm", {"diverse_beam_groups": 2}, "--diverse-beam-groups"),
        ("lstm", {"constraints": "ordered"}, "--constraints"),
        ("lstm", {"print_step": True}, "--print-step"),
    ],
)
def test_generator_rejects_invalid_options(decoding, architecture, flags, message):
    with pytest.raises(InputError, match=message):
        decoding.decode(architecture, **flags)


@pytest.mark.parametrize("flags", [{}, {"repeat_control": 1}, {"sampling": True}], ids=str)
def test_generator_raises_input_error_for_diverged_model(decoding, flags):
    model = decoding.copy_model("transformer")
    model.decoder.layers[0].fc1.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="finite"):
        decoding.decode(model, **flags)


@needs_gpu
@pytest.mark.parametrize("architecture", FAST_PATH_ARCHITECTURES + OTHER_ARCHITECTURES)
@pytest.mark.parametrize(
    "flags",
    [
        {"beam": 1},
        {"beam": 4, "min_len": 30, "max_len_b": 70, "lenpen": 1.7},
        {"no_repeat_ngram_size": 2},
        {"repeat_control": 2, "mmi_lambda": 0.5},
        {"diverse_beam_groups": 3, "repeat_control": 2},
    ],
    ids=str,
)
def test_generator_matches_cpu_on_gpu(decoding, monkeypatch, architecture, flags):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results = decoding.decode(
        decoding.copy_model(architecture).cuda(), sample=utils.move_to_cuda(decoding.sample), **flags
    )
    assert_same_results(utils.move_to_cpu(results), decoding.decode(architecture, **flags))
