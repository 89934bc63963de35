import pytest

from dialogue.claims import evaluate_claim
from divgen_fairseq.evaluation.significance import Estimate
from tests.support.commands import split_arguments
from tests.support.divgen import compute_scores
from tests.support.recipes import EXAMPLES, run_bash, run_recipe

TINY_PRESET = """
base = "small"
vocab_size = 320
updates = 24
shared_percent = 75
tokens_per_update = 1024
model = '''--decoder-embed-dim 16 --encoder-layers 1 --decoder-layers 1 --lr 0.03 --batch-size 64
    --num-workers 0'''
itf_lambdas = [0.4]
mmi_settings = ["--mmi-lambda 0.5"]
top_ks = []
combinations = []
"""


def run_dialogue_recipe(*flags, cwd, **variables):
    return run_bash(EXAMPLES / "dialogue" / "run.sh", *split_arguments(*flags), cwd=cwd, **variables)


def test_dialogue_recipe_prints_poster_table_and_reuses_results_on_rerun(commands, recall_text, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_PRESET)
    flags = ("--size tiny.toml --rows seq2seq --prepare --keep-leaks --out 'a: b' --data", recall_text)
    first_run = run_recipe(commands, "dialogue/run.sh", *flags, cwd=tmp_path)
    assert first_run.returncode == 0, first_run.output
    header, _, *rows = first_run.stdout.split("\n\n")[1].splitlines()
    table = {row.split("  ")[0]: row.split() for row in rows}
    assert list(table) == [
        "Seq2Seq",
        "ITF",
        "ITF for BLEU",
        "ITF 0.4",
        "MMI",
        "MMI for BLEU",
        "human",
        "human, mismatched",
    ]
    assert first_run.stderr.count("$ fairseq-train") == 3  # The shared updates, then lambda 0 and 0.4.
    assert first_run.stderr.count("--gen-subset test") == 3

    (data_directory,) = tmp_path.glob("*/data-*")
    (log_path,) = (
        path for path in tmp_path.glob("*/*lambda0.4-*/*.log") if "Generate test" in path.read_text()
    )
    reference_path = data_directory / "text" / "test.response"
    expected = compute_scores(
        log_path, "--ref", reference_path, "--tokenize 13a --metrics bleu-2 dist-1 length"
    )
    printed_scores = dict(zip(header.split(), table["ITF"], strict=True))
    assert {name: float(printed_scores[name]) for name in expected} == pytest.approx(expected, abs=0.0051)
    (report_path,) = tmp_path.glob("*/report-*.html")
    assert "<polyline" in report_path.read_text() and "Test line" in report_path.read_text()

    second_run = run_recipe(commands, "dialogue/run.sh", *flags, "--stage report", cwd=tmp_path)
    assert second_run.stdout == first_run.stdout
    assert "$ fairseq" not in second_run.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data is missing"),
        ("--data nowhere", "nowhere does not exist"),
        ("--data . --rows some", "--rows"),
        ("--data . --updates 0", "--updates"),
        ("--data . --ranks 3", "--ranks must divide"),
    ],
)
def test_dialogue_recipe_rejects_invalid_options_before_writing_files(tmp_path, flags, message):
    run_dialogue_recipe(flags, cwd=tmp_path, UV_PROJECT_ENVIRONMENT="venv").assert_fails_with(message)
    assert not list(tmp_path.iterdir())


def test_evaluate_claim_holds_only_if_every_interval_is_above_its_bound():
    above, overlapping, below = ((Estimate(value, value - 1, value + 1), 3) for value in (5, 3.5, 1))
    assert evaluate_claim(above, above) == "held"
    assert evaluate_claim(above, overlapping) == "not shown"
    assert evaluate_claim(overlapping, below) == "failed"
    assert evaluate_claim(above, (Estimate(9), 3)) == "not tested"


def test_dialogue_recipe_accepts_one_file_as_data_and_held_out(plan_recipe, tmp_path):
    (tmp_path / "chats.json").touch()
    prepare_step, *_ = plan_recipe("dialogue --data chats.json --prepare '--held-out chats.json'")
    assert prepare_step.get_last_value("--held-out") == str(tmp_path / "chats.json")
