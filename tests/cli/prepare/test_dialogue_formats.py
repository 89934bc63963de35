import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from divgen_fairseq.datasets.dialogue.readers import tables
from divgen_fairseq.datasets.dialogue.readers.discovery import read_dialogues
from divgen_fairseq.datasets.dialogue.readers.tables import Columns
from divgen_fairseq.datasets.dialogue.schema import normalize_text
from divgen_fairseq.fileio.text import read_lines
from tests.support.dialogues import read_examples
from tests.support.divgen import write_lines

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "dialogue_formats"
TRAIN_ONLY = "--valid-size 0 --test-size 0"
PAIRS = [
    ("Is the shop open?", "Until six."),
    ("Did you lock up, then?", "Twice."),
    ("Where is my order?", "It ships on Monday."),
]
CELL = st.text('ab",\t\n é', max_size=6).map("x{}y".format) | st.sampled_from(['"', '"a"', '"a" b'])


@pytest.fixture
def prepare_pairs(run_prepare, tmp_path):
    def run_command(*arguments):
        result = run_prepare("dialogue", *arguments, TRAIN_ONLY)
        assert result.returncode == 0, result.stderr
        sides = (read_lines(tmp_path / f"out/text/train.{side}") for side in ("context", "response"))
        return list(zip(*sides, strict=True))

    return run_command


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("unknown_header.tsv", "--context-column Frage --response-column Antwort", PAIRS),
        ("response_first.tsv", "--context-column user_input", PAIRS),
        ("bot_role.jsonl", "", PAIRS),
        ("empty_turn.jsonl", "", [("I said, do you want tea?", "Yes please.")]),
        ("pairs.csv", "", PAIRS),
        ("pairs.csv", "--context-column 1 --response-column 2", PAIRS),
        ("multiline_cell.tsv", "", [("Hi", "Hello. How are you?"), *PAIRS]),
        ("sharegpt.json", "", PAIRS),
        ("instructions.jsonl", "", PAIRS),
    ],
)
def test_dialogue_writes_expected_pairs_when_layout_is_unambiguous(prepare_pairs, name, flags, expected):
    assert prepare_pairs(FIXTURE_DIRECTORY / name, flags) == expected


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("pair_lists.jsonl", "", "'Hi' may be a context"),
        ("unknown_header.tsv", "", "1 'Frage', 2 'Antwort'"),
        ("unknown_header.tsv", "--context-column 1 --response-column 2", "may be a header"),
        ("response_first.tsv", "", "--context-column"),
        ("response_first.tsv", "--format tsv", "--context-column"),
        ("speaker_rows.tsv", "", "1 'speaker', 2 'line'"),
        ("speaker_rows.tsv", "--format tsv", "1 'speaker', 2 'line'"),
        ("pairs.csv", "--context-column typo", "1 'context', 2 'response'"),
        ("split_files", "", "train_extra.jsonl"),
    ],
)
def test_dialogue_fails_when_layout_is_ambiguous(run_prepare, name, flags, message):
    run_prepare("dialogue", FIXTURE_DIRECTORY / name, flags).assert_fails_with(name, message)


def test_dialogue_reads_all_training_files_when_they_are_named(run_prepare):
    assert (
        "train: 7 pairs"
        in run_prepare("dialogue", *sorted((FIXTURE_DIRECTORY / "split_files").iterdir())).stdout
    )


def test_dialogue_fails_when_directory_has_corpus_without_split_name(run_prepare, tmp_path):
    for name in ("train.jsonl", "more.jsonl"):
        write_lines(tmp_path / name, ['["a", "b"]'])
    run_prepare("dialogue", tmp_path, TRAIN_ONLY).assert_fails_with("more.jsonl")


@pytest.mark.parametrize(
    "history",
    [
        PAIRS[0],
        [PAIRS[0]],
        [["A", PAIRS[0][0]], ["B", PAIRS[0][1]]],
        [{"role": "user", "content": PAIRS[0][0]}, {"role": "assistant", "content": PAIRS[0][1]}],
    ],
)
def test_dialogue_keeps_history_when_record_has_one(prepare_pairs, tmp_path, history):
    record = json.loads((FIXTURE_DIRECTORY / "history.jsonl").read_text()) | {"history": history}
    assert prepare_pairs(write_lines(tmp_path / "a.jsonl", [json.dumps(record)])) == [PAIRS[1]]
    assert read_examples(tmp_path / "out", "train")[0].history == list(PAIRS[0])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a __eou__ __eou__ b __eou__ c __eou__", [("b", "c")]),
        ('[["A", "a"], ["B", " "], ["A", "b"], ["B", "c"]]', [("b", "c")]),
        ('["a", null, "b", "c"]', [("b", "c")]),
        ('{"context": ["a", ""], "response": "b"}\n["b", "c"]', [("b", "c")]),
        ('[["human", "a"], ["model", "b"], ["human", "c"], ["model", "d"]]', [("a", "b"), ("c", "d")]),
        ('[["Ai", "a"], ["Jo Li", "b"], ["Ai", "c"]]', [("a", "b"), ("b", "c")]),
        ('[{"instruction": "Add", "input": "1 2", "output": "3", "text": "x"}]', [("Add 1 2", "3")]),
        ('[["a", "b", "c"], ["d", "e"]]', [("a", "b"), ("b", "c"), ("d", "e")]),
    ],
)
def test_dialogue_writes_expected_pairs_when_given_one_record(prepare_pairs, tmp_path, line, expected):
    assert prepare_pairs(write_lines(tmp_path / "input", [line])) == expected


@pytest.mark.parametrize("data", [b'query,reply\ra,"b,\nc"\rd,e\r', b"query;reply\r\na;b, c\r\nd;e\r\n"])
def test_dialogue_reads_csv_when_it_has_cr_endings_or_semicolons(prepare_pairs, tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    assert prepare_pairs(tmp_path / "a.csv") == [("a", "b, c"), ("d", "e")]


def test_dialogue_selects_numbered_columns_when_table_has_no_header(prepare_pairs, tmp_path):
    path = write_lines(tmp_path / "a.tsv", [f"7\t{response}\t{context}" for context, response in PAIRS])
    assert prepare_pairs(path, "--format tsv --context-column 3 --response-column 2") == PAIRS


@pytest.mark.parametrize("names", [[""], ["movie_lines.txt"], ["movie_lines.txt", "movie_conversations.txt"]])
def test_dialogue_names_format_when_corpus_is_cornell(run_prepare, tmp_path, names):
    write_lines(tmp_path / "movie_lines.txt", ["L1 +++$+++ u0 +++$+++ m0 +++$+++ JO +++$+++ Hello."])
    write_lines(tmp_path / "movie_conversations.txt", ["u0 +++$+++ u2 +++$+++ m0 +++$+++ ['L1']"])
    run_prepare("dialogue", *(tmp_path / name for name in names)).assert_fails_with(
        "Cornell", "not supported"
    )


@seed(0)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from(["csv", "tsv"]))
def test_read_dialogues_inverts_csv_writer_when_batches_are_small(tmp_path_factory, pairs, suffix):
    text = io.StringIO()
    csv.writer(text, delimiter="," if suffix == "csv" else "\t").writerows([("query", "reply"), *pairs])
    path = tmp_path_factory.getbasetemp() / f"table.{suffix}"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tables, "_BATCH_LINE_COUNT", 2)
        actual = [
            pair for dialogue in read_dialogues([path], suffix, Columns()) for pair in dialogue.iter_pairs()
        ]
    assert actual == [(normalize_text(context), normalize_text(response)) for context, response in pairs]
