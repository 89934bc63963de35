import shutil

import pytest
import torch
from fairseq.models import BaseFairseqModel

from divgen_fairseq.errors import InputError
from tests.support import models
from tests.support.commands import PLUGIN


def load_model(checkpoint, data, **options):
    return BaseFairseqModel.from_pretrained(str(checkpoint.parent), checkpoint.name, str(data), **options)


def generate_scores(model, sentences, **options):
    results = model.generate([model.encode(sentence) for sentence in sentences], max_len_b=12, **options)
    return [float(hypotheses[0]["score"]) for hypotheses in results]


@pytest.fixture(scope="module")
def sentences(toy_text):
    return (toy_text / "test.src").read_text().splitlines()


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_control": 1, "min_len": 11},  # long enough to repeat
        {"repeat_control": 1, "repeat_expectation": "none"},
        {"repeat_suppressor": 1},
        {"mmi_lambda": 0.5, "mmi_steps": 2},
        {"lenpen_offset": 5},
        {"rrm_search_topk": 3, "temperature": 0.7},
        {"beam": 1},
    ],
    ids=str,
)
def test_options_match_command_line_at_load_and_per_call(
    commands, joined_data, stock_checkpoint, sentences, options
):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    result = commands.generate(joined_data, stock_checkpoint, "--task divgen_translation --beam 5", flags)
    rows = [line[2:].split("\t") for line in result.stdout.splitlines() if line.startswith("H-")]
    scores = [float(row[1]) * 0.6931472 for row in sorted(rows, key=lambda row: int(row[0]))]
    expected = pytest.approx(scores, abs=1e-4)

    configured_model = load_model(stock_checkpoint, joined_data, task="divgen_translation", **options)
    assert generate_scores(configured_model, sentences) == expected
    assert configured_model.translate(sentences, max_len_b=12) == result.get_column("H")
    default_model = load_model(stock_checkpoint, joined_data)
    assert generate_scores(default_model, sentences, **options) == expected
    assert generate_scores(default_model, sentences) != expected  # a call's options do not persist


def test_call_option_overrides_load_option(joined_data, stock_checkpoint, sentences):
    model = load_model(stock_checkpoint, joined_data, repeat_control=1, nbest=2)
    expected = generate_scores(load_model(stock_checkpoint, joined_data), sentences)
    assert generate_scores(model, sentences, repeat_control=0) == pytest.approx(expected, abs=1e-4)
    assert len(model.generate(model.encode(sentences[0]), max_len_b=12)) == 2


def test_load_option_applies_when_user_dir_loads_plugin(commands, joined_data, stock_checkpoint, tmp_path):
    for path in (stock_checkpoint, *joined_data.glob("dict.*")):
        shutil.copy(path, tmp_path)
    code = """
import sys
from fairseq.models import BaseFairseqModel
options = {"user_dir": sys.argv[2], "mmi_lambda": 1}
model = BaseFairseqModel.from_pretrained(sys.argv[1], "checkpoint_last.pt", **options)
print(float(model.generate(model.encode("s1 s2"), max_len_b=12)[0]["score"]))
"""
    score = float(commands.python(code, tmp_path, PLUGIN).stdout.split()[-1])
    expected = generate_scores(load_model(stock_checkpoint, joined_data), ["s1 s2"], mmi_lambda=1)
    assert [score] == pytest.approx(expected, abs=1e-4)


def test_model_options_apply_per_call_and_validation_rules_do_not(commands, joined_data, tmp_path, sentences):
    commands.train(joined_data, tmp_path, models.LSTM, "--task divgen_translation --repeat-control 2")
    model = load_model(tmp_path / "checkpoint_last.pt", joined_data, dropout=0.5, decoder_dropout_out=0.5)
    expected = generate_scores(model, sentences, repeat_control=0)
    assert generate_scores(model, sentences, retain_dropout=True) != expected
    assert generate_scores(model, sentences) == expected
    hypothesis = model.generate(model.encode("s1 s2"), max_len_b=4, print_alignment=True)[0]
    assert len(hypothesis["alignment"]) == len(hypothesis["tokens"]) - 1


def test_lm_path_adds_weighted_language_model_score(commands, joined_data, stock_checkpoint, tmp_path):
    data = shutil.copytree(joined_data, tmp_path / "data")
    shutil.copy(data / "dict.tgt.txt", data / "dict.txt")
    for path in list(data.glob("*.src-tgt.tgt.*")):
        shutil.copy(path, data / path.name.replace(".src-tgt.tgt", ""))
    sizes = "--decoder-layers 1 --decoder-embed-dim 8 --decoder-out-embed-dim 8 --decoder-hidden-size 8"
    commands.train(data, tmp_path, "--task language_modeling --arch lstm_lm --tokens-per-sample 8", sizes)
    path = tmp_path / "checkpoint_last.pt"
    model, language_model = load_model(stock_checkpoint, data), load_model(path, data).models[0]
    source = model.encode("s1 s2")
    hypothesis = model.generate(source, max_len_b=6, lm_path=str(path), lm_weight=0.5)[0]
    tokens = hypothesis["tokens"][None]
    unfused_hypothesis = model.generate(source, max_len_b=6, inference_step_args={"prefix_tokens": tokens})[0]
    with torch.no_grad():
        lm_scores = language_model(tokens.roll(1))[0].log_softmax(-1).gather(2, tokens[..., None]).flatten()
    assert torch.allclose(
        hypothesis["positional_scores"], unfused_hypothesis["positional_scores"] + 0.5 * lm_scores, atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat_controll": 1}, "use repeat_control"),
        ({"repeat_control": -1}, "--repeat-control must be at least 0"),
        ({"repeat_control": "high"}, "repeat_control='high'"),
        ({"repeat_dialogue": 1}, "divgen_dialogue"),
        ({"prefix_size": 2}, "prefix_tokens"),
    ],
)
def test_translate_rejects_invalid_option(joined_data, stock_checkpoint, options, message):
    with pytest.raises(InputError, match=message):
        load_model(stock_checkpoint, joined_data).translate("s1", **options)


def test_dialogue_options_match_interactive_at_load_and_per_call(commands, persona_data, tmp_path):
    data, checkpoint = persona_data("gpt2"), tmp_path / "checkpoint_last.pt"
    task = "--task divgen_dialogue"
    commands.train(data, tmp_path, task, "--arch transfertransfo --distractors 0 --disable-validation")
    flags = "--cpu --max-len-b 12 --persona 'i like dogs.|i ski.' --no-repeat-words reply --path"
    result = commands.run("interactive", data, task, flags, checkpoint, stdin="hello\n")
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("H-"))
    expected = pytest.approx([float(line.split("\t")[1]) * 0.6931472], abs=1e-5)
    options = {"persona": "i like dogs.|i ski.", "no_repeat_words": "reply"}
    assert generate_scores(load_model(checkpoint, data, **options), ["hello"]) == expected
    model = load_model(checkpoint, data)
    assert generate_scores(model, ["hello"], **options) == expected
    assert generate_scores(model, ["hello"], no_repeat_words="reply") != expected
