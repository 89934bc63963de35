import json

from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from tests.support.dialogues import read_examples
from tests.support.divgen import compute_scores, write_lines

SENTENCEPIECE_FLAGS = "--vocab-size 400"


def write_xpersona(path, numbers):
    entries = [
        {"persona": [f"p{n}", "q", "r"], "dialogue": [["__SILENCE__", "hi"], [f"ask {n}", f"reply {n}"]]}
        for n in numbers
    ]
    return write_lines(path, [json.dumps(entries)])


def read_manifest(output_directory):
    return json.loads((output_directory / "divgen.json").read_text())


def test_personachat_keeps_splits_and_candidates_when_file_defines_them(run_prepare, tmp_path):
    def build_entry(name):
        utterances = [
            {"history": ["a"], "candidates": ["w1", "w2", "w3", name]},
            {"history": ["a", name, "c"], "candidates": ["w2", "d"]},
        ]
        return {"personality": ["p", "q"], "utterances": utterances}

    path = write_lines(
        tmp_path / "all.json", [json.dumps({"train": [build_entry("b")], "valid": [build_entry("v")]})]
    )
    run_prepare("personachat", path, SENTENCEPIECE_FLAGS)
    output_directory, input_spec = tmp_path / "out", DialogueNeeds(history=4, persona=True, distractors=2)
    assert list(map(vars, read_examples(output_directory, "valid", input_spec))) == [
        {
            "context": "a",
            "response": "v",
            "history": [],
            "persona": ["p", "q"],
            "distractors": ["w1", "w2", "w3"],
        },
        {
            "context": "c",
            "response": "d",
            "history": ["a", "v"],
            "persona": ["p", "q"],
            "distractors": ["w2"],
        },
    ]
    assert [
        example.distractors for example in read_examples(output_directory, "train", input_spec, epoch=1)
    ] == [
        ["w2", "w3"],
        ["w2"],
    ]
    assert read_manifest(output_directory)["candidates"] == {"train": "given", "valid": "given"}


def test_personachat_samples_distractors_from_other_dialogues_of_same_split(run_prepare, tmp_path):
    files = (
        write_xpersona(tmp_path / "a.json", range(9)),
        "--held-out",
        write_xpersona(tmp_path / "b.json", range(8, 19)),
    )
    result = run_prepare(
        "personachat", *files, SENTENCEPIECE_FLAGS, "--valid-size 3 --distractors 4 --seed 5"
    )
    assert "2 removed" in result.stdout  # Both pairs of dialogue 8. The other_responses keep their "hi".
    splits = {name: read_examples(tmp_path / "out", name) for name in ("train", "valid", "test")}
    assert len(splits["valid"]) + len(splits["test"]) == 20
    for example in splits["train"]:
        other_responses = {f"reply {n}" for n in range(9) if example.persona[0] != f"p{n}"}
        assert len(other_responses & set(example.distractors)) == len(example.distractors) == 4
    assert max(len(example.distractors) for example in splits["valid"]) == 2
    assert splits["test"][0].context == ""
    assert read_manifest(tmp_path / "out")["candidates"]["test"] == "drawn-4-seed-5"


def test_personachat_divides_valid_split_when_file_is_also_held_out(run_prepare, tmp_path):
    entries = json.loads(write_xpersona(tmp_path / "a.json", range(7)).read_text())
    path = write_lines(tmp_path / "all.json", [json.dumps({"train": entries[:2], "valid": entries[2:]})])
    run_prepare("personachat", path, "--held-out", path, "--valid-size 1", SENTENCEPIECE_FLAGS)
    assert [split["dialogues"] for split in read_manifest(tmp_path / "out")["splits"].values()] == [2, 1, 4]


def test_dialogue_dataset_rotates_persona_each_training_epoch(run_prepare, tmp_path):
    run_prepare(
        "personachat",
        write_xpersona(tmp_path / "a.json", [0]),
        SENTENCEPIECE_FLAGS,
        "--valid-size 0 --test-size 0",
    )
    personas = [read_examples(tmp_path / "out", "train", epoch=epoch)[0].persona for epoch in (1, 2, 4)]
    assert personas == [["p0", "q", "r"], ["r", "p0", "q"], ["p0", "q", "r"]]


def test_personachat_reproduces_published_repeat_score_on_convai2(run_prepare, tmp_path, real_data):
    corpus_directory, output_directory = real_data / "personachat", tmp_path / "out"
    files = (
        corpus_directory / "huggingface_entry.json",
        "--test",
        corpus_directory / "valid_self_original_no_cands.txt",
    )
    result = run_prepare("personachat", *files, SENTENCEPIECE_FLAGS, "--valid-size 0 --distractors 0")
    assert "test: 7,801 pairs in 1,000 dialogues" in result.stdout
    assert len(read_examples(output_directory, "train")[0].distractors) == 19
    scores = compute_scores(
        output_directory / "text/test.response", "--dialogues", output_directory, "--metrics repeat-dialog-1"
    )
    assert round(scores["repeat-dialog-1"], 3) == 20.862
