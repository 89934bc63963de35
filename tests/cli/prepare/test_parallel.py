import gzip
import json
import shutil

import pytest
from fairseq.data import Dictionary, data_utils

from divgen_fairseq.fileio.text import read_lines

LANGUAGE_FLAGS = "--src src --tgt tgt"


@pytest.fixture
def text_directory(toy_text, tmp_path):
    return shutil.copytree(toy_text, tmp_path / "données brutes")


def add_pairs(text_directory, split, *pairs):
    for side, language in enumerate(("src", "tgt")):
        with (text_directory / f"{split}.{language}").open("a", encoding="utf-8") as file:
            file.writelines(f"{pair[side]}\n" for pair in pairs)


def read_manifest(directory):
    return json.loads((directory / "divgen.json").read_text())


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_with_fairseq(directory, split, language):
    dictionary = Dictionary.load(str(directory / f"dict.{language}.txt"))
    dataset = data_utils.load_indexed_dataset(str(directory / f"{split}.src-tgt.{language}"), dictionary)
    post_process = read_manifest(directory)["subwords"]["post_process"]
    return [dictionary.string(dataset[index], post_process) for index in range(len(dataset))]


@pytest.mark.parametrize("subwords", ["sentencepiece", "bpe"])
def test_parallel_text_round_trips_through_fairseq(run_prepare, text_directory, tmp_path, subwords):
    pair = ("Ｗide… ﬁne ½ Straße", "猫，😀 Ünï")  # NFKC would change these characters.
    add_pairs(text_directory, "train", pair, pair)
    assert run_prepare("parallel", text_directory, LANGUAGE_FLAGS, "--subwords", subwords).returncode == 0
    output_directory = tmp_path / "out"
    for split in ("train", "valid", "test"):
        for language in ("src", "tgt"):
            expected = read_lines(text_directory / f"{split}.{language}")
            assert read_with_fairseq(output_directory, split, language) == expected
            assert read_lines(output_directory / "text" / f"{split}.{language}") == expected
    assert read_manifest(output_directory)["format_version"] == 1


def test_parallel_writes_same_files_as_fairseq_preprocess(run_prepare, commands, text_directory, tmp_path):
    add_pairs(text_directory, "test", ("zzz s1", ""))
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, "--subwords bpe --vocab-size 12")
    plugin_directory, fairseq_directory = tmp_path / "out", tmp_path / "fairseq"
    prefixes = [
        argument
        for split in ("train", "valid", "test")
        for argument in (f"--{split}pref", plugin_directory / "subwords" / split)
    ]
    commands.run(
        "preprocess",
        "-s src -t tgt --joined-dictionary --destdir",
        fairseq_directory,
        *prefixes,
        plugin=False,
    )
    (fairseq_directory / "preprocess.log").unlink()
    assert len(read_files(fairseq_directory)) == 14
    assert read_files(fairseq_directory).items() <= read_files(plugin_directory).items()
    assert read_manifest(plugin_directory)["splits"]["test"]["unknown"] == {"src": 3, "tgt": 0}


def test_parallel_writes_same_files_when_input_has_gzip_crlf_bom_and_unicode_spaces(
    run_prepare, text_directory, tmp_path
):
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, out="clean")
    for path in list(text_directory.iterdir()):
        unnormalized = "\ufeff" + path.read_text().replace(" ", "\u00a0\t\u2028").replace("\n", " \r\n")
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(unnormalized.encode()))
        path.unlink()
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "clean")


def test_parallel_composes_accents_in_sources_only(run_prepare, text_directory, tmp_path):
    add_pairs(text_directory, "train", ("e\u0301", "e\u0301"))
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS)
    last_pair = [read_with_fairseq(tmp_path / "out", "train", language)[-1] for language in ("src", "tgt")]
    assert last_pair == ["\u00e9", "e\u0301"]


def test_parallel_drops_empty_pairs_in_train_only(run_prepare, text_directory, tmp_path):
    for split in ("train", "test"):
        add_pairs(text_directory, split, ("", "t1"), ("s1", "  "), ("s2 s2", "t2 t2"))
    result = run_prepare("parallel", text_directory, LANGUAGE_FLAGS)
    assert "2 with an empty side left out" in result.stdout
    output_directory = tmp_path / "out"
    splits = read_manifest(output_directory)["splits"]
    assert [(splits[name]["pairs"], splits[name]["empty"]) for name in ("train", "test")] == [
        (257, 2),
        (16, 2),
    ]
    assert read_with_fairseq(output_directory, "test", "tgt")[-3:] == ["t1", "", "t2 t2"]


def test_parallel_drops_long_training_pairs_and_keeps_alignment(run_prepare, text_directory, tmp_path):
    longest_allowed, too_long = " ".join(["s1"] * 9), " ".join(["s1"] * 10)
    add_pairs(text_directory, "train", (too_long, "t1"), ("s1", "t1 " * 100_000), (longest_allowed, "t3"))
    result = run_prepare("parallel", text_directory, LANGUAGE_FLAGS, "--subwords bpe --max-length 10")
    assert "2 longer than 10 subwords left out" in result.stdout
    output_directory = tmp_path / "out"
    assert (
        read_with_fairseq(output_directory, "train", "src")[256:]
        == [longest_allowed]
        == read_lines(output_directory / "text/train.src")[256:]
    )
    assert read_with_fairseq(output_directory, "train", "tgt")[256:] == ["t3"]


@pytest.mark.parametrize("word_count", [1024, 100_000])
def test_parallel_reports_line_number_when_test_sentence_is_too_long(run_prepare, text_directory, word_count):
    add_pairs(text_directory, "test", ("s1 " * word_count, "t1"))
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS).assert_fails_with(
        "test.src", "line 14", "--max-length"
    )


def test_parallel_encodes_special_symbols_in_text_as_unknown(run_prepare, text_directory, tmp_path):
    add_pairs(text_directory, "train", *[("s1", "<pad> </s> t1")] * 50)
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, "--subwords bpe")
    assert read_with_fairseq(tmp_path / "out", "train", "tgt")[-1] == "<unk> <unk> t1"


def test_parallel_prepares_test_split_alone_when_vocabulary_is_copied(run_prepare, text_directory, tmp_path):
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, out="first")
    news_directory = tmp_path / "new"
    news_directory.mkdir()
    add_pairs(news_directory, "news", ("s3 s1", "t3 t1"))
    run_prepare(
        "parallel", news_directory, LANGUAGE_FLAGS, "--test news --vocabulary-from", tmp_path / "first"
    )
    for name in ("sentencepiece.model", "dict.src.txt", "dict.tgt.txt"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()
    assert read_with_fairseq(tmp_path / "out", "test", "tgt") == ["t3 t1"]


@pytest.mark.parametrize(
    ("subwords", "name", "content", "message"),
    [
        ("sentencepiece", "divgen.json", '{"format_version": 2}', "format 2"),
        ("sentencepiece", "divgen.json", "{", "corrupt"),
        ("sentencepiece", "sentencepiece.model", "", "sentencepiece.model"),
        ("sentencepiece", "dict.tgt.txt", "word\n", "dict.tgt.txt"),
        ("bpe", "bpe.codes", "a b c\n", "bpe.codes"),
    ],
)
def test_parallel_reports_file_when_copied_vocabulary_is_invalid(
    run_prepare, text_directory, tmp_path, subwords, name, content, message
):
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, "--subwords", subwords, out="first")
    (tmp_path / "first" / name).write_text(content)
    run_prepare(
        "parallel", text_directory, LANGUAGE_FLAGS, "--vocabulary-from", tmp_path / "first"
    ).assert_fails_with(message)


def test_parallel_rejects_extra_line_when_it_has_text(run_prepare, text_directory):
    (text_directory / "valid.tgt").write_text((text_directory / "valid.tgt").read_text() + "\nt1\n\n")
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS).assert_fails_with(
        "valid.tgt has 19", "valid.src has 16"
    )


def test_parallel_writes_same_files_when_input_has_trailing_blanks_or_cr_endings(
    run_prepare, text_directory, tmp_path
):
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, out="expected")
    for name in ("train.src", "valid.tgt"):
        (text_directory / name).write_text((text_directory / name).read_text() + "\n \n")
    (text_directory / "test.src").write_bytes(
        (text_directory / "test.src").read_bytes().replace(b"\n", b"\r")
    )
    assert run_prepare("parallel", text_directory, LANGUAGE_FLAGS).returncode == 0
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


def test_parallel_counts_and_keeps_pairs_when_splits_overlap(run_prepare, tmp_path):
    add_pairs(tmp_path, "train", ("ja", "yes"), ("nein", "no"))
    add_pairs(tmp_path, "valid", ("Ja!", "Yes!"), ("ja", "yeah"), ("", ""))
    add_pairs(tmp_path, "test", ("nein", "no"), ("nein", "no"), ("ja", "yeah"), ("", ""))
    result = run_prepare("parallel", tmp_path, LANGUAGE_FLAGS)
    assert "2 kept that also occur in training; 1 kept that also occur in validation" in result.stdout
    splits = read_manifest(tmp_path / "out")["splits"]
    assert [(splits[name]["pairs"], splits[name]["leaked"]) for name in ("valid", "test")] == [(3, 1), (4, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--src de --tgt tgt", "train.de is missing"),
        ("--src src --tgt src", "must differ"),
        ("--src zh-CN --tgt tgt", "zh_CN"),
        (f"{LANGUAGE_FLAGS} --test news", "news.src is missing"),
        (f"{LANGUAGE_FLAGS} --vocab-size 5", "--vocab-size must be at least 16"),
        (f"{LANGUAGE_FLAGS} --vocab-size 0", "--vocab-size"),
        (f"{LANGUAGE_FLAGS} --max-length 1", "--max-length 1"),
        (f"{LANGUAGE_FLAGS} --vocab-size 9 --vocabulary-from x", "Remove --subwords and --vocab-size"),
    ],
)
def test_parallel_rejects_invalid_flags(run_prepare, text_directory, flags, message):
    run_prepare("parallel", text_directory, flags).assert_fails_with(message)


def test_parallel_rejects_files_when_empty_or_duplicated_as_gzip(run_prepare, text_directory):
    for language in ("src", "tgt"):
        (text_directory / f"valid.{language}").write_text("")
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS).assert_fails_with("valid.src", "no usable pair")
    (text_directory / "train.src.gz").write_bytes(gzip.compress(b"s1\n"))
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS).assert_fails_with("train.src.gz", "both")


def test_parallel_rejects_output_directory_when_not_empty(run_prepare, text_directory):
    initial_files = read_files(text_directory)
    run_prepare("parallel", text_directory, LANGUAGE_FLAGS, out=text_directory.name).assert_fails_with(
        "--out", "already exists"
    )
    assert read_files(text_directory) == initial_files
