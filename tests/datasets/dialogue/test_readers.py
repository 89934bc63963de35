import json
import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.datasets.dialogue.readers.discovery import group_files_by_split, read_dialogues
from divgen_fairseq.datasets.dialogue.readers.personachat import read_personachat
from divgen_fairseq.datasets.dialogue.readers.tables import Columns
from divgen_fairseq.datasets.dialogue.schema import normalize_text
from divgen_fairseq.errors import InputError
from tests.support.divgen import write_lines

WORD = st.text("abZé猫😀,.'?[{1", min_size=1, max_size=4)
TURN = st.lists(WORD, min_size=1, max_size=3).map(" ".join)
DIALOGUES = st.lists(st.lists(TURN, min_size=2, max_size=5), min_size=1, max_size=4)
JSON = st.recursive(
    st.none() | st.integers() | TURN,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "turns",
                    "role",
                    "content",
                    "context",
                    "response",
                    "utterances",
                    "history",
                    "candidates",
                    "personality",
                    "persona",
                    "dialogue",
                    "train",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read_pairs(*files, explicit_format=None):
    dialogues = read_dialogues(files, explicit_format, Columns())
    return [tuple(map(normalize_text, pair)) for dialogue in dialogues for pair in dialogue.iter_pairs()]


def read_record(tmp_path, record):
    (dialogue,) = read_dialogues([write_lines(tmp_path / "a.jsonl", [json.dumps(record)])], None, Columns())
    return dialogue


@given(DIALOGUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_read_dialogues_yields_same_pairs_for_every_format(directory, dialogues, encoding, line_ending):
    def write_file(name, lines):
        (directory / name).write_bytes("".join(line + line_ending for line in lines).encode(encoding))
        return directory / name

    pairs = [pair for turns in dialogues for pair in pairwise(turns)]
    record_builders = [
        lambda turns: turns,
        lambda turns: {"utterances": [[index % 2, turn] for index, turn in enumerate(turns)]},
        lambda turns: {"Messages": [{"role": "AB"[i % 2], "content": turn} for i, turn in enumerate(turns)]},
    ]
    for build_record in record_builders:
        assert (
            read_pairs(write_file("chats", [json.dumps(build_record(turns)) for turns in dialogues])) == pairs
        )
    assert (
        read_pairs(write_file("eou", ["", *(" __eou__ ".join([*turns, ""]) for turns in dialogues)])) == pairs
    )
    assert read_pairs(write_file("tabs", map("\t".join, pairs)), explicit_format="tsv") == pairs
    contexts, responses = zip(*pairs, strict=True)
    assert read_pairs(write_file("a.tgt", responses), write_file("a.src", contexts)) == pairs
    assert read_pairs(write_file("tweets", contexts), write_file("replies", responses)) == pairs


@given(DIALOGUES, st.lists(TURN, max_size=2))
def test_read_personachat_yields_same_dialogues_for_every_format(directory, dialogues, persona):
    def read_text(text):
        (directory / "persona").write_text(text, encoding="utf-8")
        return [
            (dialogue.persona, dialogue.turns, list(dialogue.response_indices))
            for dialogue in read_personachat(directory / "persona")
        ]

    dialogues = [["__SILENCE__", *turns[: (len(turns) - 1) // 2 * 2 + 1]] for turns in dialogues]
    expected = [(persona, ["", *turns[1:]], list(range(1, len(turns), 2))) for turns in dialogues]
    pairs_by_dialogue = [list(zip(turns[::2], turns[1::2], strict=True)) for turns in dialogues]
    lines = [
        f"{number} {line}"
        for pairs in pairs_by_dialogue
        for number, line in enumerate(
            ["partner's persona: x", *(f"your persona:{text}" for text in persona), *map("\t".join, pairs)], 1
        )
    ]
    assert read_text("\n".join(lines)) == expected
    assert (
        read_text(
            json.dumps([{"persona": persona, "dialogue": pairs} for pairs in pairs_by_dialogue], indent=1)
        )
        == expected
    )
    entries = [
        {
            "personality": persona,
            "utterances": [{"history": turns[:i], "candidates": [turns[i]]} for i in range(1, len(turns), 2)],
        }
        for turns in dialogues
    ]
    assert read_text(json.dumps({"train": entries, "valid": []})) == expected


@given(JSON)
def test_readers_parse_or_report_file_name_for_any_json(directory, document):
    path = write_lines(directory / "any.json", [json.dumps(document)])
    for dialogues in (read_dialogues([path], None, Columns()), read_personachat(path)):
        try:
            assert all(
                isinstance(text, str)
                for dialogue in dialogues
                for pair in dialogue.iter_pairs()
                for text in pair
            )
        except InputError as error:
            assert "any.json" in str(error)


def test_read_dialogues_joins_messages_when_speaker_repeats(tmp_path):
    turns = [["AA", "雨だ"], ["AA", "ね☔"], ["AA", "寒い"], ["AB", "うん"]]
    assert list(read_record(tmp_path, {"utterances": turns}).iter_pairs()) == [("雨だ ね☔ 寒い", "うん")]


def test_read_dialogues_uses_assistant_responses_and_system_persona_when_roles_are_present(tmp_path):
    parts = [{"type": "image_url"}, {"type": "text", "text": "look"}]
    messages = [
        ("system", "be kind"),
        ("user", parts),
        ("assistant", None),
        ("tool", "42"),
        ("assistant", "a"),
    ]
    messages += [("user", "b"), ("assistant", "c")]
    dialogue = read_record(tmp_path, [{"role": role, "content": content} for role, content in messages])
    assert (dialogue.persona, list(dialogue.iter_pairs())) == (["be kind"], [("look", "a"), ("b", "c")])


def test_read_dialogues_keeps_history_when_context_has_several_turns(tmp_path):
    (table_dialogue,) = read_dialogues(
        [write_lines(tmp_path / "t", ["a __eou__ b __eou__\tc __eou__"])], "tsv", Columns()
    )
    for dialogue in (table_dialogue, read_record(tmp_path, {"context": ["a", "b"], "response": "c"})):
        assert (dialogue.turns, list(dialogue.response_indices)) == (["a", "b", "c"], [2])


def test_read_dialogues_merges_pairs_when_context_repeats_previous_response(tmp_path):
    path = write_lines(tmp_path / "t", ["a\tb", "b \tc", "x\ty"])
    assert [dialogue.turns for dialogue in read_dialogues([path], "tsv", Columns())] == [
        ["a", "b", "c"],
        ["x", "y"],
    ]


@pytest.mark.parametrize(
    ("contexts", "response_indices"),
    [(["a", "b", "c"], [1, 2, 3]), (["a", "ab", "abc"], [1, 2, 3]), (["a", "abc", "cde"], [1, 3, 5])],
    ids=["pairs", "complete history", "responses of one speaker"],
)
def test_read_dialogues_rebuilds_dialogue_when_rows_overlap(tmp_path, contexts, response_indices):
    rows = [(list(context), chr(ord(context[-1]) + 1)) for context in [*contexts, "x"]]
    for lines in (
        [json.dumps({"context": context, "response": response}) for context, response in rows],
        ["context\tresponse", *(f"{' __eou__ '.join(context)}\t{response}" for context, response in rows)],
        ["context\tresponse", *(f"{json.dumps(context)}\t{response}" for context, response in rows)],
    ):
        actual = [
            (dialogue.turns, dialogue.response_indices)
            for dialogue in read_dialogues([write_lines(tmp_path / "a", lines)], None, Columns())
        ]
        assert actual == [(list("abcdef"[: response_indices[-1] + 1]), response_indices), (["x", "y"], [1])]


def test_read_dialogues_builds_one_turn_from_several_messages(tmp_path):
    ubuntu = write_lines(tmp_path / "u", ["a __eou__ b __eou__ __eot__ c __eou__ __eot__"])
    messages = [{"senderId": sender, "text": text} for sender, text in zip("112", "abc", strict=True)]
    assert read_pairs(ubuntu) == list(read_record(tmp_path, messages).iter_pairs()) == [("a b", "c")]


@pytest.mark.parametrize(
    ("roles", "pairs"),
    [
        ("user system assistant user assistant", [("0", "2"), ("3", "4")]),
        ("system user system", [("0", "1"), ("1", "2")]),
    ],
)
def test_read_dialogues_treats_system_as_speaker_only_without_assistant(tmp_path, roles, pairs):
    messages = [[role, str(index)] for index, role in enumerate(roles.split())]
    assert list(read_record(tmp_path, messages).iter_pairs()) == pairs


@pytest.mark.parametrize(
    "names",
    ["questions answers", "tweets replies", "reply.src reply.tgt", "post.from post.to"],
)
def test_read_dialogues_matches_parallel_files_by_name_in_either_order(tmp_path, names):
    files = [write_lines(tmp_path / name, [text]) for name, text in zip(names.split(), "ab", strict=True)]
    assert read_pairs(*files) == read_pairs(*reversed(files)) == [("a", "b")]


def test_read_dialogues_requires_format_when_file_names_contradict_order(tmp_path):
    files = [write_lines(tmp_path / name, [name]) for name in ("answers", "chat", "to_me", "from_me")]
    with pytest.raises(InputError, match="contexts first"):
        read_pairs(*files[:2])
    assert read_pairs(*files[:2], explicit_format="parallel") == [("answers", "chat")]
    assert read_pairs(*files[2:]) == [("to_me", "from_me")]


@pytest.mark.parametrize(
    ("suffix", "lines", "message"),
    [
        (".csv", ["a,b", "c,d"], "may be a header"),
        (".csv", ['1,"a __eou__ b __eou__"', '2,"c __eou__ d __eou__"'], "may be a header"),
        (".txt", ["a __eou__", "b __eou__"], "--format parallel"),
    ],
)
def test_read_dialogues_rejects_two_files_when_format_is_ambiguous(tmp_path, suffix, lines, message):
    with pytest.raises(InputError, match=message):
        read_pairs(*(write_lines(tmp_path / f"{name}{suffix}", lines) for name in "ab"))


def test_read_dialogues_strips_title_header_and_quotes_from_spreadsheet(tmp_path):
    header = "id\tReply\tContext"
    lines = [
        "My export\t\t",
        "",
        header,
        '1\t"say ""hi"", Jo"\t"""so"" and ""so"""',
        "\t\t",
        header,
        "2\tb\ta\t",
    ]
    assert read_pairs(write_lines(tmp_path / "t", lines)) == [('"so" and "so"', 'say "hi", Jo'), ("a", "b")]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a __eou__ b", "My title", "c __eou__ d"], "line 2: has no __eou__"),
        (["query\treply", "7\ta\tb"], "line 2: has 3 columns"),
        (["a,b", "c,d"], "unsupported format"),
        (['["a", "b"]', '["a", "b"'], "line 2: invalid JSON"),
        (["[" * 100_000 + '"'], "line 1: invalid JSON"),
        (['{"id": 1}'], "line 1: .* columns are: 1 'id'"),
        (['[["how are you doing today my friend", "fine"]]'], "may be a context"),
        (['[["今日はとても涼しいですが、明日はどうでしょうか", "雨です"]]'], "may be a context"),
        (['[["Hi", "a"], ["Thanks", "b"]]', '[["Hi", "c"], ["Tell me", "d"]]'] * 2, "may be a context"),
        (['{"context": [["how are you?", "fine"]], "response": "a"}'], "may be a context"),
        (['{"history": [["Jo", "a"], ["Al", "b"]], "query": "c", "reply": "d"}'] * 2, "may be a speaker"),
        (['{"from": "Jo", "to": "Al", "text": "hi"}'], "--context-column"),
        (['{"context": "a", "question": "b", "answer": "c"}'], "2 'question'"),
        (["From\tTo\tText", "Jo\tAl\thi"], "line 1: the first row may be a header"),
        (["speaker\ttext", "Jo\thi"], "line 1: the first row may be a header"),
        ([""], "is empty"),
    ],
)
def test_read_dialogues_reports_cause_when_input_is_invalid(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write_lines(tmp_path / "input", lines))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n1 a\tb", "line 1: does not start with a number"),
        ("1 a\tb\n2 c d", "line 2: has 0 tab"),
        ("1 a\tb\n3 c\td\n2 e\tf", "line 3: is numbered 2 after 3"),
        ('[{"persona": [], "dialogue": [["a"]]}]', "dialogue 1: a turn of the dialogue"),
        ('{"valid": [{"utterances": []}]}', "dialogue 1 of valid: the key 'personality' is missing"),
    ],
)
def test_read_personachat_reports_location_when_input_is_invalid(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        list(read_personachat(write_lines(tmp_path / "input", [text])))


def test_read_dialogues_requires_format_when_input_is_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="--format"):
        read_pairs(tmp_path / "pipe")


def test_read_dialogues_reads_json_files_separately_when_names_look_parallel(tmp_path):
    files = [write_lines(tmp_path / name, ['["a", "b"]']) for name in ("posts_jo", "replies_jo")]
    assert read_pairs(*files) == [("a", "b")] * 2


def test_group_files_by_split_assigns_directory_files_by_name(tmp_path):
    def group_files(**explicit_files):
        files = group_files_by_split([tmp_path], explicit_files, needs_training=True)
        return {split: [path.name for path in paths] for split, paths in files.items()}

    for name in (
        "d_train.txt.gz",
        "d_act_train.txt",
        "src-dev.txt",
        "tgt-dev.txt",
        "latest.zip",
        "README.txt",
    ):
        (tmp_path / name).touch()
    assert group_files() == {"train": ["d_train.txt.gz"], "valid": ["src-dev.txt", "tgt-dev.txt"]}
    for name in ("test1.txt", "test2.txt"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"has test1\.txt, test2\.txt for test"):
        group_files()
    assert group_files(test=[tmp_path / "test2.txt"])["test"] == ["test2.txt"]
    with pytest.raises(InputError, match="passed twice"):
        group_files(test=[tmp_path / "d_train.txt.gz"])


@pytest.mark.parametrize(
    ("names", "message"),
    [("chats.txt test.txt", "chats.txt has no train"), ("train.txt train_2.txt", "train_2.txt for train")],
)
def test_group_files_by_split_rejects_directory_when_training_file_would_be_skipped(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        group_files_by_split([tmp_path], {}, needs_training=True)


def test_group_files_by_split_uses_directory_names_when_they_name_splits(tmp_path):
    def group_files(*inputs):
        return group_files_by_split(inputs, {}, needs_training=True)

    train, dev = (tmp_path / name / "chats.txt" for name in ("train", "dev"))
    for path in (train, dev):
        path.parent.mkdir()
        path.touch()
    assert (
        group_files(train, dev) == group_files(train.parent, dev.parent) == {"train": [train], "valid": [dev]}
    )
    test = dev.with_name("testset.txt")
    assert group_files(dev, test) == {"train": [dev], "test": [test]}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"context": [["Jo", "a"], ["Al", "b"]], "response": "c"}] * 2, ["a", "b", "c"]),
        ([{"history": [["user", "a"], ["bot", "b"]], "query": "c", "reply": "d"}], ["a", "b", "c", "d"]),
        (
            [{"history": [[query, "b"]], "query": "c", "reply": "d"} for query in ("OK", "Why?", "How?")],
            ["OK", "b", "c", "d"],
        ),
    ],
)
def test_read_dialogues_interprets_two_item_turns_by_column(tmp_path, records, expected):
    path = write_lines(tmp_path / "a.jsonl", list(map(json.dumps, records)))
    assert next(read_dialogues([path], None, Columns())).turns == expected
