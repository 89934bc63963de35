import shutil

import pytest

from divgen_fairseq.metrics import score
from tests.support import models

TASK = "--task divgen_translation"
PROCESSOR_FLAGS = f"{TASK} --repeat-control 2 --mmi-lambda 0.3 --mmi-steps 2 --repeat-suppressor 0.5"
VALIDATION_FLAGS = f"""{TASK} --eval-metrics --eval-bleu-args '{{"beam": 2, "max_len_b": 12}}'"""
METRIC_NAMES = ["bleu", "repeat", "dist-1", "dist-2", "length"]


def test_translation_task_matches_fairseq_output_without_processors(commands, joined_data, stock_checkpoint):
    expected, actual = (
        commands.generate(joined_data, stock_checkpoint, "--nbest 2", task) for task in ("", TASK)
    )
    for letter in "STHD":
        assert actual.get_column(letter) == expected.get_column(letter)
    assert actual.stdout.count("\nH-") == 26


def test_interactive_matches_generate_with_processors(commands, joined_data, toy_text, stock_checkpoint):
    generated = commands.generate(joined_data, stock_checkpoint, PROCESSOR_FLAGS).get_column("H")
    text = (toy_text / "test.src").read_text() + "\n"  # and an empty line
    flags = joined_data, "--path", stock_checkpoint, "--cpu --beam 2 --max-len-b 12", PROCESSOR_FLAGS
    interactive = commands.run("interactive", *flags, stdin=text).get_column("H")
    assert (
        interactive[:-1]
        == generated
        != commands.generate(joined_data, stock_checkpoint, TASK).get_column("H")
    )


def test_constraints_apply_with_processors(commands, joined_data, stock_checkpoint):
    flags = (
        joined_data,
        "--path",
        stock_checkpoint,
        "--cpu --beam 4 --max-len-b 12 --constraints",
        PROCESSOR_FLAGS,
    )
    assert "t11" in commands.run("interactive", *flags, stdin="s0 s1 s0\tt11\n").get_column("H")[0].split()


def test_translation_task_output_is_independent_of_references(
    commands, joined_data, stock_checkpoint, tmp_path
):
    """Decoding must also work without the training split, which is not copied."""
    for name in ("dict.src.txt", "dict.tgt.txt", "test.src-tgt.src.bin", "test.src-tgt.src.idx"):
        shutil.copy(joined_data / name, tmp_path)
    without_references = commands.generate(tmp_path, stock_checkpoint, PROCESSOR_FLAGS)
    for suffix in ("bin", "idx"):
        shutil.copy(joined_data / f"test.src-tgt.src.{suffix}", tmp_path / f"test.src-tgt.tgt.{suffix}")
    replaced, original = (
        commands.generate(data, stock_checkpoint, PROCESSOR_FLAGS) for data in (tmp_path, joined_data)
    )
    assert replaced.get_column("T") != original.get_column("T")
    assert without_references.get_column("H") == replaced.get_column("H") == original.get_column("H")


def test_rrm_rescore_rejects_untrained_head(commands, joined_data, tmp_path):
    commands.train(joined_data, tmp_path, models.RRM_TRANSFORMER, models.RRM, "--rrm-alpha 0")
    result = commands.generate(
        joined_data, tmp_path / "checkpoint_last.pt", TASK, "--rrm-rescore 1", check=False
    )
    result.assert_fails_with("--rrm-rescore", "--rrm-alpha")


@pytest.mark.parametrize("world_size", [1, 2])
def test_eval_metrics_logs_scores_of_entire_split(commands, joined_data, tmp_path, world_size):
    """Three batches, so that one rank has to repeat a batch."""
    train = commands.train if world_size == 1 else commands.train_on_two_ranks
    flags = (
        models.RRM_TRANSFORMER,
        VALIDATION_FLAGS,
        "--repeat-control 1 --best-checkpoint-metric repeat --lr 0.02",
    )
    flags += ("--batch-size-valid 6 --required-batch-size-multiple 1",)
    train(joined_data, tmp_path, *flags, "--max-update 4")
    logged = train(joined_data, tmp_path, *flags, "--max-update 8").get_records("valid")[-1]  # resumed

    generated = commands.generate(
        joined_data, tmp_path / "checkpoint_last.pt", TASK, "--repeat-control 1 --gen-subset valid"
    )
    expected = score(generated.get_column("H"), generated.get_column("T"), METRIC_NAMES)
    for name in METRIC_NAMES:
        assert float(logged[f"valid_{name}"]) == pytest.approx(expected[name].score, abs=1e-3)
    assert float(logged["valid_best_repeat"]) <= float(logged["valid_repeat"])


def test_eval_metrics_works_with_eval_bleu_and_validate_command(commands, joined_data, tmp_path):
    flags = models.TRANSFORMER, VALIDATION_FLAGS, "--eval-bleu --eval-metrics dist-1 --max-update 8 --lr 0.02"
    logged = commands.train(joined_data, tmp_path, *flags).get_records("valid")[-1]
    assert "valid_bleu" in logged
    validated = commands.run(
        "validate",
        joined_data,
        "--path",
        tmp_path / "checkpoint_last.pt",
        TASK,
        "--cpu --batch-size 8 --log-format json",
    )
    assert validated.get_records("valid")[-1]["valid_dist-1"] == logged["valid_dist-1"]


@pytest.mark.parametrize(
    ("flags", "expected_flag"),
    [
        ("--eval-metrics blue", "--eval-metrics"),
        ("--eval-metrics --eval-bleu", "--eval-bleu"),
        ("--eval-metrics --eval-bleu-args beam=5", "--eval-bleu-args"),
        ("""--eval-metrics --eval-bleu-args '{"beam": 0}'""", "--beam"),
        ("""--eval-bleu --eval-bleu-args '{"repeat_control": 1}'""", "--repeat-control"),
        ("--eval-metrics --rrm-rescore 1", "--rrm-rescore"),
    ],
)
def test_eval_metrics_rejects_invalid_flags_before_training(
    commands, joined_data, tmp_path, flags, expected_flag
):
    result = commands.train(joined_data, tmp_path, models.LSTM, TASK, flags, check=False)
    result.assert_fails_with(expected_flag)
    assert not result.get_records("train_inner")
