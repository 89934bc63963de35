import gzip
import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import Record
from divgen_fairseq.integrations.transformers.batching import EncodedInput, Output, iter_outputs
from divgen_fairseq.integrations.transformers.line_decoders import LineSettings, TextDecoder, read_audio
from divgen_fairseq.metrics import detect_loops
from tests.support.divgen import run_divgen, write_lines
from tests.support.tiny_transformers import build_gpt2, build_t5, build_whisper, get_transformers

BUILDERS = {"gpt2": build_gpt2, "t5": build_t5, "whisper": build_whisper}
LINES = ["river", "apple stone cloud green", "", "house apple"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, build in BUILDERS.items():
        for component in build():
            component.save_pretrained(directory / name)
    return directory


def run_generate(model_path, input_path, *flags, check=True):
    return run_divgen("generate", model_path, "--input", input_path, "--device cpu", *flags, check=check)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("beam_size", [1, 2])
def test_generate_equals_model_generate_line_by_line_when_off(models, tmp_path, name, beam_size):
    model, tokenizer = BUILDERS[name]()
    expected = []
    for line in LINES:
        input_ids = torch.tensor([tokenizer.encode(line or "river")])
        tokens = model.generate(input_ids, num_beams=beam_size, max_new_tokens=6)[0, -6:]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True).strip() if line else "")
    (path := tmp_path / "input.gz").write_bytes(gzip.compress("\r\n".join(LINES).encode("utf-16")))
    result = run_generate(models / name, path, f"--repeat-control 0 --max-new-tokens 6 --beam {beam_size}")
    assert result.stdout.splitlines() == expected


def test_generate_ends_loops_and_warns_of_truncation(models, tmp_path):
    arguments = (models / "gpt2", write_lines(tmp_path / "input", LINES), "--max-new-tokens 8")
    assert detect_loops(run_generate(*arguments, "--repeat-control 0").stdout.splitlines())
    result = run_generate(*arguments)
    assert not detect_loops(result.stdout.splitlines())
    assert "lines 1, 2, 4 reached the length limit" in result.stderr


def test_generate_stops_each_line_at_its_own_context_limit(models, tmp_path):
    path = write_lines(tmp_path / "input", [" ".join(["river"] * count) for count in (30, 1, 32, 1)])
    result = run_generate(models / "gpt2", path, "--max-new-tokens 5", check=False)
    assert [len(line.split()) for line in result.stdout.splitlines()] == [2, 5]
    assert result.stderr.endswith("input, line 3: has 32 tokens, but the model accepts 31. Split the line.\n")


def test_generate_sampling_depends_only_on_seed(models, tmp_path):
    flags = "--max-new-tokens 4 --sampling --sampling-topk 4 --sampling-topp 0.95 --temperature 3 --seed"
    path = write_lines(tmp_path / "input", LINES)
    first, second, third = (run_generate(models / "gpt2", path, flags, seed).stdout for seed in "112")
    assert first == second != third


def test_generate_keeps_line_breaks_only_in_json(tmp_path):
    model, tokenizer = build_gpt2()
    model.generation_config.update(suppress_tokens=None, sequence_bias=[[[6], 30.0], [[6, 1], 60.0]])
    for component in (model, tokenizer):
        component.save_pretrained(tmp_path / "model")
    path = write_lines(tmp_path / "input.jsonl", ["", json.dumps({"prompt": "apple"})])
    arguments = (tmp_path / "model", path, "--source-column prompt --max-new-tokens 4")
    expected = {"line": 2, "output": "\n river\n river", "truncated": True}
    assert json.loads(run_generate(*arguments, "--json").stdout) == expected
    result = run_generate(*arguments)
    assert result.stdout == "river  river\n" and "line 2 had line breaks" in result.stderr


@pytest.mark.parametrize(("no_chat_template", "expected"), [(False, [7, 3, 0, 7]), (True, [3, 0])])
def test_text_decoder_applies_prefix_and_chat_template(no_chat_template, expected):
    model, tokenizer = build_gpt2()
    tokenizer.chat_template = "</s>{{ messages[0].content }}{% if add_generation_prompt %}</s>{% endif %}"
    decoder = TextDecoder(model, tokenizer, LineSettings("cloud ", no_chat_template))
    assert decoder.encode_line("apple").data.tolist() == expected


def test_generate_applies_language_tags(tmp_path):
    transformers = get_transformers()
    symbols = ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b"]
    tokenizer = transformers.MBart50Tokenizer(vocab=[(symbol, -1.0) for symbol in symbols])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.MBartConfig(vocab_size=len(tokenizer), d_model=4, **sizes)
    model = transformers.MBartForConditionalGeneration(config).eval()
    model.generation_config.decoder_start_token_id = 2
    decoder = TextDecoder(
        model, tokenizer, LineSettings(source_lang="de_DE", target_lang="fr_XX", max_new_tokens=3)
    )
    encoded, steps = decoder.encode_line("a b"), []
    model.model.decoder.register_forward_pre_hook(
        lambda _, __, inputs: steps.append(int(inputs["input_ids"][0, -1])), with_kwargs=True
    )
    decoder.decode_batch([encoded])
    assert tokenizer.convert_ids_to_tokens([int(encoded.data[0]), steps[-2]]) == ["de_DE", "fr_XX"]
    with pytest.raises(InputError, match=r"--target-lang fr is not a language of the model.*ar_AR"):
        TextDecoder(model, tokenizer, LineSettings(target_lang="fr"))


def test_generate_transcribes_every_window_of_wav_files(models, tmp_path):
    paths = [tmp_path / f"{seconds}.wav" for seconds in (3, 1)]
    for path in paths:
        wavfile.write(path, 8000, np.ones((8000 * int(path.stem), 2), np.int16))
    result = run_generate(models / "whisper", write_lines(tmp_path / "input", paths), "--max-new-tokens 4")
    assert [len(line.split()) for line in result.stdout.splitlines()] == [3 * 3, 4]
    assert "lines 1, 2 reached the length limit" in result.stderr


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 192), (np.int16, 2**14), (np.float32, 0.5)])
def test_read_audio_scales_and_resamples(tmp_path, dtype, value):
    wavfile.write(tmp_path / "a.wav", 8000, np.full(100, value, dtype))
    audio = read_audio(str(tmp_path / "a.wav"), 16000)
    assert (len(audio), audio[100]) == (200, pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize(
    ("name", "line", "flags", "message"),
    [
        ("missing/model", "apple", "", "cannot load"),
        ("t5/config.json", "apple", "", "is a file"),
        ("t5", "apple " * 12, "", "line 1: has 13 tokens, but the limit is 12"),
        ("t5", "apple", "--target-lang de", "the model has no language tags"),
        ("t5", "apple", "--temperature 2", "--temperature requires --sampling"),
        ("t5", "apple", "--repeat-control -1", "must be at least 0"),
        ("t5", "apple", "--source-column text", "needs a .csv"),
        ("t5", "apple", "--device abacus", "--device abacus is not available"),
        ("t5", "apple", "--device meta", "--device meta is not available"),
        ("t5", "apple", "--prefix \udcff", "not valid Unicode"),
        ("whisper", "missing.wav", "", "line 1: missing.wav: No such file"),
        ("whisper", __file__, "", "is not a WAV file"),
        ("whisper", "a.wav", "--source-lang xx", "not a language of the model"),
        ("whisper", "a.wav", "--prefix a", "--prefix does not apply"),
    ],
)
def test_generate_rejects_invalid_input_in_one_line(models, tmp_path, name, line, flags, message):
    result = run_generate(models / name, write_lines(tmp_path / "input", [line]), flags, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_generate_names_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = run_generate("t5", write_lines(tmp_path / "input", LINES), check=False)
    assert "divgen-fairseq[transformers]" in result.stderr


def test_generate_rejects_model_without_tokenizer(tmp_path):
    build_gpt2()[0].save_pretrained(tmp_path)
    result = run_generate(tmp_path, write_lines(tmp_path / "input", LINES), check=False)
    assert "has no tokenizer files" in result.stderr


def test_generate_never_runs_code_of_model(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    write_lines(tmp_path / "config.json", [json.dumps(config)])
    write_lines(tmp_path / "custom.py", [f"open({str(tmp_path / 'marker')!r}, 'w')"])
    result = run_generate(tmp_path, write_lines(tmp_path / "input", LINES), check=False)
    assert "requires its own code" in result.stderr and not (tmp_path / "marker").exists()


class UppercaseDecoder:
    """Groups lines by their first character."""

    def __init__(self):
        self.batches = []

    def encode_line(self, line):
        return EncodedInput((line[0],), len(line), line)

    def decode_batch(self, inputs):
        self.batches.append(inputs)
        return [Output(encoded.data.upper(), False) for encoded in inputs]


@given(st.lists(st.text("ab", max_size=4)), st.integers(1, 4), st.integers(1, 9))
def test_iter_outputs_streams_sorted_batches_in_input_order(lines, batch_size, buffer_size):
    decoder, records = UppercaseDecoder(), iter([Record(*pair) for pair in enumerate(lines, 1)])
    outputs = []
    for line_number, output in iter_outputs(decoder, records, "input", batch_size, buffer_size):
        assert len(lines) - records.__length_hint__() < line_number + buffer_size
        outputs.append((line_number, output.text))
    assert outputs == list(enumerate(map(str.upper, lines), 1))
    for batch in decoder.batches:
        groups, lengths, _ = zip(*batch, strict=True)
        assert len(batch) <= batch_size and len(set(groups)) == 1 and lengths == tuple(sorted(lengths)[::-1])


@pytest.mark.parametrize(
    ("start", "end", "replacement", "message"),
    [
        (100, 244, b"", "shorter than its header"),
        (22, 24, bytes(2), "not a WAV"),
        (24, 32, bytes(8), "rate of 0"),
    ],
    ids=["truncated", "channel_count", "sampling_rate"],
)
def test_read_audio_rejects_corrupt_file(tmp_path, start, end, replacement, message):
    wavfile.write(path := tmp_path / "a.wav", 8000, np.ones(100, np.int16))
    data = path.read_bytes()
    path.write_bytes(data[:start] + replacement + data[end:])
    with pytest.raises(InputError, match=message):
        read_audio(str(path), 16000)


def decode_lines(decoder, batch_size):
    records = enumerate([*LINES, "cloud"])
    return [output for _, output in iter_outputs(decoder, records, "input", batch_size, 8)]


@pytest.mark.parametrize("condition", ["no_position_ids", "rwkv", "min_length", "pad_without_embedding"])
def test_text_decoder_output_is_independent_of_batch_size(condition):
    model, tokenizer = build_gpt2()
    transformers = get_transformers()
    if condition == "no_position_ids":
        sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
        config = transformers.BartConfig(vocab_size=8, init_std=0.5, eos_token_id=7, **sizes)
        model = transformers.BartForCausalLM(config).eval()
    elif condition == "rwkv":
        config = transformers.RwkvConfig(vocab_size=8, hidden_size=16, num_hidden_layers=2, eos_token_id=7)
        model = transformers.RwkvForCausalLM(config).eval()
    elif condition == "min_length":
        model.generation_config.update(min_length=5, suppress_tokens=None, sequence_bias=[[[7], 30.0]])
    else:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
    decoder = TextDecoder(model, tokenizer, LineSettings(max_new_tokens=6))
    assert decode_lines(decoder, 4) == decode_lines(decoder, 1)


@pytest.mark.parametrize("strength", [0, 1])
def test_text_decoder_ends_output_at_stop_string(strength):
    model, tokenizer = build_gpt2()
    sequence_bias = [[[1, 2], 30.0], [[0, 3], 30.0], [[3, 4], 30.0], [[4, 5], 30.0], [[5, 1], 30.0]]
    model.generation_config.update(stop_strings=["stone"], pad_token_id=6, sequence_bias=sequence_bias)
    decoder = TextDecoder(
        model, tokenizer, LineSettings(max_new_tokens=3, options={"repeat_control": strength})
    )
    assert decode_lines(decoder, 4)[::3] == [(" stone", False), (" cloud green house", True)]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("generation_config.json", '{"num_beams": 4,', "not a valid JSON file"),
        ("generation_config.json", '{"penalty_alpha": 0.6, "top_k": 4}', "needs remote code"),
        ("chat_template.jinja", "{{ raise_exception('no system message') }}", "failed (no system message)"),
    ],
)
def test_generate_rejects_unusable_model_file(models, tmp_path, file_name, content, message):
    model_path = shutil.copytree(models / "gpt2", tmp_path / "model")
    write_lines(model_path / file_name, [content])
    result = run_generate(model_path, write_lines(tmp_path / "input", LINES), check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_text_decoder_rejects_token_without_embedding():
    model, tokenizer = build_gpt2()
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(InputError, match="no embedding for the token <new>"):
        TextDecoder(model, tokenizer, LineSettings()).encode_line("apple <new>")


def test_text_decoder_limits_output_to_decoder_positions():
    model, tokenizer = build_t5()
    model.config.max_decoder_position_embeddings = 4
    model.generation_config.suppress_tokens = [0, 1, 2, 11]
    output = decode_lines(TextDecoder(model, tokenizer, LineSettings()), 4)[0]
    assert (len(output.text.split()), output.is_truncated) == (3, True)
