import json

import numpy as np
import pytest

from divgen_fairseq.datasets.dialogue import loading, writing
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import read_lines
from tests.support.dialogues import read_examples
from tests.support.divgen import write_lines


def write_eou_file(path, *dialogues):
    return write_lines(path, [" __eou__ ".join(turns.split("/")) for turns in dialogues])


def write_numbered_dialogues(path, dialogue_count, turn_count=3):
    return write_eou_file(
        path,
        *("/".join(f"d{index} t{turn}" for turn in range(turn_count)) for index in range(dialogue_count)),
    )


def read_dialogue_names(output_directory, split):
    return {example.context.split()[0] for example in read_examples(output_directory, split)}


def test_dialogue_removes_leaked_pairs_but_keeps_them_as_history(run_prepare, tmp_path):
    files = [
        write_eou_file(tmp_path / "x_train.txt", "Hi there!/Hello./Bye"),
        write_eou_file(tmp_path / "x_dev.txt", "hi  there/HELLO/今日は😀🦜", "hello/bye!", "a/b"),
    ]
    assert "valid: 2 pairs in 2 dialogues; 2 removed" in run_prepare("dialogue", *files).stdout
    output_directory = tmp_path / "out"
    assert [
        (example.history, example.context, example.response)
        for example in read_examples(output_directory, "valid")
    ] == [
        (["hi there"], "HELLO", "今日は😀🦜"),  # The train split has none of these characters.
        ([], "a", "b"),
    ]
    assert read_lines(output_directory / "text/valid.response") == ["今日は😀🦜", "b"]
    assert read_lines(output_directory / "valid.dialogue-ids") == ["0", "1"]
    assert (
        len(read_examples(output_directory, "train")) == 2
        and not (output_directory / "text/test.response").exists()
    )
    assert (
        "4 pairs in 3 dialogues; 2 kept"
        in run_prepare("dialogue", *files, "--keep-leaks", out="with_leaks").stdout
    )


def test_dialogue_counts_test_pairs_when_they_occur_in_validation(run_prepare, tmp_path):
    write_eou_file(tmp_path / "train.txt", "a/b")
    write_eou_file(tmp_path / "valid.txt", "a/b", "c/d")
    write_eou_file(tmp_path / "test.txt", "a/b", "C!/d", "c/e")
    expected = "test: 2 pairs in 2 dialogues; 1 removed because they also occur in training; 1 kept that"
    assert f"{expected} also occur in validation" in run_prepare("dialogue", tmp_path).stdout


def test_dialogue_splits_single_file_deterministically_by_seed(run_prepare, tmp_path, monkeypatch):
    corpus, splits = write_numbered_dialogues(tmp_path / "test_chats.txt", 60), ("train", "valid", "test")
    run_prepare("dialogue", corpus, "--test-size 10%")
    train, valid, test = (read_dialogue_names(tmp_path / "out", split) for split in splits)
    assert (len(train), len(valid), len(test), len(train | valid | test)) == (51, 3, 6, 60)
    run_prepare("dialogue", corpus, "--test-size 6 --seed 2", out="other")
    assert read_dialogue_names(tmp_path / "other", "test") != test

    monkeypatch.setattr(loading, "_CHUNK_SIZE", 7)
    monkeypatch.setattr(writing, "_DIALOGUE_BATCH_SIZE", 4)
    run_prepare("dialogue", corpus, "--test-size 6", out="again")
    for path in (tmp_path / "out").rglob("*.*"):
        assert path.read_bytes() == (tmp_path / "again" / path.relative_to(tmp_path / "out")).read_bytes()


def test_dialogue_stores_each_utterance_once(run_prepare, tmp_path):
    run_prepare(
        "dialogue", write_numbered_dialogues(tmp_path / "a", 2, turn_count=50), "--valid-size 0 --test-size 0"
    )
    assert len(np.load(tmp_path / "out/train.offsets.npy")) == 101
    assert read_examples(tmp_path / "out", "train")[-1].history == [f"d1 t{turn}" for turn in range(48)]


def test_dialogue_counts_pairs_when_empty_or_too_long(run_prepare, tmp_path):
    rows = ["a\t", f"b\t{'x ' * 500}", f"{'x ' * 500}\tc", "c\td", "e\tf"]
    result = run_prepare(
        "dialogue",
        write_lines(tmp_path / "a", rows),
        "--format tsv --max-length 9 --valid-size 0 --test-size 0",
    )
    assert "2 pairs in 2 dialogues; 1 with an empty side left out; 2 longer than 9" in result.stdout
    assert np.diff(np.load(tmp_path / "out/train.offsets.npy")).max() == 9


def test_dialogue_prepares_test_split_alone_when_vocabulary_is_copied(run_prepare, tmp_path):
    run_prepare("dialogue", write_eou_file(tmp_path / "a", "A/B", "C/D", "E/F"), "--lowercase")
    run_prepare(
        "dialogue",
        write_eou_file(tmp_path / "test.txt", "Q/<pad> <s>"),
        "--vocabulary-from",
        tmp_path / "out",
        out="b",
    )
    assert (tmp_path / "b/dict.txt").read_bytes() == (tmp_path / "out/dict.txt").read_bytes()
    assert [(example.context, example.response) for example in read_examples(tmp_path / "b", "test")] == [
        ("q", "<pad> <s>")
    ]


def test_dialogue_rejects_copied_vocabulary_when_dictionary_was_modified(run_prepare, tmp_path):
    corpus = write_eou_file(tmp_path / "a", "A/B", "C/D", "E/F")
    run_prepare("dialogue", corpus, out="modified")
    dictionary = tmp_path / "modified/dict.txt"
    dictionary.write_text("".join(reversed(dictionary.read_text().splitlines(keepends=True))))
    result = run_prepare("dialogue", corpus, "--vocabulary-from", dictionary.parent)
    result.assert_fails_with("another dict.txt")


def test_dialogue_records_lowercase_when_copied_vocabulary_is_cased(run_prepare, tmp_path):
    corpus = write_eou_file(tmp_path / "a", "A/B", "C/D", "E/F")
    run_prepare("dialogue", corpus, out="cased")
    run_prepare("dialogue", corpus, "--lowercase --vocabulary-from", tmp_path / "cased")
    manifests = [json.loads((tmp_path / name / "divgen.json").read_text()) for name in ("cased", "out")]
    assert [manifest["lowercase"] for manifest in manifests] == [False, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--valid-size 5", "--valid-size"),
        ("--valid-size 1.5", "integer or a fraction"),
        ("--valid {copy}", "--keep-leaks"),
        ("--valid {copy} --valid-size 1", "already has one"),
        ("--held-out {copy} --valid-size 1 --test-size 1", "the remainder"),
        ("--held-out {corpus}", "defines no splits"),
        ("--test missing.txt", "missing.txt"),
        ("--format parallel", "two files"),
        ("--vocab-size 100", "--vocab-size must be at least"),
    ],
)
def test_dialogue_rejects_invalid_flags(run_prepare, tmp_path, flags, message):
    corpus, copy = (write_numbered_dialogues(tmp_path / name, 5) for name in "ab")
    run_prepare("dialogue", corpus, flags.format(corpus=corpus, copy=copy)).assert_fails_with(message)


def test_dialogue_dataset_fails_to_load_when_truncated_or_format_is_newer(run_prepare, tmp_path):
    run_prepare("dialogue", write_numbered_dialogues(tmp_path / "a", 5))
    output_directory = tmp_path / "out"
    (output_directory / "test.tokens.npy").write_bytes(
        (output_directory / "test.tokens.npy").read_bytes()[:-2]
    )
    with pytest.raises(InputError, match=r"test\.tokens\.npy"):
        read_examples(output_directory, "test")
    (output_directory / "divgen.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        read_examples(output_directory, "train")


def test_dialogue_reproduces_known_overlap_counts_on_dailydialog(run_prepare, tmp_path, real_data):
    run_prepare("dialogue", write_numbered_dialogues(tmp_path / "a", 3), out="small")
    corpus_directory = real_data / "dailydialog"
    run_prepare("dialogue", corpus_directory, "--max-length 2000 --vocabulary-from", tmp_path / "small")
    splits = json.loads((tmp_path / "out/divgen.json").read_text())["splits"]
    counts = [(splits[name]["leaks_removed"], splits[name]["pairs"]) for name in ("valid", "test")]
    assert counts == [(1454, 7069 - 1454), (1622, 6740 - 1622)]
    assert splits["test"]["also_in_valid"] == 134
