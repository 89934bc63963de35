"""The decoding flags under each stock task, through the real commands and `from_pretrained`."""

import functools
import re
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import options
from fairseq.models import BaseFairseqModel
from fairseq.models.bart import BARTModel
from fairseq.models.speech_to_text import S2TTransformerModel
from fairseq.sequence_generator import SequenceGenerator

from divgen_fairseq.adapters.command_config import parse_fairseq_config
from divgen_fairseq.adapters.generation.ensemble import InferenceEnsemble
from divgen_fairseq.adapters.tasks.formats import STOCK_TASKS
from divgen_fairseq.errors import InputError
from tests.support.commands import SCRIPTS
from tests.support.stock_tasks import train_task_model

TRANSLATION, MULTILINGUAL, MBART, SPEECH, LANGUAGE_MODEL = STOCK_TASKS
# The models loop if they may not stop.
LOOPING_OPTIONS = {"beam": 2, "min_len": 24, "max_len_b": 26}
LOOPING_FLAGS = "--cpu --beam 2 --min-len 24 --max-len-b 26 --required-batch-size-multiple 1"
# Stock fairseq, with only the attribute that the mBART task lacks.
STOCK_GENERATE = f"""
import runpy, sys
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask as Task
Task.args = property(lambda task: task.cfg)
runpy.run_path({str(SCRIPTS / "fairseq-generate")!r}, run_name="__main__")
assert "divgen_fairseq" not in sys.modules
"""


@pytest.fixture(scope="module")
def get_setup(commands, toy_text, joined_data, tmp_path_factory):
    return functools.cache(
        lambda name: train_task_model(commands, name, toy_text, joined_data, tmp_path_factory.mktemp(name))
    )


@pytest.fixture(scope="module")
def run_generate(commands, get_setup):
    @functools.cache
    def run(name, flags="", check=True):
        setup = get_setup(name)
        arguments = (setup.flags, setup.generate_flags, LOOPING_FLAGS, flags)
        return commands.generate(setup.data, setup.checkpoint, *arguments, check=check)

    return run


@pytest.fixture(scope="module")
def load_model(get_setup):
    def load(name, **keywords):
        setup = get_setup(name)
        model_class = {MBART: BARTModel, SPEECH: S2TTransformerModel}.get(name, BaseFairseqModel)
        paths = (str(setup.checkpoint.parent), setup.checkpoint.name, str(setup.data))
        return model_class.from_pretrained(*paths, **{**setup.keywords, **keywords}).eval()

    return load


@pytest.fixture(scope="module")
def decode_batch(get_setup, load_model):
    """Decodes the test inputs as one batch, and returns each one's n-best list."""
    get_model = functools.cache(load_model)

    def decode(name, lines=None, **values):
        hub = get_model(name)
        task, models = hub.task, [hub.model] if name == SPEECH else list(hub.models)
        tokens, lengths = task.get_interactive_tokens_and_lengths(lines or get_setup(name).inputs, str)
        dataset = task.build_dataset_for_inference(tokens, lengths)
        sample = dataset.collater([dataset[index] for index in range(len(dataset))])
        generator = task.build_generator(models, Namespace(**{**LOOPING_OPTIONS, **values}))
        results = task.inference_step(generator, models, sample)
        return [results[index] for index in sample["id"].argsort()]

    return decode


def count_repeated_ngrams(lines, order=4):
    ngram_lists = [
        list(zip(*(line.split()[start:] for start in range(order)), strict=False)) for line in lines
    ]
    return sum(len(ngrams) - len(set(ngrams)) for ngrams in ngram_lists)


def list_result_lines(result):
    return [line for line in result.stdout.splitlines() if line[:2] in ("S-", "T-", "H-", "D-", "P-")]


def list_best_tokens(results):
    return [hypotheses[0]["tokens"].tolist() for hypotheses in results]


def assert_same_results(results, expected_results):
    assert list_best_tokens(results) == list_best_tokens(expected_results)
    for hypotheses, expected in zip(results, expected_results, strict=True):
        torch.testing.assert_close(hypotheses[0]["score"], expected[0]["score"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", STOCK_TASKS)
def test_generate_equals_stock_fairseq_without_flags(commands, get_setup, run_generate, name):
    """Also shows that stock fairseq loads a checkpoint that was trained with `--user-dir`."""
    setup = get_setup(name)
    arguments = (setup.data, "--path", setup.checkpoint, setup.flags, setup.generate_flags, LOOPING_FLAGS)
    stock_result = commands.python(STOCK_GENERATE, *arguments, "--num-workers 0")
    assert len(stock_result.get_column("H")) == len(setup.inputs)
    assert list_result_lines(run_generate(name)) == list_result_lines(stock_result)


@pytest.mark.parametrize("name", STOCK_TASKS)
def test_repeat_control_removes_loops_in_all_interfaces(commands, get_setup, run_generate, load_model, name):
    setup, expected = get_setup(name), run_generate(name, "--repeat-control 1").get_column("H")
    assert count_repeated_ngrams(expected) < count_repeated_ngrams(run_generate(name).get_column("H")) / 2

    arguments = (setup.data, "--path", setup.checkpoint, setup.flags, LOOPING_FLAGS, "--repeat-control 1")
    batch_flags = "--buffer-size 16 --batch-size 16"
    result = commands.run("interactive", *arguments, batch_flags, stdin="\n".join(setup.inputs))
    assert result.get_column("H") == expected

    hub = load_model(name, repeat_control=1, **LOOPING_OPTIONS)
    if name == SPEECH:  # padding changes its encoder's output, so compare an input that has none
        index = max(range(len(expected)), key=lambda index: Path(setup.inputs[index]).stat().st_size)
        assert hub.predict(setup.inputs[index]) == expected[index]
    else:  # the commands remove only the target language's tag
        assert hub.translate(setup.inputs) == [re.sub(r" (\[src]|__src__)", "", line) for line in expected]


@pytest.mark.parametrize("name", STOCK_TASKS)
def test_plugin_search_equals_fairseq_search_with_rules_off(decode_batch, name):
    values = {"min_len": 1, "no_repeat_ngram_size": 2, "max_len_a": 0.5, "max_len_b": 5}
    assert_same_results(decode_batch(name, repeat_control=0, **values), decode_batch(name, **values))


@pytest.mark.parametrize("name", STOCK_TASKS)
def test_rules_give_same_results_in_both_searches(decode_batch, name):
    values = {"repeat_control": 0.01, "repeat_suppressor": 1, "min_len": 8, "max_len_b": 10}
    if name not in (SPEECH, LANGUAGE_MODEL):
        values |= {"mmi_lambda": 0.3, "mmi_steps": 3}
    results = decode_batch(name, **values)
    assert_same_results(decode_batch(name, diversity_rate=0, **values), results)
    assert list_best_tokens(results) != list_best_tokens(decode_batch(name, min_len=8, max_len_b=10))


@pytest.mark.parametrize(
    "values",
    [{}, {"repeat_expectation": "none", "diversity_rate": 0, "min_len": 1}],
    ids=["plugin", "fairseq"],
)
def test_repeat_control_is_independent_of_batch_for_prompts_of_unequal_length(decode_batch, values):
    prompts = ["t0", "t1 t1 t1 t2 t3", "t3 t0", "t5", "t2 t4 t1"]
    decode = functools.partial(decode_batch, LANGUAGE_MODEL, repeat_control=1, **values)
    assert_same_results(decode(prompts), [decode([prompt])[0] for prompt in prompts])


def test_rules_do_not_penalize_prompt_or_count_it_as_generated(decode_batch):
    prompt = " ".join(f"t{index}" for index in [0, 0, 0, *range(12)])
    decode = functools.partial(decode_batch, LANGUAGE_MODEL, [prompt], beam=1, min_len=16, max_len_b=16)
    hypothesis = decode(repeat_control=50, repeat_expectation="none", repeat_suppressor=5)[0][0]
    expected_scores = decode()[0][0]["positional_scores"][:16]  # of the prompt and one generated token
    torch.testing.assert_close(hypothesis["positional_scores"][:16], expected_scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("diversity_rate", [-1, 0], ids=["fast", "modules"])
@pytest.mark.parametrize(
    ("name", "query", "decoder_prompt"),
    [
        (TRANSLATION, "{}", "</s>"),
        (MULTILINGUAL, "__src__ {}", "</s> __tgt__"),
        (MBART, "<s> {} </s> [src]", "[tgt] <s>"),
    ],
)
def test_lexicon_queries_each_word_with_tags(
    load_model, monkeypatch, name, query, decoder_prompt, diversity_rate
):
    hub, calls, compute = load_model(name), [], InferenceEnsemble._compute_first_log_probs

    def record_call(*arguments):
        calls.append(compute(*arguments))
        return calls[-1]

    def encode(text):
        return torch.tensor([list(map(hub.src_dict.index, text.split()))])

    monkeypatch.setattr(InferenceEnsemble, "_compute_first_log_probs", record_call)
    hub.translate("s1", beam=1, repeat_control=1, max_len_b=3, diversity_rate=diversity_rate)
    source = encode(query.format("s1"))
    logits = hub.models[0](source, torch.tensor([source.size(1)]), encode(decoder_prompt))[0][:, -1]
    torch.testing.assert_close(
        torch.cat(calls)[:, : logits.size(1)], logits.log_softmax(-1), atol=1e-4, rtol=0
    )


def test_mmi_subtracts_logits_of_tagged_empty_source_after_tag(load_model):
    hub = load_model(MULTILINGUAL)
    hypothesis = hub.generate(hub.encode("s1 s2"), beam=1, mmi_lambda=0.5, mmi_steps=1, max_len_b=4)[0]
    prev_output_tokens = hub.binarize("__tgt__").flip(0)[None]
    logits, prior_logits = (
        hub.models[0](source[None], torch.tensor([len(source)]), prev_output_tokens)[0][0, -1]
        for source in (hub.binarize("__src__ s1 s2"), hub.binarize("__src__"))
    )
    expected = (logits - 0.5 * prior_logits).log_softmax(-1)[hypothesis["tokens"][1]]
    assert hypothesis["positional_scores"][1].item() == pytest.approx(expected.item(), abs=1e-4)


def test_decode_keeps_unknown_token_when_dictionary_lacks_a_tag(load_model):
    hub = load_model(MULTILINGUAL)
    hub.task.langs = [*hub.task.langs, "other"]  # as with --fixed-dictionary, to which fairseq adds no tags
    assert hub.decode(hub.binarize("__tgt__ t1 <unk> t2")) == "t1 <unk> t2"


def test_speech_predict_skips_language_tag(get_setup, load_model):
    path, keywords = get_setup(SPEECH).inputs[0], {"config_yaml": "tagged.yaml", "prefix_size": 1, "beam": 1}
    hub = load_model(SPEECH, repeat_control=50, repeat_expectation="none", min_len=9, max_len_b=9, **keywords)
    words = hub.predict(path, tgt_lang="tgt").split()
    assert words[0] == "<lang:tgt>" and len(set(words[1:])) == 8
    with pytest.raises(InputError, match="needs a target language tag"):
        hub.task.build_dataset_for_inference([path], [8])


def test_mbart_task_applies_search_options(load_model):
    hub = load_model(MBART)
    generator = hub.task.build_generator(list(hub.models), Namespace(sampling=True))
    assert type(generator) is SequenceGenerator and type(generator.search).__name__ == "Sampling"
    assert hub.tgt_dict[generator.eos] == "[tgt]"


def test_score_ignores_rules_given_at_loading(load_model):
    expected = load_model(LANGUAGE_MODEL).score("t1 t1 t1")["score"]
    assert load_model(LANGUAGE_MODEL, repeat_control=1).score("t1 t1 t1")["score"] == expected


def test_generate_rejects_mmi_for_speech(run_generate):
    run_generate(SPEECH, "--mmi-lambda 1", check=False).assert_fails_with("--mmi-lambda", "reads audio")


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        (LANGUAGE_MODEL, {"mmi_lambda": 1}, "reads a prompt"),
        (LANGUAGE_MODEL, {"rrm_rescore": 1}, "requires a trained RRM head"),
        (MULTILINGUAL, {"source_lang": None, "target_lang": None}, "Pass source_lang and target_lang"),
        (MBART, {"langs": "src,other"}, "--langs does not contain tgt"),
        (SPEECH, {"repeat_control": -1}, "--repeat-control must be at least 0"),
    ],
)
def test_from_pretrained_rejects_option_with_reason(load_model, name, keywords, message):
    with pytest.raises(InputError, match=message):
        load_model(name, **keywords).translate("t1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task translation_lev --repeat-control 1", "TranslationLevenshteinTask, which builds its own"),
        ("--task masked_lm --repeat-control 1", "MaskedLMTask, which has an unknown input format"),
        ("--repeat-dialogue 1", "--repeat-dialogue requires the dialogues of --task divgen_dialogue"),
        ("--repeat-control nan", "--repeat-control must be at least 0"),
    ],
)
def test_parser_rejects_flag_with_reason(flags, message):
    with pytest.raises(InputError, match=message):
        parse_fairseq_config(options.get_generation_parser(), ["data", *flags.split()], "tune")


def test_decoding_flags_are_unknown_without_user_dir(commands):
    result = commands.run("generate", "data --repeat-control 1", plugin=False, check=False)
    result.assert_fails_with("unrecognized arguments: --repeat-control")
