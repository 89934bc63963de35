import json
import re

import pytest

from personachat.tables import select_combination
from tests.support import pretrained
from tests.support.recipes import EXAMPLES, run_bash, run_recipe
from workflow.settings import load_preset

TINY_PRESET = """
needs_gpu = false
gigabytes_per_run = 0
distractors = 3
valid_dialogues = 3
optimizer = "--lr 0.05"
seeds = [1]
sources = ["full"]
alphas = [0.3]
decodings = ["beam"]
lengths = ["", "--min-len 8"]
methods = { block-3-grams = "--no-repeat-ngram-size 3" }
combinations = ["--repeat-control 1"]
dialogue_penalties = [1]
"""


def test_personachat_recipe_prints_paper_tables(commands, persona_data, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_PRESET)
    pretrained.write_dialogues(tmp_path / "a.json", 8, 1)
    pretrained.write_dialogues(tmp_path / "b.json", 14, 2)
    flags = (
        "--size tiny.toml --data a.json --held-out b.json --pretrained",
        persona_data("gpt2").parent / "model",
    )
    result = run_recipe(commands, "personachat/run.sh", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.output
    is_validation = [
        "--gen-subset valid" in line for line in result.stderr.splitlines() if "$ fairseq-gen" in line
    ]
    assert is_validation == sorted(is_validation, reverse=True) and not is_validation[-1]
    assert not list(tmp_path.glob("*/*/checkpoint_*_*.pt"))
    for expected_text in (
        "Table 4",
        "Table 7",
        "rrm-full-0.3",
        "block-3-grams: --no-repeat-ngram-size 3",
        "people",
        "hits@1|candidates:4",
        "F1 changes",
    ):
        assert expected_text in result.stdout
    cells = {
        line.split()[0]: line.split()[1:] for line in result.stdout.split("Table 5")[0].splitlines() if line
    }
    (responses,) = (path.read_text() for path in tmp_path.glob("personachat-out/data-*/text/test.response"))
    assert cells["people"][-1] == f"{len(responses.split()) / len(responses.splitlines()):.3f}"
    # The first selection is the baseline's length, by validation F1.
    f1_scores = re.findall(r"^(?:--min-len 8)? +[\d.]+ +([\d.]+) +[\d.]+$", result.stderr, re.MULTILINE)
    short_f1, long_f1 = map(float, f1_scores[:2])
    assert f"tuned-baseline: {'--min-len 8' if long_f1 > short_f1 else 'as the baseline'}\n" in result.stdout
    # The last column is the length.
    assert (cells["tuned-baseline"][-1] != cells["baseline"][-1]) == (long_f1 > short_f1)
    assert f"of tuned-baseline's {float(cells['tuned-baseline'][-1]):.2f}" in result.stdout
    (perplexity_results,) = (
        json.loads(path.read_text()) for path in tmp_path.glob("*/baseline-*/perplexity-*.json")
    )
    metrics = ("word-perplexity", "chain-perplexity", "hits@1")
    assert cells["baseline"][5:8] == [f"{perplexity_results[name]['score']:.3f}" for name in metrics]


def test_paper_preset_uses_authors_deterministic_search():
    expected = "--beam 4 --rrm-search-topk 20 --temperature 0.7 --max-len-b 19"
    assert load_preset(EXAMPLES / "personachat", "paper")["beam"] == expected


def test_select_combination_prefers_satisfied_constraints_to_higher_f1():
    metrics = ("repeat-sentence-1", "repeat-dialog-1", "repeat-dialog-3", "length", "f1")
    systems = {
        "tuned-baseline": (0.8, 28, 7, 10, 18),
        "people": (0.5, 21, 0.5, 12, 100),
        "0": (0.4, 20, 0.6, 10, 19),  # Repeats more than the human responses.
        "1": (0.1, 10, 0.0, 8.9, 19),  # Too short.
        "2": (0.1, 10, 0.0, 10, 16),
        "3": (0.5, 21, 0.5, 10.9, 17),
    }
    scores = {name: dict(zip(metrics, values, strict=True)) for name, values in systems.items()}
    assert select_combination(scores) == "3"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data"),
        ("--data a --valid b", "--test"),
        ("--data absent --held-out b", "absent"),
        ("--ranks 3", "8 turns"),
    ],
)
def test_personachat_recipe_rejects_invalid_options_before_writing_files(tmp_path, flags, message):
    run_bash(
        EXAMPLES / "personachat/run.sh", *flags.split(), cwd=tmp_path, UV_PROJECT_ENVIRONMENT="venv"
    ).assert_fails_with(message)
    assert not list(tmp_path.iterdir())
