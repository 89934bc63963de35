import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from fairseq.models import BaseFairseqModel
from fairseq.ngram_repeat_block import NGramRepeatBlock

from divgen_fairseq.adapters.tasks.source_normalization import build_source_normalizer
from tests.support.commands import PLUGIN, TINY_TRANSFORMER
from tests.support.divgen import run_divgen


def has_repeated_ngram(line, size):
    ngrams = list(zip(*(line.split()[i:] for i in range(size)), strict=False))
    return len(set(ngrams)) < len(ngrams)


def test_ngram_blocking_removes_repeats_of_looping_model(commands, joined_data, stock_checkpoint):
    def generate_hypotheses(size):
        return commands.generate(
            joined_data, stock_checkpoint, "--min-len 9 --no-repeat-ngram-size", size
        ).get_column("H")

    assert any(has_repeated_ngram(line, 3) for line in generate_hypotheses(0))
    for size in (1, 3):
        hypotheses = generate_hypotheses(size)
        assert len(hypotheses) == 13
        assert not any(has_repeated_ngram(line, size) for line in hypotheses)
    assert any(has_repeated_ngram(line, 2) for line in hypotheses)  # size 3 allows shorter repeats


def test_ngram_blocking_allows_repeats_in_forced_prefix(commands, joined_data, stock_checkpoint):
    result = commands.generate(
        joined_data, stock_checkpoint, "--gen-subset train --prefix-size 2 --no-repeat-ngram-size 1"
    )
    prefixes = [line.split()[:2] for line in result.get_column("T")]
    assert any(first == second for first, second in prefixes)
    assert [line.split()[:2] for line in result.get_column("H")] == prefixes


def test_ngram_repeat_block_ignores_padded_end_of_buffer():
    buffer = torch.tensor([[2, 4, 5, 4, 1, 1]])  # at step 3, with its padded end
    scores = NGramRepeatBlock(2)(buffer, torch.zeros(1, 6), 1, 1, 3)
    assert scores.isneginf().nonzero().tolist() == [[0, 5]]


def test_generate_divides_sentences_among_shards(commands, joined_data, stock_checkpoint):
    def generate_lines(flags):
        result = commands.generate(joined_data, stock_checkpoint, "--batch-size 4", flags)
        return [line for line in result.stdout.splitlines() if line.startswith("H-")]

    shards = [generate_lines(f"--num-shards 2 --shard-id {shard_id}") for shard_id in (0, 1)]
    assert list(map(len, shards)) == [8, 5]
    assert sorted(shards[0] + shards[1]) == sorted(generate_lines(""))


def test_generate_writes_one_file_per_shard_even_if_empty(commands, joined_data, stock_checkpoint, tmp_path):
    for shard_id in (0, 1):
        flags = f"--num-shards 2 --shard-id {shard_id} --required-batch-size-multiple 1 --results-path"
        commands.generate(joined_data, stock_checkpoint, flags, tmp_path)
    hypothesis_counts = {path.name: path.read_text().count("\nH-") for path in tmp_path.iterdir()}
    assert hypothesis_counts == {"generate-test.shard0.txt": 13, "generate-test.shard1.txt": 0}


@pytest.mark.parametrize(
    ("command", "flags", "flag"),
    [
        ("generate", "--num-shards 2 --shard-id 2", "--shard-id"),
        ("generate", "--num-shards 0", "--num-shards"),
        ("interactive", "--num-shards 2", "--num-shards"),
    ],
)
def test_command_rejects_invalid_shards(commands, joined_data, stock_checkpoint, command, flags, flag):
    result = commands.run(command, joined_data, "--path", stock_checkpoint, flags, stdin="s1\n", check=False)
    result.assert_fails_with(flag)


@pytest.mark.parametrize("as_module", [False, True])
def test_interactive_reads_utf16_and_reports_number_of_long_line(
    commands, joined_data, stock_checkpoint, tmp_path, as_module
):
    lines = ["s1 s2", "s3\rs4", "s5", "s1 " * 100_000]
    (tmp_path / "in.txt").write_text("\r\n".join(lines), encoding="utf-16", newline="")
    flags = ("--cpu --beam 1 --max-len-b 3 --buffer-size 2 --input", tmp_path / "in.txt")
    model_flags = (joined_data, "--path", stock_checkpoint, "--user-dir", PLUGIN)
    if as_module:  # as `python -m` does
        code = "import runpy; runpy.run_module('fairseq_cli.interactive', None, '__main__', True)"
        result = commands.python(code, *model_flags, *flags, check=False)
    else:
        result = commands.run("interactive", *model_flags, *flags, plugin=False, check=False)
    assert result.get_column("S") == ["s1 s2", "s3 s4"]
    result.assert_fails_with("in.txt, line 4: has 100,001 source tokens", "1,024")


TESTS_DIRECTORY = Path(__file__).parents[2]
UNNORMALIZED_LINES = (
    (TESTS_DIRECTORY / "fixtures/decoding/unnormalized.de").read_text(encoding="utf-8").splitlines()
)


@pytest.fixture(scope="module")
def model_directory(commands, tmp_path_factory):
    root = tmp_path_factory.mktemp("normalization")
    for split in ("train", "valid"):
        (root / f"{split}.de").write_text("\n".join(UNNORMALIZED_LINES) + "\n", encoding="utf-8")
        (root / f"{split}.en").write_text("A girl crosses the street.\n" * 3)
    run_divgen(
        "prepare",
        "parallel",
        root,
        "--src",
        "de",
        "--tgt",
        "en",
        "--vocab-size",
        "40",
        "--out",
        root / "data",
    )
    commands.train(root / "data", root / "data", "--arch transformer", TINY_TRANSFORMER)
    return root / "data"


def read_prepared_line(directory):
    return (directory / "subwords/train.de").read_text(encoding="utf-8").splitlines()[0]


@pytest.mark.parametrize("task", ["translation", "divgen_translation"])
def test_interactive_encodes_as_prepare_for_unnormalized_input(commands, model_directory, task):
    flags = (f"--task {task} --cpu --beam 1 --max-len-b 2 --path", model_directory / "checkpoint_last.pt")
    subwords = ("--bpe sentencepiece --sentencepiece-model", model_directory / "sentencepiece.model")
    result = commands.run(
        "interactive", model_directory, *flags, *subwords, stdin="\n".join(UNNORMALIZED_LINES)
    )
    assert result.get_column("S") == [read_prepared_line(model_directory)] * 3


@pytest.mark.parametrize("excluded", ["nothing", "divgen.json"])
def test_from_pretrained_encodes_as_prepare_with_or_without_manifest(model_directory, tmp_path, excluded):
    directory = shutil.copytree(model_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(excluded))
    model = BaseFairseqModel.from_pretrained(
        str(directory),
        "checkpoint_last.pt",
        bpe="sentencepiece",
        sentencepiece_model=str(directory / "sentencepiece.model"),
    )
    encoded = [model.src_dict.string(model.encode(line)) for line in UNNORMALIZED_LINES]
    assert encoded == [read_prepared_line(model_directory)] * 3


def load_task(tmp_path):
    directory = shutil.copytree(TESTS_DIRECTORY / "stored/bpe", tmp_path / "model")
    return BaseFairseqModel.from_pretrained(str(directory), "checkpoint.pt").task, directory / "divgen.json"


def test_normalizer_keeps_decomposed_accents_if_dictionary_has_them(tmp_path):
    task, manifest = load_task(tmp_path)
    manifest.unlink()
    decomposed = unicodedata.normalize("NFD", "grün")
    task.source_dictionary.add_symbol(decomposed)
    assert build_source_normalizer(task, has_tokenizer=False)(f"{decomposed}\thund") == f"{decomposed} hund"


def test_normalizer_tokenizes_raw_text_once_for_iwslt14(tmp_path):
    pytest.importorskip("sacremoses")
    task, manifest = load_task(tmp_path)
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "corpus": "iwslt14"}))
    normalize = build_source_normalizer(task, has_tokenizer=False)
    expected = "dr. meier sagt : &quot; ja &quot; ."
    assert normalize('Dr. Meier sagt: "Ja".') == normalize(expected) == expected
    assert build_source_normalizer(task, has_tokenizer=True)("Ja, gut.") == "ja, gut."
